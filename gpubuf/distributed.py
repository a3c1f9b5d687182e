"""One shard for each rank of `torch.distributed`. Plain sampling needs none of this.

Each function is collective: every rank must call it. Without a process group, each acts for a world
of one, so a script runs both with and without `torchrun`.

>>> from gpubuf import distributed
>>> buffer = Buffer({"x": Field()}, capacity=9)
>>> buffer.add({"x": [distributed.shard()[0]]})
>>> distributed.save(buffer, "replay")
>>> distributed.ready(Windows(distributed.load("replay"), length=1))
True
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gpubuf import checkpoint, datasets
from gpubuf._store import signals
from gpubuf.buffer import Buffer, buffer_of
from gpubuf.checkpoint.folder import Folder, Json, entries
from gpubuf.checkpoint.history import History
from gpubuf.checkpoint.saving import continued, remember, replace, write_shard
from gpubuf.datasets.casting import UserArray
from gpubuf.datasets.choosing import EpisodeNumbers
from gpubuf.datasets.dataset import Relabel
from gpubuf.datasets.sources import Source
from gpubuf.fields import Store
from gpubuf.samplers import Mix
from gpubuf.samplers.base import Sampler
from gpubuf.selectors import Prioritized

__all__ = ["load", "read", "ready", "save", "shard", "weights"]

T = TypeVar("T")
Group = Any


def shard(group: Group = None) -> tuple[int, int]:
    """(rank, world size)."""
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def ready(sampler: Sampler | Mix, *counts: int, group: Group = None) -> bool:
    """Whether the sampler is ready on every rank, so that all of them train or none does.

    `counts` are those of `Mix.ready`.
    """
    agreed = torch.tensor([float(sampler.ready(*counts))], device=_wire(group))
    return bool(_least(agreed, group))


def read(
    path: Source,
    *,
    like: Buffer | None = None,
    fill: Mapping[str, UserArray] | None = None,
    device: torch.device | str | None = None,
    store: Store = "device",
    max_steps: int | None = None,
    take: str = "start",
    format: str | None = None,
    episodes: EpisodeNumbers = None,
    keys: Collection[str] | None = None,
    rename: Mapping[str, str] | None = None,
    images: Collection[str] | None = None,
    size: tuple[int, int] | None = None,
    relabel: Relabel | None = None,
    group: Group = None,
) -> Buffer:
    """`gpubuf.read`, keeping every world-size-th episode from this rank's on."""
    read_own = partial(
        datasets.read,
        path,
        like=like,
        fill=fill,
        device=device,
        store=_own(store, group),
        max_steps=max_steps,
        take=take,
        format=format,
        episodes=episodes,
        keys=keys,
        rename=rename,
        images=images,
        size=size,
        relabel=relabel,
        shard=shard(group),
    )
    return _together(read_own, group)


def weights(
    selector: Prioritized, batch: Mapping[str, torch.Tensor], group: Group = None
) -> torch.Tensor:
    """The latest batch's importance weights, on one scale for all ranks.

    A rank draws a start with probability p from its own shard, whatever the others hold. So its
    weight is `p ** -beta`, over the largest in all ranks' batches. Rows that a `Mix` drew from
    other sources keep their weight.
    """
    weight, own = batch["weight"], selector._starts.ledger.gave(batch["start_id"])
    # A rank that drew nothing from the selector has no say in the scale.
    rarest = torch.where(own.any(), selector._rarest().to(weight.device), 1.0)
    least = _least(rarest.to(_wire(group), copy=True), group).to(weight.device)
    return torch.where(own, weight * ((least / rarest) ** selector.beta).float(), weight)


def save(
    buffer: Buffer,
    path: str | os.PathLike[str],
    *,
    extra: Any = None,
    overwrite: bool = False,
    group: Group = None,
) -> None:
    """Write one checkpoint for all ranks, to a folder that all of them see.

    It replaces the earlier one only once every rank's part is on disk.
    """
    folder, leads, storage = Folder(path), shard(group)[0] == 0, buffer._storage

    def write() -> tuple[Json, History]:
        if not folder.path.is_dir():
            raise OSError(
                f"all ranks must save to one shared folder, and {folder.path} is not there"
            )
        return write_shard(storage, folder, extra, lambda: None)

    with signals.deferred(), storage.paused(), ExitStack() as stack:
        _together(lambda: leads and stack.enter_context(folder.saving()), group)
        part, history = _together(write, group)
        parts = _gathered(part, group)
        claims = _gathered(_together(lambda: continued(storage, folder), group), group)
        dispensable = overwrite or all(map(any, zip(*claims, strict=True)))
        _together(lambda: leads and _commit(folder, parts, dispensable), group)  # type: ignore[func-returns-value]
        remember(storage, folder, part, history)


def _commit(folder: Folder, parts: list[Json], dispensable: bool) -> None:
    def form(part: Json) -> list[Json]:
        return [f | {"store": None, "max_bytes": bool(f.get("max_bytes"))} for f in part["fields"]]

    for rank, part in enumerate(parts):
        if form(part) != form(parts[0]):
            raise ValueError(f"rank {rank}'s buffer has other fields than rank 0's")
        if not all(folder.fingerprint(entry) for entry in entries(part)):
            raise OSError(f"rank 0 cannot see rank {rank}'s files: {folder.path} must be shared")
    replace(folder, parts, dispensable)


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    store: Store | None = None,
    mmap: bool = False,
    verify: bool = True,
    group: Group = None,
) -> Buffer:
    """This rank's buffer, as it was saved.

    At another world size, the envs of all ranks are dealt out in order, as evenly as they go, into
    new buffers with new ids.
    """
    rank, size = shard(group)
    options = device, _own(store, group), mmap, verify, rank, size
    return buffer_of(_together(lambda: checkpoint.load(path, *options), group))


def _own(store: Any, group: Group) -> Any:
    """Ranks that share a disk each need an empty folder."""
    return Path(store, f"rank-{shard(group)[0]}") if isinstance(store, os.PathLike) else store


def _wire(group: Group) -> str:
    """The device of the tensors that the group can reduce."""
    on_host = not dist.is_initialized() or "gloo" in dist.get_backend(group)
    return "cpu" if on_host or not torch.cuda.is_available() else "cuda"


def _least(values: torch.Tensor, group: Group) -> torch.Tensor:
    if dist.is_initialized():
        dist.all_reduce(values, dist.ReduceOp.MIN, group)
    return values


def _gathered(value: T, group: Group) -> list[T]:
    values = [value] * shard(group)[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value, group)
    return values


def _together(work: Callable[[], T], group: Group) -> T:
    """Run work on every rank. If it fails on any, it raises on all, so that none hangs."""
    try:
        result = work()
    except Exception as error:
        _gathered(f"{type(error).__name__}: {error}", group)
        raise
    for rank, failure in enumerate(_gathered("", group)):
        if failure:
            raise RuntimeError(f"rank {rank} failed with {failure}")
    return result
