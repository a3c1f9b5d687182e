"""Episodes from an iterable, kept in a temporary file: a buffer must know its size beforehand."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gpubuf.datasets.casting import UserArray, as_numpy
from gpubuf.datasets.containers.column import NUMERIC, File, NamedColumns, slices
from gpubuf.datasets.refusals import blaming
from gpubuf.errors import FormatError
from gpubuf.fields import flattened

NestedSteps = Mapping[str, "UserArray | NestedSteps"]


class Spool(File):
    def __init__(self, episodes: Iterable[NestedSteps]) -> None:
        super().__init__(Path("<episodes>"))
        self.episodes = episodes  # still to be added
        self.offsets: dict[str, int] = {}
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as its columns)
        weakref.finalize(self, self.stream.close)

    def add(self, number: int, episode: NestedSteps) -> NamedColumns:
        """Write an episode of arrays `[steps, ...]`, and return them as columns."""
        columns = {}
        for name, value in flattened(episode).items():
            key = f"episode {number}: {name}"
            with blaming(f"{self.path}, {key!r}"):
                array = as_numpy(value)
            if not array.ndim:
                raise FormatError(f"{self.path}, {key!r}: is one value, not one for each step")
            self.offsets[key] = self.stream.seek(0, os.SEEK_END)  # reads move it
            columns[name] = self.declare(key, array.shape, array.dtype)
            if array.dtype.kind in NUMERIC:
                for part in slices(len(array), columns[name].row_bytes):
                    self.stream.write(array[part].astype(columns[name].dtype, copy=False).tobytes())
        return columns

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        column = self.columns[key]
        self.stream.seek(self.offsets[key] + start * column.row_bytes)
        data = self.stream.read((stop - start) * column.row_bytes)
        return start, np.frombuffer(data, column.dtype).reshape(stop - start, *column.shape)
