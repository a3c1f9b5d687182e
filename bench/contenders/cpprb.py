"""cpprb's `PrioritizedReplayBuffer`, which stores on the host and draws single transitions.

Next observations are stored outright: `next_of` saves memory, but adds a lookup to every draw and
needs a call at each episode's end. Priorities are handed over as a NumPy array, so on a GPU it is
spared the wait for them.
"""

from typing import Any

import cpprb
import torch

from bench.contenders.base import Contender
from bench.work import ALPHA, BETA, Steps, nbytes


class Cpprb(Contender):
    host_only = True

    def setup(self) -> None:
        self.example = {key: value[0] for key, value in self.block(0, 1).items()}
        layout = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in self.example.items()}
        self.buffer = cpprb.PrioritizedReplayBuffer(self.work.capacity, layout, alpha=ALPHA)

    @property
    def nbytes(self) -> float:
        return nbytes(self.example) * self.work.capacity

    def block(self, start: int, count: int) -> Any:
        rows = self.work.transitions(start, count)
        return self.given({key: value.flatten(0, 1) for key, value in rows.items()})

    def add(self, step: Any) -> None:
        self.buffer.add(**step)

    def sample(self) -> Steps:
        drawn = self.buffer.sample(self.work.batch, beta=BETA)
        index = drawn.pop("indexes")
        batch = {key: torch.as_tensor(value, device=self.device) for key, value in drawn.items()}
        return batch | {"index": index}

    def update(self, batch: Any, priorities: Any) -> None:
        self.buffer.update_priorities(batch["index"], priorities)

    def unpack(self, batch: Steps) -> Steps:
        return batch | {"weight": batch["weights"]}
