"""Tracks: all of a buffer that grows with its steps, as rows that ids name."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from gpubuf._store.rings import stored_shape
from gpubuf._store.storage import Storage
from gpubuf.checkpoint.folder import Tensors
from gpubuf.checkpoint.runs import Runs, runs_between
from gpubuf_kernels.dtypes import NUMPY_DTYPES, to_numpy

CHUNK_BYTES = 32 << 20


class Track(NamedTuple):
    """Rows of one shape, of which each env holds the ids `[low, high)`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: np.ndarray
    high: np.ndarray
    ring: torch.Tensor | None  # [capacity, width]: where the rows are restored to
    capacity: int
    by_env: bool = False  # whether each env's rows lie together there
    source: Callable[[torch.Tensor], torch.Tensor] | None = None  # reads ids, if not from `ring`
    stamps: torch.Tensor | None = None  # [capacity]: when each row was last written back

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK_BYTES // max(self.row_bytes, 32))  # ids take memory too

    def size(self, low: np.ndarray) -> int:
        return int((self.high - low).sum()) // len(low)

    def blocks(self, low: np.ndarray) -> Iterator[Runs]:
        return runs_between(low, self.high, self.chunk_rows, self.capacity)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        env = ids % len(self.low)
        return (ids >= self.low[env]) & (ids < self.high[env])

    def _places(self, runs: Runs) -> slice | np.ndarray:
        if not self.by_env or (envs := len(self.low)) == 1:
            return runs.rows(self.capacity)
        step, env = np.divmod(runs.ids() % self.capacity, envs)
        return env * (self.capacity // envs) + step

    def pack(self, runs: Runs) -> Tensors:
        """A chunk. Its values may be a view of the ring."""
        if self.source:
            rows = self.source(torch.from_numpy(runs.ids()))
        else:
            assert self.ring is not None
            if isinstance(places := self._places(runs), slice):
                rows = self.ring[places]
            else:
                rows = self.ring.index_select(0, torch.from_numpy(places).to(self.ring.device))
        values = to_numpy(rows).view(NUMPY_DTYPES[self.dtype]).reshape(-1, *self.shape)
        return {"first": runs.firsts, "count": runs.counts, "values": values}

    def unpack(self, chunk: Tensors) -> None:
        """Put a chunk's live rows in their places."""
        assert self.ring is not None
        runs, values = Runs.in_chunk(chunk), chunk["values"]
        if not runs.surely_between(self.low, self.high):
            if not (live := self.holds(ids := runs.ids())).any():
                return
            runs, values = Runs.of(ids[live]), values[live]
        raw = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        ring, places = self.ring.view(torch.uint8), self._places(runs)
        if ring.is_cpu:
            ring.numpy()[places] = raw
        else:
            ring[places] = torch.tensor(raw, device=ring.device)


def tracks_of(
    storage: Storage, cursors: Tensors, opens: torch.Tensor | None = None
) -> dict[str, Track]:
    """The tracks by name. `opens`, bool [capacity, 1], takes the restored episode flags."""
    ledger, tracks = storage.ledger, {}
    steps = cursors["oldest"], cursors["head"]
    for number, (name, ring) in enumerate(storage.rings.items()):
        if ring.archive is None:
            form = stored_shape(ring.field), ring.field.dtype, *steps, ring.rows, ledger.capacity
            mapped = partial(storage.read_one, name, as_stored=True) if ring.rows is None else None
            tracks[f"{number}/rows"] = Track(*form, source=mapped, stamps=ring.stamps)
            continue
        # An archive is copied as it is. Unit u of env e has the id `u * envs + e`.
        data, index, _, geometry = ring.archive
        if geometry.period:
            tracks[f"{number}/index"] = Track((2,), torch.int64, *steps, index, len(index))
        low, high = (
            cursors[f"{number}/{end}_unit"] * ledger.envs + np.arange(ledger.envs)
            for end in ("first", "end")
        )
        form = (geometry.unit,), torch.uint8, low, high, data, len(data)
        tracks[f"{number}/data"] = Track(*form, by_env=True)
    if ledger.episodic:
        tracks["opens"] = Track((), torch.bool, *steps, opens, ledger.capacity, source=ledger.opens)
    return tracks
