"""SheepRL's `SequentialReplayBuffer`, which stores on the host.

It runs in memory, not mapped, with neither argument checks nor clones. `sample_tensors` keeps the
stored types, so frames cross to a GPU as bytes and are scaled there. Its time-major result is a
view of batch-major memory, so turning it back copies nothing.
"""

from typing import Any

from sheeprl.data.buffers import SequentialReplayBuffer

from bench.contenders.base import Contender
from bench.work import Steps, nbytes


class SheepRL(Contender):
    host_only = True

    def setup(self) -> None:
        self.buffer = SequentialReplayBuffer(self.work.ring, self.work.envs, memmap=False)

    @property
    def nbytes(self) -> float:
        return nbytes(self.buffer.buffer)

    def add(self, step: Any) -> None:
        self.buffer.add(step, validate_args=False)

    def sample(self) -> Steps:
        drawn = self.buffer.sample_tensors(
            self.work.batch, sequence_length=self.work.length, device=self.device, from_numpy=True
        )
        return self.finish(drawn)

    def unpack(self, batch: Steps) -> Steps:
        return {key: value[0].transpose(0, 1) for key, value in batch.items()}
