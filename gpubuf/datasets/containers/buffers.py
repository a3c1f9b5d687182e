"""A `Buffer` or a checkpoint, as columns that hold its episodes end to end."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gpubuf import checkpoint
from gpubuf.buffer import Buffer, buffer_of
from gpubuf.datasets.casting import as_numpy, host_dtype
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.refusals import Refusal


class Stored(File):
    """Buffers with the same fields, one after another."""

    def __init__(self, buffers: Sequence[Buffer], path: Path = Path("<buffer>")) -> None:
        super().__init__(path)
        self.buffers, self.fields = buffers, buffers[0].fields
        tables = {buffer: buffer.episodes() for buffer in buffers}
        self.places = [(b, index) for b in buffers for index in range(len(tables[b]["id"]))]
        self.ids, self.lengths, self.closed = (
            np.concatenate([as_numpy(table[key]) for table in tables.values()])
            for key in ("id", "length", "closed")
        )
        self.starts = self.lengths.cumsum() - self.lengths
        for name, field in self.fields.items():
            self.declare(name, (int(self.lengths.sum()), *field.shape), host_dtype(field.dtype))

    def episode(self, number: int | np.integer, keys: Sequence[str]) -> dict[str, np.ndarray]:
        buffer, index = self.places[number]
        steps = buffer.episode(index, [*keys, "id"])
        if steps["id"][0] != self.ids[number]:
            raise Refusal("has changed since reading began; read a copy of it")
        return {key: as_numpy(steps[key][: self.lengths[number]]) for key in keys}

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        number = int(self.starts.searchsorted(start, "right")) - 1
        return int(self.starts[number]), self.episode(number, [key])[key]


def mapped_checkpoint(path: Path) -> Stored:
    """The buffer of each rank that saved it. Nothing large is loaded."""
    ranks = len(checkpoint.Folder(path).shards())
    load = partial(checkpoint.load, path, "cpu", mmap=True, world_size=ranks)
    return Stored([buffer_of(load(rank=rank)) for rank in range(ranks)], path)
