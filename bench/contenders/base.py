"""What the harness asks of a contender."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from bench.work import Steps, Work


class Contender:
    """A replay buffer set up for one work.

    Steps are put into the contender's own form before the clock starts. Everything that makes a
    batch ready for a model (moving it to the device, casting and scaling frames) is timed.
    """

    host_only = False  # takes NumPy arrays, wherever the steps arise
    own_allocator = False  # torch cannot see its GPU memory

    def __init__(self, work: Work, device: torch.device) -> None:
        self.work, self.device = work, device
        self.setup()

    def setup(self) -> None:
        raise NotImplementedError

    @property
    def nbytes(self) -> float:
        """The bytes that hold the steps."""
        raise NotImplementedError

    def place(self, values: Tensor) -> Any:
        """Values that arise on the device, as this contender takes them."""
        return values.numpy() if self.host_only else values.to(self.device)

    def given(self, steps: Steps) -> dict[str, Any]:
        """Steps as the work's envs would hand them over."""
        return {k: self.place(v) if self.work.tensors else v.numpy() for k, v in steps.items()}

    def block(self, start: int, count: int) -> Any:
        """The argument of `extend` for these steps."""
        return self.given(self.work.steps(start, count))

    def step(self, time: int) -> Any:
        """The argument of `add` for this step."""
        return self.block(time, 1)

    def extend(self, block: Any) -> None:
        self.add(block)

    def add(self, step: Any) -> None:
        raise NotImplementedError

    def sample(self) -> Any:
        raise NotImplementedError

    def update(self, batch: Any, priorities: Any) -> None:
        raise NotImplementedError

    def unpack(self, batch: Any) -> Mapping[str, Tensor]:
        """The batch under gpubuf's names, for the checks. It only renames and takes views."""
        return batch

    def settle(self) -> None:
        """Wait for work that runs outside torch."""

    def fill(self) -> int:
        """Wrap the ring, ending with single steps. Returns how many steps each env has had."""
        for start, count in self.work.blocks():
            self.extend(self.block(start, count))
        end, singles = start + count, 4
        # Timed adds go round one episode's steps, so boundaries come at their usual rate.
        self._steps = cycle([self.step(end + i) for i in range(self.work.episode or 8)])
        self._priorities = self.place(torch.rand(self.work.batch) + 0.1)
        for _ in range(singles):
            self.add_next()
        return end + singles

    def add_next(self) -> None:
        self.add(next(self._steps))

    def loop(self) -> None:
        """The buffer's part of one training step."""
        self.add(next(self._steps))
        batch = self.sample()
        if self.work.prioritized:
            self.update(batch, self._priorities)

    def scale(self, frames: Tensor) -> Tensor:
        """Bytes in the work's pixel type: cast, then divided in place. Strides are kept."""
        pixels = self.work.pixels
        return frames if pixels is torch.uint8 else frames.to(pixels).div_(255)

    def finish(self, batch: Steps) -> Steps:
        """Turn HWC frames into scaled CHW views, which spares a peer the transposing copy."""
        for key in self.work.images:
            batch[key] = self.scale(batch[key]).movedim(-1, -3)
        return batch
