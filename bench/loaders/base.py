"""The batch that every contender must deliver, and what a contender is.

This runs in each peer's own environment, so it needs only NumPy, torch and einops.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

CLIPS, FRAMES, SKIP = 64, 4, 5  # clips in a batch, frames in a clip, steps between them
SPAN = FRAMES * SKIP


class Batch(NamedTuple):
    frames: torch.Tensor  # float32 [B, FRAMES, 3, H, W], from 0 to 1, in any memory order
    actions: torch.Tensor  # float32 [B, FRAMES, SKIP * A]


class Episode(NamedTuple):
    frames: np.ndarray  # uint8 [T, H, W, 3]
    actions: np.ndarray  # float32 [T, A]


@dataclass
class Contender:
    """A loader of every clip that lies within an episode, numbered by episode and then by step."""

    path: Path
    size: tuple[int, int]  # of the frames in a batch
    dataset: Dataset = field(init=False)

    packages = ("torch",)  # whose versions the results record
    worker_counts = (4, 2, 1, 0)  # 0 comes last: a video decoder does not survive a fork

    def write(self, episodes: Iterable[Episode]) -> None:
        """Store a dataset at `path`, with the contender's own writer."""
        raise NotImplementedError

    def compile(self) -> None:
        """Get any just-in-time compilation done, before the clock starts."""

    def open(self) -> None:
        """Do whatever comes before the first batch. A peer sets `dataset`."""
        raise NotImplementedError

    def finish(self, collated: Any) -> Batch:
        """Runs in the training process, since bytes are cheaper than floats to send there."""
        raise NotImplementedError

    def _load(self, order: Iterable[int], workers: int) -> Iterator[Batch]:
        return map(self.finish, DataLoader(self.dataset, CLIPS, sampler=order, num_workers=workers))

    def epoch(self, workers: int) -> Iterator[Batch]:
        return self._load(RandomSampler(self.dataset), workers)

    def endless(self, workers: int) -> Iterator[Batch]:
        return self._load(RandomSampler(self.dataset, True, 10**9), workers)

    def at(self, numbers: Sequence[int]) -> Batch:
        return next(self._load(numbers, workers=0))
