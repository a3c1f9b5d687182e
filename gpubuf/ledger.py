"""Which steps are alive, and where their episodes begin and end."""

import secrets
from collections.abc import Iterator

import numpy as np
import torch

from gpubuf.backend import Backend
from gpubuf_kernels.arrays import Array, arrays_of, to_numpy
from gpubuf_kernels.twin.ledger import spans
from gpubuf_kernels.types import Cursors

# Each buffer numbers its steps in one of 2^19 ranges of 2^43 ids.
RANGE_BITS = 43
RANGES = 1 << 19
_ranges_in_use: set[int] = set()


def new_origin(capacity: int) -> int:
    """A first id far from every other buffer's, that falls in row 0."""
    if len(_ranges_in_use) > RANGES // 2:
        _ranges_in_use.clear()
    while (chosen := 1 + secrets.randbelow(RANGES - 1)) in _ranges_in_use:
        pass
    return -(-(chosen << RANGE_BITS) // capacity) * capacity


class Ledger:
    """Step s of env e has the id `origin + s * envs + e`, and lies in row `id % capacity`.

    Step numbers never restart, so an id that is not between its env's cursors is not alive,
    whether it is padding, overwritten, cleared or another buffer's.
    """

    def __init__(
        self, backend: Backend, envs: int, capacity: int, episodic: bool, origin: int | None = None
    ) -> None:
        self.backend = backend
        self.envs = envs
        self.capacity = capacity
        self.ring = capacity // envs  # steps in each env's ring
        self.episodic = episodic
        self.origin = new_origin(capacity) if origin is None else origin
        _ranges_in_use.add(self.origin >> RANGE_BITS)
        self.version = 0  # counts changes, so that samplers can skip catching up
        self.clears = 0
        self.grown = False  # whether it has steps that no copy of it knows
        self.slot: int | None = 0  # on the host, the ring position that all heads share, if any

        index_dtype = torch.int32 if capacity < 1 << 31 else torch.int64
        self.cursors = Cursors(
            head=backend.state(envs),
            oldest=backend.state(envs),
            closed=backend.state(envs, torch.bool),
            episode=backend.state(envs),
            episode_of=backend.state(capacity, index_dtype) if episodic else None,
            bounds=backend.state((capacity, 2)) if episodic else None,
        )
        self.head, self.oldest = self.cursors.head, self.cursors.oldest
        self.cursors.episode[:] = backend.xp.arange(envs)
        self.restart(self.origin + backend.xp.arange(envs))

    @staticmethod
    def bytes_for(envs: int, capacity: int, episodic: bool) -> int:
        return 25 * envs + episodic * capacity * (20 if capacity < 1 << 31 else 24)

    def advance(self, length: int, env: int | None, mask: Array, first: Array, last: Array) -> None:
        """Account for steps that were just written at the heads."""
        try:
            self.backend.kernels.advance(
                self.cursors, self.capacity, length, env, mask, first, last
            )
        except KeyboardInterrupt:
            self.abandon(length)
            raise
        self.version += 1
        self.grown = True
        if self.slot is not None and mask is None and env is None:
            self.slot = (self.slot + length) % self.ring
        else:
            self._find_slot()

    def _find_slot(self) -> None:
        self.slot = None
        if self.backend.on_host:
            least, most = self.backend.xp.extremes(self.head)
            if least // self.envs == most // self.envs:
                self.slot = least // self.envs % self.ring

    def restart(self, heads: Array, envs: slice = slice(None)) -> None:
        """Drop these envs' steps, and go on from later ids."""
        self.oldest[envs] = heads
        self.head[envs] = heads
        self.end_episode(None, envs)
        self._find_slot()

    def end_episode(self, mask: Array, envs: slice = slice(None)) -> None:
        closed = self.cursors.closed[envs]
        closed |= True if mask is None else mask
        self.version += 1

    def evict(self, floor: Array) -> None:
        """Drop the steps before `floor` [E]."""
        self.oldest[:] = self.backend.xp.maximum(self.oldest, floor)
        self.version += 1

    def abandon(self, length: int) -> None:
        """Drop the steps whose rows an interrupted write may have torn: a save often follows."""
        self.evict(self.head + (length * self.envs - self.capacity))
        self._find_slot()

    def count(self) -> int:
        """Live steps. Waits for a device."""
        return int((self.head - self.oldest).sum()) // self.envs

    def alive(self, ids: Array) -> Array:
        env = ids % self.envs
        return (ids >= self.oldest[env]) & (ids < self.head[env])

    def episodes(self, ids: Array) -> tuple[Array, Array]:
        """For live steps, their episode's first id, and the id after its last stored step."""
        xp = self.backend.xp
        bounds = xp.take(self.cursors.bounds, self.cursors.episode_of[xp.wrap(ids, self.capacity)])
        return bounds[..., 0], bounds[..., 1]

    def is_closed(self, ends: Array) -> Array:
        """Whether the episodes that end before these ids are closed."""
        env = ends % self.envs
        return (ends < self.head[env]) | self.cursors.closed[env]

    def live_ids(self, block: int) -> Iterator[np.ndarray]:
        """All live ids, on the host, in blocks."""
        return ids_between(to_numpy(self.oldest), to_numpy(self.head), block)


def ids_between(low: np.ndarray, high: np.ndarray, block: int) -> Iterator[np.ndarray]:
    """The ids in each env's `[low, high)`, in blocks of at most `block`."""
    for _, ids, inside in spans(low, high, block):
        flat = ids[inside]
        yield from (flat[start : start + block] for start in range(0, len(flat), block))


def last_occurrences(ids: Array) -> Array:
    """A mask over ids [n] that keeps only the last of each repeated one."""
    xp = arrays_of(ids)
    order = xp.argsort(ids)
    ascending = ids[order]
    repeated = xp.zeros(len(ids), torch.bool)
    repeated[order[:-1]] = ascending[:-1] == ascending[1:]
    return ~repeated
