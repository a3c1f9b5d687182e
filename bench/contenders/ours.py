"""gpubuf, with its defaults: contiguous CHW frames, and an id for every step."""

from typing import Any

import torch

import gpubuf
from bench.contenders.base import Contender
from bench.work import ALPHA, BETA, GAMMA, RELABELLED, Steps, goal_reward


class Fresh(Contender):
    """Every draw returns a new batch."""

    store = "device"

    def setup(self) -> None:
        work = self.work
        fields = {key: gpubuf.Field(v.shape, v.dtype) for key, v in work.example.items()}
        fields |= {key: self.image(work.observations[key]) for key in work.images}
        self.buffer = gpubuf.Buffer(
            fields, work.capacity, num_envs=work.envs, device=self.device, store=self.store
        )
        self.selector = gpubuf.Prioritized(ALPHA, BETA) if work.prioritized else None
        common: dict[str, Any] = {
            "keys": [*work.observations, "action", "reward"],
            "pixels": gpubuf.Pixels(work.pixels, stack=work.stack),
            "select": self.selector,
        }
        if work.windows:
            self.sampler = gpubuf.Windows(self.buffer, work.length, episodes=work.kind, **common)
            return
        common |= {"gamma": GAMMA, "n_step": work.n_step}
        if work.kind == "hindsight":
            self.sampler = gpubuf.Hindsight(self.buffer, goal_reward, ratio=RELABELLED, **common)
        else:
            self.sampler = gpubuf.Transitions(self.buffer, **common)

    def image(self, shape: tuple[int, ...]) -> gpubuf.Image:
        return gpubuf.Image(shape)

    @property
    def nbytes(self) -> float:
        return self.buffer.nbytes

    def step(self, time: int) -> Any:
        return {key: value[0] for key, value in self.block(time, 1).items()}

    def extend(self, block: Any) -> None:
        self.buffer.extend(block)

    def add(self, step: Any) -> None:
        self.buffer.add(step)

    def sample(self) -> Steps:
        return self.sampler.sample(self.work.batch)

    def update(self, batch: Steps, priorities: Any) -> None:
        self.selector.update(batch["start_id"], priorities)


class Refilled(Fresh):
    """Every draw refills the first batch."""

    def fill(self) -> int:
        added = super().fill()
        self.batch = super().sample()
        self.prepare()
        for value in self.batch.values():
            value.zero_()  # so that the check fails if a draw leaves the batch as it was
        return added

    def prepare(self) -> None:
        """Anything more to do once there is a batch."""

    def sample(self) -> Steps:
        return self.sampler.sample(self.work.batch, out=self.batch)


class Graphed(Refilled):
    """The draw is a replay of a CUDA graph. Adds stay eager."""

    def prepare(self) -> None:
        super().sample()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # JAX has threads
            super().sample()

    def sample(self) -> Steps:
        self.graph.replay()
        return self.batch


class Hosted(Fresh):
    store = "host"


class Compressed(Fresh):
    """The budget is that of raw frames and a half, so that all contenders hold the same steps."""

    def image(self, shape: tuple[int, ...]) -> gpubuf.Image:
        return gpubuf.Image(shape, max_bytes=self.work.capacity * self.work.step_bytes * 3 // 2)
