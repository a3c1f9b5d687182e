"""The CPU's short cut for envs that advance together, where a write is one copy for each field."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpubuf.columns import Column
from gpubuf.fields import BOUNDARY_FLAGS
from gpubuf.ledger import Ledger
from gpubuf_kernels.arrays import NUMPY

MOST_PENDING = 256
THREADED_BYTES = 1 << 16


class _Frames:
    """A planar grid that takes interleaved frames. Large ones are transposed on all threads."""

    def __init__(self, grid: np.ndarray) -> None:
        self._grid = np.moveaxis(grid, 2, -1)

    def __setitem__(self, slots: int | slice, frames: np.ndarray) -> None:
        if frames.nbytes >= THREADED_BYTES and frames.flags.carray:
            target = torch.from_numpy(self._grid[slots])
            target.copy_(torch.from_numpy(frames).view(target.shape))
        else:
            self._grid[slots] = frames


class Lockstep:
    """Writes steps at once, and accounts for them in the ledger when it is next looked at.

    Accounting costs several times what the copies do, and hardly more for many steps than for one.
    """

    def __init__(self, ledger: Ledger, columns: Mapping[str, Column]) -> None:
        self._ledger = ledger
        self._pending = 0
        self._grids: dict[str, Any] = {}  # each ring as [slot, env, ...], with the axes as added
        for name, column in columns.items():
            grid = column.source.reshape(ledger.ring, ledger.envs, *column.shape)
            self._grids[name] = (
                _Frames(grid)
                if column.as_added.interleave
                else grid.reshape(*grid.shape[:2], *column.field.shape)
            )
        self._flags = [self._grids.get(name) for name in BOUNDARY_FLAGS]
        ledger.backend.settle = weakref.WeakMethod(self.settle)

    def write(self, values: Mapping[str, np.ndarray], length: int) -> bool:
        """Add `length` steps to every env, if they fill consecutive rows. Needs only the lock."""
        ledger = self._ledger
        if ledger.slot is None:
            return False
        start = ledger.slot + self._pending
        stop = start + length
        if stop > ledger.ring:
            return False
        slots = start if length == 1 else slice(start, stop)
        try:
            for name, grid in self._grids.items():
                grid[slots] = values[name]
        except KeyboardInterrupt:
            self.settle()
            ledger.abandon(length)
            raise
        self._pending += length
        ledger.backend.unsettled = True
        if stop == ledger.ring or self._pending >= MOST_PENDING:
            self.settle()
        return True

    def settle(self) -> None:
        ledger, length, self._pending = self._ledger, self._pending, 0
        ledger.backend.unsettled = False
        if length and ledger.slot is not None:
            slots = slice(ledger.slot, ledger.slot + length)
            first, last = [
                grid if grid is None else NUMPY.truth(grid[slots]).reshape(length, -1)
                for grid in self._flags
            ]
            ledger.advance(length, None, None, first, last)
