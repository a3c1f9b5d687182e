"""What contenders are asked to do, and the random steps that they do it on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

Steps = dict[str, Tensor]

GAMMA, ALPHA, BETA = 0.99, 0.6, 0.4
RELABELLED = 0.8
ACTION = 6
BLOCK_BYTES = 32 << 20

FRAMES = {"obs": (64, 64, 3)}
STATES = {"obs": (24,)}
GOALS = {"obs": (25,), "achieved_goal": (3,), "desired_goal": (3,)}


@dataclass(frozen=True, eq=False)
class Work:
    """A buffer and the batch to draw from it.

    Every value of a step follows from its time and env, and the action begins with those two
    numbers, so a batch says what it should hold. Observations with three axes are uint8 frames.
    """

    name: str
    observations: Mapping[str, tuple[int, ...]]
    capacity: int
    batch: int
    length: int = 1
    kind: Literal["cross", "within", "transitions", "hindsight"] = "cross"
    envs: int = 1
    episode: int = 0  # steps until a termination, or 0 for none
    n_step: int = 1
    stack: int = 1
    prioritized: bool = False
    pixels: torch.dtype = torch.float32
    tensors: bool = False  # whether steps arrive as tensors on the device, or from the host
    footage: Tensor | None = None  # frames to play in a loop, in place of noise

    @property
    def windows(self) -> bool:
        return self.kind in ("cross", "within")

    @property
    def ring(self) -> int:
        return self.capacity // self.envs

    @property
    def images(self) -> list[str]:
        return [key for key, shape in self.observations.items() if len(shape) == 3]

    @cached_property
    def example(self) -> Steps:
        """One step of one env."""
        return {key: value[0, 0] for key, value in self.steps(0, 1).items()}

    @property
    def step_bytes(self) -> int:
        return nbytes(self.example)

    @property
    def batch_bytes(self) -> tuple[int, int]:
        """The fewest bytes that a draw reads, and those that it writes."""
        frames = sum(self.example[key].nbytes for key in self.images)
        states = sum(self.example[key].nbytes for key in self.observations) - frames
        rest = self.step_bytes - frames - states
        views, rows = 1 if self.windows else 2, self.batch * self.length
        distinct = min(views * self.stack, self.stack + self.n_step)
        written = views * self.stack * self.pixels.itemsize
        small = views * states + rest
        return rows * (frames * distinct + small), rows * (frames * written + small)

    @cached_property
    def _pools(self) -> Steps:
        """Random rows that steps take in turn. A prime number of them stays out of step."""
        generator = torch.Generator().manual_seed(0)
        pools = {}
        for key, shape in {**self.observations, "action": (ACTION,), "reward": ()}.items():
            if key not in self.images:
                pools[key] = torch.randn((4099, *shape), generator=generator)
            elif self.footage is None:
                pools[key] = torch.randint(256, (251, *shape), generator=generator).byte()
            else:
                pools[key] = self.footage
        return pools

    def value(self, key: str, time: Tensor, env: Tensor) -> Tensor:
        """One field, as it is added."""
        if key in ("is_last", "terminated"):
            return self.remaining(time, env) == 0
        pool, serial = self._pools[key], time * self.envs + env
        rows = pool.index_select(0, serial.flatten() % len(pool))
        rows = rows.reshape(*serial.shape, *pool.shape[1:])
        if key == "action":
            rows[..., 0], rows[..., 1] = time, env
        return rows

    def remaining(self, time: Tensor, env: Tensor) -> Tensor:
        """How many later steps the episode has. Envs end theirs one after another."""
        return self.episode - 1 - (time + env) % self.episode

    def seen(self, key: str, time: Tensor, env: Tensor) -> Tensor:
        """An observation as a model takes it: frames are stacked, with channels first."""
        if key not in self.images:
            return self.value(key, time, env)
        times = [time - back for back in reversed(range(self.stack))]
        if self.stack > 1:
            first = (time - (time + env) % self.episode).clamp(min=0)
            times = [earlier.maximum(first) for earlier in times]
        return torch.cat([self.value(key, t, env).movedim(-1, -3) for t in times], -3)

    def _grid(self, start: int, count: int) -> tuple[Tensor, Tensor]:
        return torch.arange(start, start + count)[:, None], torch.arange(self.envs)[None]

    def steps(self, start: int, count: int) -> Steps:
        """`[count, envs, ...]`, with each observation once."""
        flags = ["is_last"] * bool(self.episode) + ["terminated"] * (not self.windows)
        return {key: self.value(key, *self._grid(start, count)) for key in [*self._pools, *flags]}

    def transitions(self, start: int, count: int) -> Steps:
        """The same steps for peers that store whole stacks and next observations."""
        time, env = self._grid(start, count)
        later = time + self.remaining(time, env).clamp(max=1)
        rows = {key: self.value(key, time, env) for key in ("action", "reward", "terminated")}
        for key in self.observations:
            rows[key], rows[f"next_{key}"] = self.seen(key, time, env), self.seen(key, later, env)
        return rows

    def blocks(self) -> Iterator[tuple[int, int]]:
        """The start and length of equal blocks that fill the ring and go on past its end."""
        most = BLOCK_BYTES // (self.step_bytes * self.envs * self.stack)
        count = max(1, min(most, self.ring // 8 - 1))
        return ((start, count) for start in range(0, self.ring + 1, count))


def nbytes(arrays: Mapping) -> int:
    return sum(array.nbytes for array in arrays.values())


def goal_reward(achieved: Tensor, desired: Tensor) -> Tensor:
    """A dense reward that NumPy arrays and tensors can both compute."""
    return -((achieved - desired) ** 2).sum(-1)


def fitting(work: Work, budget: float) -> int:
    """How many steps fit in so many bytes, in whole thousands."""
    return math.floor(budget / work.step_bytes / 1000) * 1000
