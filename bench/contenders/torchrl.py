"""TorchRL, storing on the device.

- `ReplayBuffer`, since `TensorDictReplayBuffer` also writes indices into every step and batch.
- `LazyTensorStorage`: flat for one env and for single transitions, else time by env with
  `dim_extend=0`, which spares each add a transpose.
- `SliceSampler` on a stored end flag, which it scans faster than trajectory ids. With
  `truncated_key=None` it does not gather the batch a second time, and with `init_key=None` it marks
  nothing. `cache_values` helps when no add comes between draws. With an add between them,
  `compile` gains nothing and `fragmented` is far slower. For windows that may cross episodes, no
  flag is ever set.
- `MultiStepTransform` sums rewards as steps are added, and stacks are stored whole.
- Priority trees lie on the GPU if the installed TorchRL has CUDA trees, and else on the host.
- Steps are TensorDicts before the clock starts.
"""

import logging
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.data.replay_buffers.samplers import prioritized
from torchrl.envs.transforms import MultiStepTransform

from bench.contenders.base import Contender
from bench.contenders.plain import Gather
from bench.work import ALPHA, BETA, GAMMA, Steps, nbytes

logging.getLogger("torchrl").setLevel(logging.WARNING)


def _provide_trees() -> None:
    """Compile TorchRL's priority trees from the sources in its wheel, if its own do not load.

    A wheel's extension works with one version of torch. The build takes a minute, and is cached.
    """
    if prioritized.SumSegmentTreeFp32 is None:
        from torch.utils.cpp_extension import load

        sources = sorted(map(str, Path(data.__file__).parents[1].glob("csrc/*.cpp")))
        extension = load("_torchrl", sources, extra_cflags=["-O3"])
        for name in dir(extension):
            if "SegmentTree" in name:
                setattr(prioritized, name, getattr(extension, name))


class TorchRL(Contender):
    slicing: ClassVar[dict[str, Any]] = {
        "end_key": "is_last",
        "truncated_key": None,
        "init_key": None,
        "cache_values": True,
    }

    def setup(self) -> None:
        work, options = self.work, {}
        self.flat = work.envs == 1 or not work.windows
        size = work.ring * work.envs
        if work.prioritized:
            _provide_trees()
        if work.windows and work.prioritized:
            options["sampler"] = data.PrioritizedSliceSampler(
                size, ALPHA, BETA, slice_len=work.length, **self.slicing
            )
        elif work.windows:
            options["sampler"] = data.SliceSampler(slice_len=work.length, **self.slicing)
        elif work.prioritized:
            options["sampler"] = data.PrioritizedSampler(size, ALPHA, BETA)
        if work.prioritized and prioritized.CudaSumSegmentTreeFp32 is None:
            options["sampler"]._device = torch.device("cpu")  # slice samplers take no device=
        if work.n_step > 1:
            options["transform"] = MultiStepTransform(work.n_step, GAMMA, done_keys=[])
        storage = data.LazyTensorStorage(size, device=self.device, ndim=1 if self.flat else 2)
        self.buffer = data.ReplayBuffer(
            storage=storage, batch_size=work.batch * work.length, dim_extend=0, **options
        )

    @property
    def nbytes(self) -> float:
        return self.buffer.storage[:].bytes()

    def block(self, start: int, count: int) -> TensorDict:
        work = self.work
        if work.windows:
            steps: dict[str, Any] = work.steps(start, count)
            steps.setdefault("is_last", torch.zeros((count, work.envs), dtype=torch.bool))
        else:
            steps = work.transitions(start, count)
            steps["next"] = {key: steps.pop(f"next_{key}") for key in work.observations}
            steps["next"]["reward"] = steps.pop("reward")[..., None]
            steps["next"]["done"] = steps.pop("terminated")[..., None]
        block = TensorDict(steps, [count, work.envs], device="cpu")
        block = block.to(self.device) if work.tensors else block
        return block.flatten() if self.flat else block

    def add(self, step: TensorDict) -> None:
        self.buffer.extend(step)

    def sample(self) -> Steps:
        work = self.work
        if work.prioritized:
            drawn, info = self.buffer.sample(return_info=True)
            batch = {"weight": info["priority_weight"], "index": info["index"]}
        else:
            drawn, batch = self.buffer.sample(), {}
        if work.windows:
            shape = work.batch, work.length
            return self.finish(batch | {k: v.unflatten(0, shape) for k, v in drawn.items()})
        batch.update(drawn.items())
        for key in work.images:
            batch[key] = self.scale(batch[key])
            batch["next"].set(key, self.scale(batch["next"].get(key)))
        return batch

    def update(self, batch: Any, priorities: Any) -> None:
        index = batch["index"]
        index = index[0] if isinstance(index, tuple) else index
        self.buffer.update_priority(index[:: self.work.length], priorities)

    def unpack(self, batch: Any) -> Steps:
        if self.work.windows:
            return batch
        later = {f"next_{key}": value for key, value in batch["next"].items()}
        return batch | later | {"reward": later["next_reward"], "terminated": later["next_done"]}


class Compressed(Gather):
    """`CompressedListStorage` with zstd, which is faster than its default, zlib.

    It holds the frames alone. The small fields and the choice of windows are plain torch, so the
    storage decodes nothing but the frames of the batch.
    """

    def setup(self) -> None:
        import zstandard

        super().setup()
        del self.arrays["obs"]
        packer, unpacker = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()

        def wrap(raw: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(raw), dtype=torch.uint8)

        storage = data.CompressedListStorage(
            self.work.capacity,
            compression_fn=lambda frame: wrap(packer.compress(frame.numpy().tobytes())),
            decompression_fn=lambda code, _: wrap(unpacker.decompress(code.numpy())),
        )
        self.frames = storage

    @property
    def nbytes(self) -> float:
        return nbytes(self.arrays) + self.frames.bytes()

    def add(self, step: Any) -> None:
        for time, frame in enumerate(torch.as_tensor(step["obs"])[:, 0], self.added):
            self.frames.set(time % self.work.ring, frame.cpu())
        super().add(step)

    def take(self, rows: torch.Tensor) -> Steps:
        frames = torch.stack(self.frames.get(rows.tolist())).to(self.device)
        shape = self.work.batch, self.work.length, *self.work.observations["obs"]
        return super().take(rows) | {"obs": frames.view(shape)}
