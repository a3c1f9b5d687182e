"""The two public functions: a source as episodes, and as a frozen buffer."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._threads import progress
from gpubuf.buffer import Buffer
from gpubuf.datasets.align import Steps
from gpubuf.datasets.casting import UserArray
from gpubuf.datasets.choosing import EpisodeNumbers
from gpubuf.datasets.containers.column import slices
from gpubuf.datasets.dataset import Dataset, Relabel
from gpubuf.datasets.fitting import field_like, filler, fitter
from gpubuf.datasets.sources import Source
from gpubuf.errors import FormatError
from gpubuf.fields import Field, Image, Store

ReaderOptions = ParamSpec("ReaderOptions")
ReaderResult = TypeVar("ReaderResult")

HALVES_SKIPPED = {"start": 0, "middle": 1, "end": 2}
EXTEND_BYTES = 16 << 20  # bounds the copies that casting and staging make


def also_as_path(
    function: Callable[ReaderOptions, ReaderResult],
) -> Callable[ReaderOptions, ReaderResult]:
    """Release 0.1 called the first argument `path`, and programs may pass it by that name."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> ReaderResult:
        return function(*args, *([options.pop("path")] if "path" in options else []), **options)

    return call


@also_as_path
def read_episodes(
    source: Source,
    *,
    format: str | None = None,
    episodes: EpisodeNumbers = None,
    keys: Collection[str] | None = None,
    rename: Mapping[str, str] | None = None,
    images: Collection[str] | None = None,
    size: tuple[int, int] | None = None,
    relabel: Relabel | None = None,
    shard: tuple[int, int] | None = None,
) -> Iterator[Steps]:
    """Yield a dataset's episodes in order, each a dict of NumPy arrays `[steps, ...]`.

    Step t holds an observation, the `action` taken from it, and the `reward`, `terminated` and
    `truncated` that followed, with `is_first` and `is_last`. A final observation is a step of its
    own, with zeros for the action and its results.

    `obs` is `[steps, *shape]` with the file's shape and dtype, and so are the action and any other
    field. `reward` is float32 `[steps]`, and the four flags are bool `[steps]`.

    >>> moves = {"obs": [[0.0], [1.0], [3.0]], "action": [1, 2, 0], "truncated": [0, 1, 0]}
    >>> (episode,) = read_episodes([moves], rename={"obs": "place"})
    >>> episode["place"].shape, episode["is_last"].tolist()
    ((3, 1), [False, False, True])

    Args:
        source: a file, a folder or a list of either; a checkpoint; a `Buffer`; or an iterable of
            episodes like those that this function yields.
        format: a name from docs/datasets.md. By default it is recognised from the files.
        episodes: the numbers of the episodes to read, in that order, or the name of a split.
        keys: the fields to read besides the action, reward and flags. By default, all
            observations. A group's name, such as "infos", stands for everything in it.
        rename: `{name: new name}`.
        images: the fields that are frames. By default, observations of bytes with such a shape.
        size: `(height, width)`, to resize all frames by averaging over areas.
        relabel: takes an episode and returns its new rewards, `[steps]`; reward t follows from
            state t + 1. The value for a final observation is replaced by 0.
        shard: `(rank, world_size)`, to keep every `world_size`-th of the episodes.

    Raises:
        FormatError: a file cannot be read. Damaged headers are found by this call, and damaged
            values when their episode is reached.
    """
    dataset = Dataset(source, format, episodes, keys, rename, images, size, relabel, shard)
    return dataset.episodes(dataset.delivered)


def device_like(like: Buffer, device: torch.device | str | None) -> torch.device:
    if not isinstance(like, Buffer):
        raise TypeError(f"like must be a Buffer, not {type(like)}")
    asked = like.device if device is None else torch.device(device)
    if asked not in (like.device, torch.device(like.device.type)):
        raise ValueError(f"device={device!r} contradicts like=, which is on {like.device}")
    return like.device


def names_like(dataset: Dataset, like: Buffer, fill: Collection[str]) -> dict[str, str]:
    """The source of each of `like`'s fields that `fill` need not supply."""
    available = dataset.names.available
    if unknown := [name for name in fill if name not in like.fields]:
        raise ValueError(f"fill names {unknown}, but the buffer has only {list(like.fields)}")
    if missing := [name for name in like.fields if name not in available and name not in fill]:
        raise FormatError(
            f"{dataset.where}: has no {missing} for the buffer. Map one of "
            f"{list(available)} to each with rename=, or give a constant with fill="
        )
    return {name: available[name] for name in like.fields if name in available}


def kept_steps(dataset: Dataset, max_steps: int | None, take: str) -> tuple[int, int]:
    total = int(dataset.lengths.sum())
    if not total:
        raise ValueError(
            f"{dataset.where}: its episodes leave this shard none; "
            "let each rank read all of them, without shard="
        )
    count = total if max_steps is None else min(total, max_steps)
    start = (total - count) * HALVES_SKIPPED[take] // 2
    return start, start + count


@also_as_path
def read(
    source: Source,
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
    shard: tuple[int, int] | None = None,
) -> Buffer:
    """Read a dataset into a frozen one-env buffer that is exactly large enough.

    `source`, and the options from `format` on, are those of `read_episodes`. Its episodes lie end
    to end, and an array `[steps, *shape]` of theirs becomes a `Field` or an `Image` of `shape`.

    >>> episode = {"obs": torch.zeros(5, 8, 8, 3, dtype=torch.uint8), "action": torch.ones(5, 2)}
    >>> data = read([episode, episode], size=(4, 4), fill={"reward": 0})
    >>> len(data), data.fields["obs"].shape, data.episodes()["length"].tolist()
    (10, (4, 4, 3), [5, 5])

    Args:
        like: a buffer whose fields, dtypes, image layout and device to match, ready for `Mix`.
            Its compressed images are stored raw, so that no step is lost.
        fill: `{name: constant}` for fields that the files lack.
        device, store: as for `Buffer`.
        max_steps: the most steps to keep, after `episodes`, `shard` and `relabel`.
        take: which those are: "start", "middle" or "end".

    Raises:
        FormatError: a file cannot be read, or does not fit `like`.
        MemoryError: the buffer cannot fit. This is known before the steps are read.
    """
    arguments.choice("take", take, HALVES_SKIPPED)
    if max_steps is not None:
        max_steps = arguments.integer("max_steps", max_steps, 1)
    if like is not None:
        device = device_like(like, device)
    dataset = Dataset(source, format, episodes, keys, rename, images, size, relabel, shard)

    fill = fill or {}
    names = dataset.delivered if like is None else names_like(dataset, like, fill)
    fields = {} if like is None else {name: field_like(f) for name, f in like.fields.items()}
    plain = [names[n] for n, field in fields.items() if n in names and not isinstance(field, Image)]
    # relabel sees what read_episodes would give it, such as physics that the buffer lacks.
    found = dataset.fields(
        [*names.values(), *(dataset.delivered.values() if relabel else ())], plain
    )
    fitters, constants = {}, {}
    for name, key in names.items():
        field = Field() if relabel and key == "reward" else found[key]
        fitters[name] = fitter(dataset.where, name, field, fields.setdefault(name, field))
    for name in [name for name in fill if name not in names]:
        constants[name], fields[name] = filler(name, fill[name], fields.get(name))

    start, stop = kept_steps(dataset, max_steps, take)
    buffer = Buffer(fields, stop - start, device=device, store=store)
    step_bytes = sum(field.nbytes for field in fields.values())
    blocks = dataset.steps(found, start, stop)
    with progress("reading", stop - start, "step") as bar, closing(blocks):
        for steps in blocks:
            for part in slices(len(steps["is_last"]), step_bytes, EXTEND_BYTES):
                rows = part.stop - part.start
                values = {name: fit(steps[names[name]][part]) for name, fit in fitters.items()}
                values |= {k: np.broadcast_to(v, (rows, *v.shape)) for k, v in constants.items()}
                buffer.extend(values, env=0)
                bar.update(rows)
            del steps, values  # or two long episodes would be in memory at once
    if "is_first" in fields and "is_last" not in fields:
        buffer.end_episode()
    if (tasks := dataset.runs[0].tasks) is not None:
        buffer.extra = {"tasks": list(tasks)}
    buffer.frozen = True
    return buffer
