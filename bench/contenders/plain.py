"""Buffers that people write themselves, in plain torch on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.contenders.base import Contender
from bench.work import Steps, nbytes


class Gather(Contender):
    """One `index_select` for each field, which is faster on the CPU than indexing."""

    def setup(self) -> None:
        work, self.added = self.work, 0
        self.arrays = {
            key: value.new_empty((work.ring, work.envs, *value.shape), device=self.device)
            for key, value in work.example.items()
        }
        self.offsets = torch.arange(work.length, device=self.device) * work.envs

    @property
    def nbytes(self) -> float:
        return nbytes(self.arrays)

    def add(self, step: Any) -> None:
        count, cursor = len(step["reward"]), self.added % self.work.ring
        fits = min(count, self.work.ring - cursor)
        for key, array in self.arrays.items():
            values = torch.as_tensor(step[key])
            if fits < count:
                array[: count - fits], values = values[fits:], values[:fits]
            array[cursor : cursor + fits] = values
        self.added += count

    def span(self) -> tuple[int, int]:
        """The times at which a window of the full ring can start."""
        return self.added - self.work.ring, self.added - self.work.length + 1

    def starts(self) -> Tensor:
        low, high = (time * self.work.envs for time in self.span())
        return torch.randint(low, high, (self.work.batch, 1), device=self.device)

    def rows(self, starts: Tensor) -> Tensor:
        return ((starts + self.offsets) % (self.work.ring * self.work.envs)).flatten()

    def take(self, rows: Tensor) -> Steps:
        return {
            key: array.flatten(0, 1).index_select(0, rows).unflatten(0, (self.work.batch, -1))
            for key, array in self.arrays.items()
        }

    def gather(self, starts: Tensor) -> Steps:
        return self.finish(self.take(self.rows(starts)))

    def sample(self) -> Steps:
        return self.gather(self.starts())


class CompiledGather(Gather):
    """The same, with indexing, gather, cast and division fused by `torch.compile`."""

    def setup(self) -> None:
        super().setup()
        self.gather = torch.compile(self.gather, dynamic=False, fullgraph=True)


class Slices(Gather):
    """STORM's method: a Python slice for each window of each field, then stack, cat and divide.

    A slice cannot wrap, so a window over the end of the array moves back to fit.
    """

    def sample(self) -> Steps:
        work = self.work
        parts: dict[str, list[Tensor]] = {key: [] for key in self.arrays}
        for env in range(work.envs):
            rows = np.random.randint(*self.span(), work.batch // work.envs) % work.ring
            rows = np.minimum(rows, work.ring - work.length).tolist()
            for key, array in self.arrays.items():
                parts[key].append(torch.stack([array[r : r + work.length, env] for r in rows]))
        batch = {key: torch.cat(stacks) for key, stacks in parts.items()}
        return batch | {key: (batch[key].float() / 255).movedim(-1, -3) for key in work.images}
