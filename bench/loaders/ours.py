"""gpubuf, from the source's own files and from a converted copy."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

import gpubuf
from bench.loaders.base import CLIPS, FRAMES, SKIP, SPAN, Batch, Contender, Episode


class Reading(Contender):
    packages = ("torch", "numba", "av", "zarr")
    worker_counts = (0,)

    def read(self, episodes: Sequence[int] | None = None) -> gpubuf.Buffer:
        return gpubuf.read(self.path, episodes=episodes, size=self.size, device="cpu")

    def sample_from(self, buffer: gpubuf.Buffer) -> None:
        (self.key,) = (key for key, f in buffer.fields.items() if isinstance(f, gpubuf.Image))
        offsets = {self.key: range(0, SPAN, SKIP), "action": np.arange(SPAN).reshape(FRAMES, SKIP)}
        self.clips = gpubuf.Clips(buffer, offsets, pad=None, keys=offsets)

    def compile(self) -> None:
        self.sample_from(self.read(episodes=[0]))
        next(self.epoch(workers=0))

    def open(self) -> None:
        self.sample_from(self.read())

    def finish(self, collated: dict[str, torch.Tensor]) -> Batch:
        return Batch(collated[self.key], collated["action"].flatten(2))

    def epoch(self, workers: int) -> Iterator[Batch]:
        return map(self.finish, self.clips.epoch(CLIPS))

    def endless(self, workers: int) -> Iterator[Batch]:
        while True:
            yield self.finish(self.clips.sample(CLIPS))

    def at(self, numbers: Sequence[int]) -> Batch:
        return self.finish(self.clips.at(self.clips.starts()[numbers]))


class Converted(Reading):
    def write(self, episodes: Iterable[Episode]) -> None:
        steps = ({"frames": frames, "action": actions} for frames, actions in episodes)
        gpubuf.read(steps, device="cpu").save(self.path)

    def read(self, episodes: Sequence[int] | None = None) -> gpubuf.Buffer:
        """Mapping costs the same however many episodes are wanted."""
        return gpubuf.Buffer.load(self.path, device="cpu", mmap=True, verify=False)
