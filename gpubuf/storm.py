"""A replacement for STORM's `replay_buffer.py`: `from gpubuf.storm import ReplayBuffer`."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf.buffer import Buffer
from gpubuf.datasets import read
from gpubuf.errors import NotReady
from gpubuf.fields import Field, Image
from gpubuf.samplers import Mix, Pixels, Windows
from gpubuf.samplers.base import DEFAULT_PIXELS

Sample = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


@eager
class ReplayBuffer:
    """STORM's interface over a `Buffer`. Windows cross episodes, but never the write head.

    Unlike STORM's own, it draws exactly the rows asked for, from all envs together, and always
    returns tensors, with float32 actions, rewards and terminations.

    >>> from gpubuf.storm import ReplayBuffer
    >>> replay = ReplayBuffer((8, 8, 3), num_envs=1, max_length=100, warmup_length=3)
    >>> while not replay.ready():
    ...     replay.append(torch.zeros(1, 8, 8, 3).byte(), [2], [0.0], [False])
    >>> [list(tensor.shape) for tensor in replay.sample(5, 0, batch_length=4)]
    [[5, 4, 3, 8, 8], [5, 4], [5, 4], [5, 4]]

    Args:
        store_on_gpu: False stores on the host. Without CUDA, everything runs on the CPU.
        pixels: the form of sampled frames. `Pixels(layout="channels_last")` gives the strides of
            STORM's own batches.
    """

    _counted = -1  # the buffer's count of changes when `_length` was right

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_envs: int,
        max_length: int = 1_000_000,
        warmup_length: int = 50_000,
        store_on_gpu: bool = False,
        *,
        pixels: Pixels = DEFAULT_PIXELS,
    ) -> None:
        self.num_envs = num_envs
        self.max_length = max_length
        self.warmup_length = warmup_length
        self.store_on_gpu = store_on_gpu
        scalars = dict.fromkeys(("action", "reward", "terminated"), Field())
        self.buffer = Buffer(
            {"obs": Image(tuple(obs_shape)), **scalars},
            max_length,
            num_envs=num_envs,
            store="device" if store_on_gpu else "host",
        )
        self.demonstrations: Buffer | None = None
        self._pixels = pixels
        self._samplers: dict[tuple[str, int], Any] = {}  # by kind and window length
        self._length = self._counted = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("buffer", "demonstrations") and name in vars(self):
            if name == "buffer" or value is not None:
                self._check_fit(name, value)
            self._samplers = {}
            if name == "buffer":
                self._counted = -1
        super().__setattr__(name, value)

    def _check_fit(self, name: str, other: Any) -> None:
        if not isinstance(other, Buffer):
            raise TypeError(f"{name} must be a Buffer, as Buffer.load gives, not {type(other)}")
        ours, theirs = (
            {key: (field.shape, field.dtype) for key, field in buffer.fields.items()}
            for buffer in (self.buffer, other)
        )
        if ours != theirs:
            advice = "; read them with like=replay.buffer" * (name == "demonstrations")
            raise ValueError(f"{name} must have the fields {ours}, not {theirs}{advice}")
        sizes = self.buffer.num_envs, self.buffer.capacity
        if name == "buffer" and (other.num_envs, other.capacity) != sizes:
            raise ValueError(
                f"buffer must have {sizes[0]} envs and the capacity {sizes[1]}, not "
                f"{other.num_envs} and {other.capacity}; its copy(capacity=...) changes the latter"
            )

    def __len__(self) -> int:
        return self.length * self.num_envs

    @property
    def length(self) -> int:
        """Steps in each env."""
        # STORM asks at every step, and a count waits for the device. So `append` keeps it up.
        if self._counted != (changes := self.buffer._storage.ledger.changes):
            self._length, self._counted = len(self.buffer) // self.num_envs, changes
        return self._length

    @property
    def external_buffer_length(self) -> int | None:
        return None if self.demonstrations is None else len(self.demonstrations)

    def ready(self) -> bool:
        return len(self) > self.warmup_length

    def append(self, obs: Any, action: Any, reward: Any, termination: Any) -> None:
        """Add one step: each `[num_envs, ...]`, with `obs` uint8 HWC."""
        length, ledger = self.length, self.buffer._storage.ledger
        self.buffer.add({"obs": obs, "action": action, "reward": reward, "terminated": termination})
        self._length, self._counted = min(length + 1, ledger.ring), ledger.changes

    def load_trajectory(self, path: str | os.PathLike[str]) -> None:
        """Load demonstrations from a STORM pickle, in place of any earlier ones."""
        self.demonstrations = read(
            path, format="storm_aligned", like=self.buffer, store=self.buffer.store
        )

    def sample(
        self, batch_size: int, external_batch_size: int, batch_length: int, to_device: Any = "cuda"
    ) -> Sample:
        """float32 `obs [B + external, T, C, H, W]` in [0, 1], `action`, `reward`, `termination`."""
        if arguments.integer("external_batch_size", external_batch_size, 0):
            return self._draw("mixed", batch_length, to_device, batch_size, external_batch_size)
        return self._draw("online", batch_length, to_device, batch_size)

    def sample_external(
        self, batch_size: int, batch_length: int, to_device: Any = "cuda"
    ) -> Sample:
        """Demonstrations alone, with `obs` uint8 `[B, T, H, W, C]`."""
        return self._draw("external", batch_length, to_device, batch_size)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_samplers": {}, "_counted": -1}

    def _sampler(self, kind: str, length: int) -> Any:
        if (kind, length) not in self._samplers:
            sampler: Windows | Mix
            if kind == "online":
                sampler = Windows(self.buffer, length, pixels=self._pixels)
            elif self.demonstrations is None:
                raise RuntimeError("no demonstrations are loaded; call load_trajectory first")
            elif kind == "external":
                sampler = Windows(self.demonstrations, length, pixels=None)
            else:
                shown = Windows(self.demonstrations, length, pixels=self._pixels)
                sampler = Mix(self._sampler("online", length), shown)
            self._samplers[kind, length] = sampler
        return self._samplers[kind, length]

    def _draw(self, kind: str, length: int, device: Any, *counts: int) -> Sample:
        try:
            batch = self._sampler(kind, length).sample(*counts)
        except NotReady:
            shown = f", and {self.external_buffer_length} demonstrated" * (kind != "online")
            raise NotReady(
                f"batch_length={length} needs as many steps, and there are {self.length} in each "
                f"env{shown}. Lower it, or raise warmup_length."
            ) from None
        sample = batch["obs"], batch["action"], batch["reward"], batch["terminated"]
        if self.buffer.device.type == "cpu" or device == "cuda":
            return sample
        return tuple(tensor.to(device) for tensor in sample)  # type: ignore[return-value]
