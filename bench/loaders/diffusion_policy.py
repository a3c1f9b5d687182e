"""Diffusion Policy's sampler, over an uncompressed copy in memory, as it trains on PushT."""

from collections.abc import Iterable

import numpy as np
import torch
from diffusion_policy.common.replay_buffer import ReplayBuffer
from diffusion_policy.common.sampler import SequenceSampler
from einops import rearrange

from bench.loaders.base import SKIP, SPAN, Batch, Contender, Episode


class SkippingSampler(SequenceSampler):
    """It has no frame skip. Its spans are views, so the skipped frames cost nothing."""

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span = self.sample_sequence(number)
        return span["img"][::SKIP], span["action"]


class InMemory(Contender):
    packages = ("torch", "zarr", "numba")

    def write(self, episodes: Iterable[Episode]) -> None:
        steps = ReplayBuffer.create_empty_numpy()
        for frames, actions in episodes:
            steps.add_episode({"img": frames, "action": actions})
        steps.save_to_path(str(self.path))

    def compile(self) -> None:
        steps = ReplayBuffer.create_empty_numpy()
        steps.add_episode({"action": np.zeros((SPAN, 1))})
        SkippingSampler(steps, SPAN)

    def open(self) -> None:
        steps = ReplayBuffer.copy_from_path(str(self.path), keys=["img", "action"])
        self.dataset = SkippingSampler(steps, SPAN)

    def finish(self, collated: list[torch.Tensor]) -> Batch:
        frames, actions = collated
        return Batch(
            rearrange(frames.float().div_(255), "b t h w c -> b t c h w"),
            rearrange(actions, "b (t k) a -> b t (k a)", k=SKIP),
        )
