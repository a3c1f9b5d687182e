"""A `Buffer` or a checkpoint, as columns that hold its episodes end to end."""

from pathlib import Path

import numpy as np

from gpubuf.buffer import Buffer
from gpubuf.datasets.casting import as_numpy, host_dtype
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.refusals import Refusal
from gpubuf.errors import FormatError


def load_checkpoint(path: Path) -> Buffer:
    try:
        return Buffer.load(path, device="cpu", mmap=True)
    except FormatError:
        raise
    except ValueError:  # several ranks saved it, and one process cannot map their shards
        return Buffer.load(path, device="cpu")


class Stored(File):
    def __init__(self, buffer: Buffer, path: Path = Path("<buffer>")) -> None:
        super().__init__(path)
        self.buffer = buffer
        table = {key: as_numpy(values) for key, values in buffer.episodes().items()}
        self.ids, self.lengths, self.closed = table["id"], table["length"], table["closed"]
        self.starts = self.lengths.cumsum() - self.lengths
        for name, field in buffer.fields.items():
            self.declare(name, (int(self.lengths.sum()), *field.shape), host_dtype(field.dtype))

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        index = int(self.starts.searchsorted(start, "right")) - 1
        steps = self.buffer.episode(index, [key, "id"])
        if steps["id"][0] != self.ids[index]:
            raise Refusal("has changed since reading began; read a copy of it")
        return int(self.starts[index]), as_numpy(steps[key][: self.lengths[index]])
