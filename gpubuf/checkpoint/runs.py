"""Ids as chunks hold them. Most chunks are one run, and so need no work for each of their rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpubuf.checkpoint.folder import Tensors


class Runs(NamedTuple):
    """Run i is `counts[i]` consecutive ids from `firsts[i]` on."""

    firsts: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray) -> "Runs":
        starts = np.concatenate([[0], np.flatnonzero(np.diff(ids) != 1) + 1])
        return cls(ids[starts], np.diff(starts, append=len(ids)))

    @classmethod
    def in_chunk(cls, chunk: Tensors) -> "Runs":
        return cls(chunk["first"], chunk["count"])

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    def ids(self) -> np.ndarray:
        shifts = self.firsts - (self.counts.cumsum() - self.counts)
        return np.repeat(shifts, self.counts) + np.arange(self.size)

    def rows(self, capacity: int) -> slice | np.ndarray:
        """Where they lie in a ring."""
        row = int(self.firsts[0]) % capacity
        if len(self.firsts) == 1 and row + self.size <= capacity:
            return slice(row, row + self.size)
        return self.ids() % capacity

    def newest(self, envs: int) -> np.ndarray:
        """[E]: each env's greatest id, or -1."""
        tails = np.minimum(self.counts, envs)
        ids, newest = Runs(self.firsts + self.counts - tails, tails).ids(), np.full(envs, -1)
        np.maximum.at(newest, ids % envs, ids)
        return newest

    def surely_between(self, low: np.ndarray, high: np.ndarray) -> bool:
        begin, end = _shared(low, high)
        return begin <= self.firsts.min() and (self.firsts + self.counts).max() <= end


def _shared(low: np.ndarray, high: np.ndarray) -> tuple[int, int]:
    """The ids of the steps that lie in every env's `[low, high)`."""
    envs = len(low)
    return int(low.max()) // envs * envs, int(high.min()) // envs * envs


def runs_between(low: np.ndarray, high: np.ndarray, block: int, capacity: int) -> Iterator[Runs]:
    """The ids in each env's `[low, high)`, oldest steps first, in blocks of at most `block`."""
    (begin, end), envs = _shared(low, high), np.arange(len(low))
    if end - begin < block // 8:  # too few to be worth files of their own
        yield from _step_by_step(low, high, block)
        return
    yield from _step_by_step(low, begin + envs, block)
    while begin < end:
        count = min(block, end - begin, capacity - begin % capacity)
        yield Runs(np.array([begin]), np.array([count]))
        begin += count
    yield from _step_by_step(end + envs, high, block)


def _step_by_step(low: np.ndarray, high: np.ndarray, block: int) -> Iterator[Runs]:
    envs, sizes, done = len(low), high - low, 0
    while len(active := np.flatnonzero(sizes > done)):
        stop = min(sizes.max(), done + max(1, block // len(active)) * envs)
        ids = low[active] + np.arange(done, stop, envs)[:, None]
        yield from in_blocks(ids[ids < high[active]], block)
        done = stop


def in_blocks(ids: np.ndarray, block: int) -> Iterator[Runs]:
    return (Runs.of(ids[start : start + block]) for start in range(0, len(ids), block))
