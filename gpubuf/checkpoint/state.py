"""A buffer as plain data: a description, cursors, and tracks of rows named by ids."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf.buffer import Buffer
from gpubuf.checkpoint.folder import Json, Tensors
from gpubuf.columns import CompressedColumn
from gpubuf.fields import AnyField, Field, Image, Store
from gpubuf.ledger import Ledger, ids_between
from gpubuf_kernels.arrays import to_numpy

CHUNK_BYTES = 32 << 20


class Track(NamedTuple):
    """Rows of one shape, of which each env holds the ids `[low, high)`. All arrays are NumPy's."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: np.ndarray
    high: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray, np.ndarray], None]
    stamps: Any = None  # [capacity]: when each row was last written back

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK_BYTES // max(self.row_bytes, 32))  # ids take memory too

    def count(self, low: np.ndarray) -> int:
        return int((self.high - low).sum()) // len(low)

    def blocks(self, low: np.ndarray) -> Iterator[np.ndarray]:
        return ids_between(low, self.high, self.chunk_rows)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        env = ids % len(self.low)
        return (ids >= self.low[env]) & (ids < self.high[env])

    def pack(self, ids: np.ndarray) -> Tensors:
        """A chunk: rows, and their ids as runs of consecutive ones."""
        starts = np.concatenate([[0], np.flatnonzero(np.diff(ids) != 1) + 1])
        counts = np.diff(starts, append=len(ids))
        return {"first": ids[starts], "count": counts, "values": self.read(ids)}


def ids_of(chunk: Tensors) -> np.ndarray:
    first, count = chunk["first"], chunk["count"]
    return np.repeat(first - (count.cumsum() - count), count) + np.arange(len(chunk["values"]))


def describe(buffer: Buffer) -> Json:
    def place(store: Store | None) -> str | None:
        return "host" if isinstance(store, Path) else store  # the folder belongs to this buffer

    fields = []
    for name, field in buffer.fields.items():
        entry: Json = {"name": name, "shape": list(field.shape), "store": place(field.store)}
        if isinstance(field, Image):
            fields.append(entry | {"layout": field.layout, "max_bytes": field.max_bytes})
        else:
            fields.append(entry | {"dtype": str(field.dtype).removeprefix("torch.")})
    return {
        "fields": fields,
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "origin": buffer.ledger.origin,
        "store": place(buffer.store),
        "frozen": bool(buffer.frozen),
    }


def described_fields(description: Json, keep_stores: bool) -> dict[str, AnyField]:
    fields: dict[str, AnyField] = {}
    for entry in description["fields"]:
        shape, store = entry["shape"], entry["store"] if keep_stores else None
        if "layout" in entry:
            options = {"layout": entry["layout"], "max_bytes": entry["max_bytes"]}
            fields[entry["name"]] = Image(shape, store=store, **options)
        else:
            fields[entry["name"]] = Field(shape, vars(torch)[entry["dtype"]], store=store)
    return fields


def cursors_of(buffer: Buffer) -> Tensors:
    """Copies of all that is kept for each env."""
    ledger = buffer.ledger
    arrays = {"head": ledger.head, "oldest": ledger.oldest, "closed": ledger.cursors.closed}
    if ledger.episodic:
        first = ledger.episodes(ledger.oldest)[0]
        arrays["episode_first"] = buffer.backend.xp.where(ledger.oldest < ledger.head, first, -1)
    cursors = {name: to_numpy(array).copy() for name, array in arrays.items()}
    for number, column in enumerate(buffer.storage.columns.values()):
        if isinstance(column, CompressedColumn):
            cursors[f"{number}/first_unit"], cursors[f"{number}/end_unit"] = column.live_units()
    return cursors


def tracks_of(
    buffer: Buffer, cursors: Tensors, opens: np.ndarray | None = None
) -> dict[str, Track]:
    """The buffer's tracks, by name. `opens` [capacity] takes the episode flags that are written."""
    ledger, storage = buffer.ledger, buffer.storage
    steps = cursors["oldest"], cursors["head"]
    tracks = {}
    for number, (name, column) in enumerate(storage.columns.items()):
        if not isinstance(column, CompressedColumn):
            access = partial(storage.read_to_host, name), partial(storage.restore, name)
            form = column.shape, column.field.dtype
            tracks[f"{number}/rows"] = Track(*form, *steps, *access, column.stamps)
            continue
        envs = np.arange(ledger.envs)
        units = [cursors[f"{number}/{end}_unit"] * ledger.envs + envs for end in ("first", "end")]
        for part, live in (("index", steps), ("data", units)):
            shape, dtype = column.layout[part]
            if shape[1]:
                access = partial(column.read_part, part), partial(column.write_part, part)
                tracks[f"{number}/{part}"] = Track(shape[1:], dtype, live[0], live[1], *access)
    if ledger.episodic:

        def read(ids: np.ndarray) -> np.ndarray:
            return to_numpy(ledger.episodes(buffer.backend.xp.asarray(ids))[0]) == ids

        def write(ids: np.ndarray, values: np.ndarray) -> None:
            opens[ids % ledger.capacity] = values  # type: ignore[index]

        tracks["opens"] = Track((), torch.bool, *steps, read, write)
    return tracks


class Restoration:
    """A buffer being put together: write the chunks of its tracks in order, then `finish`."""

    def __init__(
        self,
        description: Json,
        cursors: Tensors,
        device: Any,
        store: Store | None = None,
        sources: dict[str, Any] | None = None,
    ) -> None:
        self.description, self.cursors = description, cursors
        self.buffer = Buffer.__new__(Buffer)
        self.buffer._build(
            described_fields(description, keep_stores=store is None),
            description["capacity"],
            description["num_envs"],
            device,
            store or description["store"],
            origin=description["origin"],
            sources=sources,
        )
        ledger = self.buffer.ledger
        self._opens = np.zeros(ledger.capacity if ledger.episodic else 0, bool)
        self.tracks = tracks_of(self.buffer, cursors, self._opens)

    def write(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        live = self.tracks[name].holds(ids)
        if not live.all():
            ids, values = ids[live], values[live]
        if len(ids):
            with self.buffer.backend.guard():
                self.tracks[name].write(ids, values)

    def finish(self) -> Buffer:
        buffer, cursors = self.buffer, self.cursors
        with buffer.backend.guard():
            _replay(buffer.ledger, cursors, self._opens)
            for number, column in enumerate(buffer.storage.columns.values()):
                if isinstance(column, CompressedColumn):
                    column.resume(cursors[f"{number}/end_unit"])
        buffer.frozen = self.description["frozen"]
        return buffer


def _replay(ledger: Ledger, cursors: Tensors, opens: np.ndarray) -> None:
    """Rebuild the ledger by accounting for the live steps once more."""
    xp, envs, oldest = ledger.backend.xp, ledger.envs, cursors["oldest"]
    ledger.restart(xp.asarray(oldest))
    lengths, done = (cursors["head"] - oldest) // envs, 0
    for stop in np.unique(lengths).tolist():
        while done < stop:
            length = min(stop - done, max(1, (1 << 20) // envs))
            first = None
            if ledger.episodic:
                ids = oldest + np.arange(done, done + length)[:, None] * envs
                first = xp.asarray(opens[ids % ledger.capacity])
            ledger.advance(length, None, xp.asarray(lengths > done), first, None)
            done += length
    ledger.grown = False
    ledger.cursors.closed[:] = xp.asarray(cursors["closed"])
    if ledger.episodic:  # the oldest episodes may have begun before the oldest steps
        rows = ledger.cursors.episode_of[xp.asarray(oldest[lengths > 0] % ledger.capacity)]
        ledger.cursors.bounds[:, 0][rows] = xp.asarray(cursors["episode_first"][lengths > 0])
