"""A dataset as a frozen buffer."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from gpubuf import arguments
from gpubuf.buffer import Buffer
from gpubuf.datasets.align import Steps
from gpubuf.datasets.catalog import Paths
from gpubuf.datasets.columns import slices
from gpubuf.datasets.dataset import Dataset, Relabel
from gpubuf.datasets.fitting import constant, field_for, field_like, fitter
from gpubuf.errors import FormatError
from gpubuf.fields import Image, Store
from gpubuf.work import progress

HALVES_SKIPPED = {"start": 0, "middle": 1, "end": 2}
EXTEND_BYTES = 16 << 20  # bounds the copies that casting and staging make


def choose_steps(dataset: Dataset, max_steps: int | None, take: str) -> tuple[np.ndarray, int, int]:
    """The episodes to read, as a mask; the steps to skip in the first; and the steps to keep."""
    lengths = dataset.lengths * dataset.chosen
    stops = lengths.cumsum()
    total = int(stops[-1])
    if not total:
        raise ValueError(
            f"{dataset.where}: its {len(lengths)} episodes leave this shard none; "
            "let each rank read all of them, without shard="
        )
    count = total if max_steps is None else min(total, max_steps)
    start = (total - count) * HALVES_SKIPPED[take] // 2
    chosen = dataset.chosen & (stops > start) & (stops - lengths < start + count)
    return chosen, start - int((stops - lengths)[chosen.argmax()]), count


def cut(steps: Steps, start: int, stop: int) -> Steps:
    """These steps alone, with the episodes at both ends closed."""
    steps = {name: values[start:stop] for name, values in steps.items()}
    steps["truncated"][-1] |= not (steps["is_last"][-1] or steps["terminated"][-1])
    steps["is_first"][0] = steps["is_last"][-1] = True
    return steps


def sources_like(dataset: Dataset, like: Buffer, fill: Collection[str]) -> dict[str, str]:
    """The source of each of `like`'s fields that `fill` need not supply."""
    if unknown := [name for name in fill if name not in like.fields]:
        raise ValueError(f"fill names {unknown}, but the buffer has only {list(like.fields)}")
    if missing := [n for n in like.fields if n not in dataset.available and n not in fill]:
        raise FormatError(
            f"{dataset.where}: has no {missing} for the buffer. Map one of "
            f"{list(dataset.available)} to each with rename=, or give a constant with fill="
        )
    return {name: dataset.available[name] for name in like.fields if name in dataset.available}


def read(
    path: Paths,
    *,
    like: Buffer | None = None,
    fill: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    store: Store = "device",
    max_steps: int | None = None,
    take: str = "start",
    format: str | None = None,
    keys: Collection[str] | None = None,
    rename: Mapping[str, str] | None = None,
    relabel: Relabel | None = None,
    shard: tuple[int, int] | None = None,
) -> Buffer:
    """Read a dataset into a frozen one-env buffer that is exactly large enough.

    `path`, `format`, `keys`, `rename`, `relabel` and `shard` are those of `read_episodes`.

    Args:
        like: a buffer whose fields, dtypes, image layout and device to match, ready for `Mix`.
            Its compressed images are stored raw, so that no step is lost.
        fill: `{name: constant}` for fields that the files lack.
        device, store: as for `Buffer`.
        max_steps: the most steps to keep, after `shard` and `relabel`.
        take: which those are: "start", "middle" or "end".

    Raises:
        FormatError: a file cannot be read, or does not fit `like`.
        MemoryError: the buffer cannot fit. This is known before the steps are read.
    """
    if take not in HALVES_SKIPPED:
        raise ValueError(f"take must be one of {list(HALVES_SKIPPED)}, not {take!r}")
    if max_steps is not None:
        max_steps = arguments.integer("max_steps", max_steps, 1)
    if like is not None:
        if not isinstance(like, Buffer):
            raise TypeError(f"like must be a Buffer, not {type(like)}")
        asked = like.device if device is None else torch.device(device)
        if asked not in (like.device, torch.device(like.device.type)):
            raise ValueError(f"device={device!r} contradicts like=, which is on {like.device}")
        device = like.device

    dataset = Dataset(path, format, keys, rename, relabel, shard)
    fill = fill or {}
    names = dataset.names() if like is None else sources_like(dataset, like, fill)
    fields = {} if like is None else {name: field_like(f) for name, f in like.fields.items()}
    # relabel sees what read_episodes would give it, such as physics that the buffer lacks.
    sources = [*names.values(), *(dataset.names().values() if relabel else ())]
    floats = [
        names[n] for n, field in fields.items() if n in names and not isinstance(field, Image)
    ]
    specs = dataset.specs(sources, floats)
    fitters, constants = {}, {}
    for name, source in names.items():
        spec = dataset.delivered(specs)[source]
        fields.setdefault(name, field_for(spec))
        fitters[name] = fitter(dataset.where, name, spec, fields[name])
    for name in [name for name in fill if name not in names]:
        constants[name], fields[name] = constant(name, fill[name], fields.get(name))

    chosen, skip, count = choose_steps(dataset, max_steps, take)
    buffer = Buffer(fields, count, device=device, store=store)
    step_bytes = sum(field.nbytes for field in fields.values())

    def write(steps: Steps) -> None:
        for part in slices(len(steps["is_last"]), step_bytes, EXTEND_BYTES):
            rows = part.stop - part.start
            values = {name: fit(steps[names[name]][part]) for name, fit in fitters.items()}
            values |= {k: np.broadcast_to(v, (rows, *v.shape)) for k, v in constants.items()}
            buffer.extend(values, env=0)
            bar.update(rows)

    with progress("reading", count, "step") as bar:
        for block in dataset.blocks(specs, chosen):
            stop = min(len(block.steps["is_last"]), skip + count)
            write(cut(block.steps, skip, stop))
            skip, count = 0, count - (stop - skip)
            del block  # or two long episodes would be in memory at once
    if "is_first" in fields and "is_last" not in fields:
        buffer.end_episode()
    buffer.frozen = True
    return buffer
