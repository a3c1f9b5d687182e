"""Which steps are alive, and where their episodes begin and end."""

import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod

import numpy as np
import torch

from gpubuf._store.device import Array, Device, Launch
from gpubuf._store.rings import Ring
from gpubuf.fields import BOUNDARY_FLAGS
from gpubuf_kernels.core.structs import Flag
from gpubuf_kernels.dtypes import to_numpy
from gpubuf_kernels.ledger.cursors import Close, Cursors, Translate

# Each buffer numbers its steps in one of 2^19 ranges of 2^43 ids.
RANGE_BITS = 43
RANGES = 1 << 19
MOST_EPISODIC = 1 << 32  # steps of capacity
_ranges_in_use: set[int] = set()


def _new_origin(capacity: int) -> int:
    """A first id far from every other buffer's, that falls in row 0."""
    if len(_ranges_in_use) > RANGES // 2:
        _ranges_in_use.clear()
    while (chosen := 1 + secrets.randbelow(RANGES - 1)) in _ranges_in_use:
        pass
    return -(-(chosen << RANGE_BITS) // capacity) * capacity


def next_eras(eras: np.ndarray, oldest: np.ndarray, head: np.ndarray) -> np.ndarray:
    """Those of `eras` [n, E + 1] that have live steps, and a new one from the heads on.

    Its shift is greater by a random amount, so ids still ascend, and no two copies give the same.
    """
    envs = len(head)
    shift = int(eras[-1, -1] if len(eras) else 0) + (2 << RANGE_BITS) + secrets.randbelow(1 << 50)
    shift %= (RANGES - 2) << RANGE_BITS
    eras = np.vstack([eras, [*head, shift - shift % envs]])
    used = (np.maximum(eras[:-1, :envs], oldest) < eras[1:, :envs]).any(1)
    return eras[[*used, True]]


class Ledger:
    """Step s of env e has the id `origin + s * envs + e`, and lies in row `id % capacity`.

    Step numbers never restart, so an id that is not between its env's cursors is not alive,
    whether it is padding, overwritten, cleared or another buffer's.
    """

    def __init__(
        self,
        device: Device,
        envs: int,
        capacity: int,
        rings: Mapping[str, Ring],
        origin: int | None = None,
        eras: np.ndarray | None = None,
    ) -> None:
        self.device = device
        self.envs = envs
        self.capacity = capacity
        self.ring = capacity // envs  # steps in each env's ring
        self.episodic = episodic = any(flag in rings for flag in BOUNDARY_FLAGS)
        self.origin = _new_origin(capacity) if origin is None else origin
        _ranges_in_use.add(self.origin >> RANGE_BITS)
        self.eras = np.zeros((0, envs + 1), np.int64) if eras is None else eras
        self.changes = 0  # so that samplers can skip catching up...
        self.settled = True  # ...unless a change is under way, or a graph's replay may make one
        self.graphed = False  # whether a change was captured
        self.gained = 0  # at least the steps that any env has had, graphs aside
        self.clears = 0

        def flag(name: str) -> Flag:
            if name not in rings or prod(rings[name].field.shape) > 1:
                return Flag.of(torch.bool)
            return Flag.of(rings[name].field.dtype, rings[name].rows)

        self.numbers = device.constant(np.arange(envs))
        self.head, self.oldest = (device.constant(self.numbers + self.origin) for _ in range(2))
        self.closed = device.constant(np.ones(envs, bool), torch.bool)
        self.cursors = Cursors(
            *(envs, capacity, self.origin, self.head, self.oldest, self.closed),
            device.constant(self.numbers),
            device.state(capacity, torch.int32) if episodic else None,
            device.state((capacity, 2)) if episodic else None,
            device.constant(self.eras) if len(self.eras) else None,
            len(self.eras),
            *map(flag, (*BOUNDARY_FLAGS, "terminated", "truncated")),
        )

    @staticmethod
    def bytes_for(envs: int, capacity: int, episodic: bool) -> int:
        return 33 * envs + episodic * capacity * 20

    def begin_change(self, steps: int = 0) -> None:
        """Whatever interrupts the change, samplers will look at the cursors again."""
        self.settled = False
        self.changes += 1
        self.gained += steps
        if self.device.capturing:
            self.graphed = True

    def end_change(self) -> None:
        self.changes += 1
        self.settled = not self.graphed

    @cached_property
    def _close(self) -> Launch:
        return self.device.prepare(Close(self.cursors))

    def end_episode(self, mask: Array | None) -> None:
        self.begin_change()
        self.device.run(self._close, (self.envs,), [mask])
        self.end_change()

    def clear(self) -> None:
        self.begin_change()
        self.clears += 1
        self.oldest.copy_(self.head)
        self.closed.fill_(True)
        self.end_change()

    def resume(self, oldest: np.ndarray, episode_first: np.ndarray) -> None:
        """Move an empty ledger on to these ids [E], inside episodes that began at those, or -1."""
        place = self.device.place
        self.head.copy_(torch.from_numpy(oldest))
        self.oldest.copy_(self.head)
        if (bounds := self.cursors.bounds) is not None:
            self.closed.copy_(torch.from_numpy((episode_first < 0) | (episode_first >= oldest)))
            bounds[: self.envs, 0] = torch.from_numpy(episode_first).to(place)

    def lengths(self) -> np.ndarray:
        """Each env's live steps. Waits for a device."""
        return (to_numpy(self.head) - to_numpy(self.oldest)) // self.envs

    def episodes(self, ids: torch.Tensor) -> torch.Tensor:
        """[..., 2]: for live steps, their episode's first id and the id after its last step."""
        assert self.cursors.bounds is not None
        return self.cursors.bounds[self.episode_rows(ids)]

    def opens(self, ids: torch.Tensor) -> torch.Tensor:
        """Whether live steps are the first of their episodes."""
        ids = ids.to(self.device.place)
        return self.episodes(ids)[..., 0] == ids

    def episode_rows(self, ids: torch.Tensor) -> torch.Tensor:
        assert self.cursors.episode_of is not None
        return self.cursors.episode_of[ids % self.capacity].long() % MOST_EPISODIC

    @cached_property
    def _publish(self) -> Launch:
        return self.device.prepare(Translate(self.cursors, publishes=True))

    @cached_property
    def _find(self) -> Launch:
        return self.device.prepare(Translate(self.cursors, publishes=False))

    def public(self, ids: torch.Tensor) -> torch.Tensor:
        """The ids that users know these steps by."""
        return mapped(self.device, self._publish, ids) if len(self.eras) else ids

    def live(self, public: Array) -> torch.Tensor:
        """The live steps that users know by these ids, or -1."""
        return mapped(self.device, self._find, public)

    def gave(self, public: torch.Tensor) -> torch.Tensor:
        """Which ids this buffer has given out, dead or alive."""
        shifts = [0, *self.eras[:, -1].tolist()]
        env = public % self.envs
        ids = torch.stack([public - shift for shift in shifts])
        return ((ids >= self.origin) & (ids < self.head.to(public.device)[env])).any(0)


def mapped(device: Device, launch: Launch, ids: Array) -> torch.Tensor:
    """The result of a kernel that gives one int64 for each id."""
    found = torch.empty(ids.shape, dtype=torch.int64, device=device.place)
    if count := found.numel():
        device.run(launch, (count,), [ids, found])
    return found


def rounds(lengths: np.ndarray, block: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Walk each env's first `lengths` steps, about `block` at a time: steps [L, 1], envs [n]."""
    done = 0
    for stop in np.unique(lengths).tolist():
        envs = np.flatnonzero(lengths >= stop)
        while done < stop:
            steps = np.arange(done, min(stop, done + max(1, block // len(envs))))
            yield steps[:, None], envs
            done += len(steps)


def spans(firsts: torch.Tensor, lengths: torch.Tensor, stride: int) -> torch.Tensor:
    """Runs of `lengths` ids from `firsts` on, joined. Waits for a device."""
    shifts = torch.repeat_interleave(firsts - (lengths.cumsum(0) - lengths) * stride, lengths)
    return shifts + torch.arange(len(shifts), device=firsts.device) * stride
