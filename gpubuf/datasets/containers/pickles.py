"""Pickled dicts of NumPy arrays. Long arrays stay in the file until their rows are wanted."""

import gzip
import lzma
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from gpubuf.datasets.containers.column import NUMERIC, File
from gpubuf.datasets.containers.unpickle import Extent, PickledArray, Unpickler
from gpubuf.datasets.refusals import Refusal, check_nesting, check_sharing

OPENERS: dict[bytes, Callable[..., Any]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}
SMALL_OPCODES, SMALL_BYTES = 4096, 1 << 20  # added to a pickle's size: a tiny one may share more
KEPT_BYTES = 256 << 10  # a larger array is dropped with its file, and unpickled again if needed


def rows_in_file(value: object) -> TypeGuard[PickledArray]:
    return (
        isinstance(value, PickledArray)
        and isinstance(value.data, Extent)
        and (value.order, value.axes) == ("C", None)
        and value.dtype.kind in NUMERIC
        and value.data.size == math.prod(value.shape) * value.dtype.itemsize
        and bool(value.shape)
    )


class Stacker:
    """Turns unpickled values into arrays, and counts the work that shared values multiply."""

    def __init__(self, unpickler: Unpickler) -> None:
        self.unpickler, self.values, self.nbytes = unpickler, 0, 0

    def stack(self, value: object, depth: int = 0) -> np.ndarray:
        """What is not made of numbers is left out, and only its shape is kept."""
        self.values += 1
        check_nesting(depth)
        check_sharing(self.values, self.unpickler.opcodes + SMALL_OPCODES)
        if isinstance(value, list | tuple):
            rows = [self.stack(row, depth + 1) for row in value]
            if len({row.shape for row in rows}) < 2 and all(row.dtype != object for row in rows):
                return np.array(rows)
            return np.broadcast_to(np.array(None), len(rows))
        if not isinstance(value, PickledArray):
            return np.asarray(value if isinstance(value, int | float) else None)
        if value.dtype.kind not in NUMERIC:
            return np.broadcast_to(np.array(None), value.shape)
        flat = np.frombuffer(self._bytes(value.data), value.dtype)
        if value.axes is not None:
            return flat.reshape(value.shape).transpose(value.axes)
        return flat.reshape(value.shape, order="F" if value.order == "F" else "C")

    def _bytes(self, data: Extent | bytes | str) -> bytes:
        self.nbytes += data.size if isinstance(data, Extent) else len(data)
        check_sharing(self.nbytes, self.unpickler.position + SMALL_BYTES)
        if isinstance(data, Extent):
            self.unpickler.stream.seek(data.offset)
            return self.unpickler.stream.read(data.size)
        return data.encode("latin1") if isinstance(data, str) else data


class Pickle(File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as handle:
            self.opener = OPENERS.get(handle.read(2), open)
        self.arrays = self._load()
        for key, array in self.arrays.items():
            self.declare(key, array.shape, array.dtype)

    def _load(self) -> dict[str, PickledArray | np.ndarray]:
        with self.opener(self.path, "rb") as stream:
            unpickler = Unpickler(stream, self.path.stat().st_size)
            content = unpickler.load()
            if not isinstance(content, dict):
                raise Refusal("unknown format: the pickle is not a dict of arrays")
            if stream.read(1):  # reaching the end also checks a compressed file's checksum
                raise Refusal("more data follows the pickle")
            stack = Stacker(unpickler).stack
            return {key: v if rows_in_file(v) else stack(v) for key, v in content.items()}

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        if key not in self.arrays:
            self.arrays = self._load()
        array = self.arrays[key]
        if isinstance(array, np.ndarray):
            return start, np.atleast_1d(array)[start:stop]
        stream = self.opened(key, lambda: self.opener(self.path, "rb"))  # going back is slow
        row_bytes = self.columns[key].row_bytes
        stream.seek(array.data.offset + start * row_bytes)
        data = stream.read((stop - start) * row_bytes)
        return start, np.frombuffer(data, array.dtype).reshape(stop - start, *array.shape[1:])

    def close(self) -> None:
        super().close()
        arrays = self.arrays.items()
        self.arrays = {key: a for key, a in arrays if getattr(a, "nbytes", 0) <= KEPT_BYTES}
