"""A buffer as plain data: a description, cursors, and tracks of rows named by ids."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf._store import choice
from gpubuf._store.ledger import ids_between, next_eras, rounds
from gpubuf._store.rings import Ring, stored_shape
from gpubuf._store.storage import Storage
from gpubuf._store.summary import live_units
from gpubuf._store.transfer import opening_flags
from gpubuf._store.writer import Writer
from gpubuf.checkpoint.folder import Json, Tensors
from gpubuf.fields import BOUNDARY_FLAGS, AnyField, Field, Image, Store, portable
from gpubuf_kernels.codec.archive import Archive
from gpubuf_kernels.dtypes import to_numpy

CHUNK_BYTES = 32 << 20
SAVED_LINEAGE = 256  # saves further back are kept aside, like those of another run


class Track(NamedTuple):
    """Rows of one shape, of which each env holds the ids `[low, high)`. All arrays are NumPy's."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: np.ndarray
    high: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray, np.ndarray], None]
    stamps: torch.Tensor | None = None  # [capacity]: when each row was last written back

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


def describe(storage: Storage) -> Json:
    fields = []
    for name, field in storage.fields.items():
        entry: Json = {"name": name, "shape": list(field.shape), "store": portable(field.store)}
        if isinstance(field, Image):
            fields.append(entry | {"layout": field.layout, "max_bytes": field.max_bytes})
        else:
            fields.append(entry | {"dtype": str(field.dtype).removeprefix("torch.")})
    return {
        "fields": fields,
        "capacity": storage.capacity,
        "num_envs": storage.ledger.envs,
        "origin": storage.ledger.origin,
        "store": portable(storage.store),
        "frozen": storage.device.frozen,
        "lineage": storage.lineage[-SAVED_LINEAGE:],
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


def cursors_of(storage: Storage) -> Tensors:
    """Copies of all that is kept for each env."""
    ledger = storage.ledger
    arrays = {"head": ledger.head, "oldest": ledger.oldest, "closed": ledger.closed}
    if ledger.episodic:
        first = ledger.episodes(ledger.oldest)[:, 0]
        arrays["episode_first"] = torch.where(ledger.oldest < ledger.head, first, -1)
    cursors = {name: to_numpy(array).copy() for name, array in arrays.items()}
    if len(ledger.eras):
        cursors["eras"] = ledger.eras
    for number, ring in enumerate(storage.rings.values()):
        if ring.archive:
            cursors[f"{number}/first_unit"], cursors[f"{number}/end_unit"] = live_units(
                storage, ring.archive
            )
    return cursors


def _put(rows: torch.Tensor, places: np.ndarray, values: np.ndarray) -> None:
    """`rows[places] = values`, by their bytes."""
    raw = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    index: Any = places
    if (np.diff(places) == 1).all():
        index = slice(places[0], places[-1] + 1)
    if rows.is_cpu:
        rows.view(torch.uint8).numpy()[index] = raw
    else:
        rows.view(torch.uint8)[index] = torch.tensor(raw, device=rows.device)


def _restore(ring: Ring, capacity: int, ids: np.ndarray, values: np.ndarray) -> None:
    assert ring.rows is not None
    _put(ring.rows, ids % capacity, values)


def _archive_track(archive: Archive, part: str, low: np.ndarray, high: np.ndarray) -> Track:
    """Checkpoints copy an archive as it is. Unit u of env e has the id `u * envs + e` there."""
    g, rows = archive.geometry, archive.data if part == "data" else archive.entries

    def places(ids: np.ndarray) -> np.ndarray:
        return (
            ids % g.envs * g.units + ids // g.envs % g.units if part == "data" else ids % len(rows)
        )

    def read(ids: np.ndarray) -> np.ndarray:
        return to_numpy(rows.index_select(0, torch.from_numpy(places(ids)).to(rows.device)))

    return Track(
        (rows.shape[1],), rows.dtype, low, high, read, lambda ids, v: _put(rows, places(ids), v)
    )


def tracks_of(
    storage: Storage, cursors: Tensors, opens: np.ndarray | None = None
) -> dict[str, Track]:
    """The tracks by name. `opens` [capacity] takes the episode flags that are written."""
    ledger = storage.ledger
    steps = cursors["oldest"], cursors["head"]
    tracks = {}
    for number, (name, ring) in enumerate(storage.rings.items()):
        if ring.archive is None:
            access = partial(storage.read_to_host, name), partial(_restore, ring, ledger.capacity)
            form = stored_shape(ring.field), ring.field.dtype
            tracks[f"{number}/rows"] = Track(*form, *steps, *access, ring.stamps)
            continue
        if ring.archive.geometry.period:
            tracks[f"{number}/index"] = _archive_track(ring.archive, "index", *steps)
        envs = np.arange(ledger.envs)
        units = [cursors[f"{number}/{end}_unit"] * ledger.envs + envs for end in ("first", "end")]
        tracks[f"{number}/data"] = _archive_track(ring.archive, "data", *units)
    if ledger.episodic:

        def read(ids: np.ndarray) -> np.ndarray:
            return (
                to_numpy(ledger.episodes(torch.from_numpy(ids).to(storage.device.place))[:, 0])
                == ids
            )

        def write(ids: np.ndarray, values: np.ndarray) -> None:
            opens[ids % ledger.capacity] = values  # type: ignore[index]

        tracks["opens"] = Track((), torch.bool, *steps, read, write)
    return tracks


def eras_of(cursors: Tensors) -> np.ndarray:
    return cursors.get("eras", np.zeros((0, len(cursors["head"]) + 1), np.int64))


class Restoration:
    """A storage being put together: write the chunks of its tracks in order, then `finish`."""

    def __init__(
        self,
        description: Json,
        cursors: Tensors,
        device: Any,
        store: Store | None = None,
        mapped: Collection[str] = (),
    ) -> None:
        self._description, self._cursors = description, cursors
        self.storage = Storage(
            described_fields(description, keep_stores=store is None),
            description["num_envs"],
            description["capacity"],
            store or description["store"],
            choice.device_for(device),
            description["origin"],
            next_eras(eras_of(cursors), cursors["oldest"], cursors["head"]),
            mapped,
        )
        self.storage.lineage = list(description.get("lineage", ()))
        ledger = self.storage.ledger
        self._opens = np.zeros(ledger.capacity if ledger.episodic else 0, bool)
        self.tracks = tracks_of(self.storage, cursors, self._opens)

    def write(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        live = self.tracks[name].holds(ids)
        if not live.all():
            ids, values = ids[live], values[live]
        if len(ids):
            with self.storage.device.lock, self.storage.device:
                self.tracks[name].write(ids, values)

    def finish(self) -> Storage:
        storage, cursors = self.storage, self._cursors
        ledger, head = storage.ledger, cursors["head"].copy()
        with storage.device.lock, storage.device:
            ledger.resume(cursors["oldest"].copy(), cursors.get("episode_first", head).copy())
            if ledger.episodic:
                self._replay()
            ledger.head.copy_(torch.from_numpy(head))
            ledger.gained = ledger.ring
            for number, ring in enumerate(storage.rings.values()):
                if ring.archive:
                    ring.archive.cursor.copy_(
                        torch.tensor(cursors[f"{number}/end_unit"], device="cpu")
                    )
        storage.device.frozen = self._description["frozen"]
        return storage

    def _replay(self) -> None:
        """Account for the live steps once more, which also writes their boundary flags anew."""
        storage, ledger, oldest = self.storage, self.storage.ledger, self._cursors["oldest"]
        flags = {name: ring for name, ring in storage.rings.items() if name in BOUNDARY_FLAGS}
        accountant = Writer(storage.device, ledger.cursors, flags, ledger.numbers)
        lengths = (self._cursors["head"] - oldest) // ledger.envs
        for steps, envs in rounds(lengths, min(1 << 20, 4096 * ledger.envs)):
            opens = torch.from_numpy(
                self._opens[(oldest[envs] + steps * ledger.envs) % ledger.capacity]
            )
            accountant.append(opening_flags(storage, opens), len(steps), envs, None, None, 0)
        ledger.end_episode(self._cursors["closed"])
