"""stable-worldmodel's two fastest formats, as its writers leave them by default."""

from collections.abc import Iterable

import torch
from stable_worldmodel.data.formats.hdf5 import HDF5Dataset, HDF5Writer
from stable_worldmodel.data.formats.lance import LanceDataset, LanceWriter

from bench.loaders.base import FRAMES, SKIP, Batch, Contender, Episode


class Hdf5(Contender):
    packages = ("stable-worldmodel", "torch", "h5py")
    writer = HDF5Writer

    def write(self, episodes: Iterable[Episode]) -> None:
        with self.writer(self.path) as writer:
            writer.write_episodes({"pixels": [*e.frames], "action": [*e.actions]} for e in episodes)

    def open(self) -> None:
        self.dataset = HDF5Dataset(
            path=self.path, frameskip=SKIP, num_steps=FRAMES, keys_to_cache=["action"]
        )

    def finish(self, collated: dict[str, torch.Tensor]) -> Batch:
        return Batch(collated["pixels"].float().div_(255), collated["action"])


class Lance(Hdf5):
    packages = ("stable-worldmodel", "torch", "lancedb")
    writer = LanceWriter

    def open(self) -> None:
        self.dataset = LanceDataset(self.path, frameskip=SKIP, num_steps=FRAMES)
