"""Pickled dicts of NumPy arrays, read without calling anything that the file names.

NumPy's own constructors are not safe to allow: given an object dtype they treat bytes as
pointers. So each allowed name maps to a stand-in that only records its arguments.
"""

import gzip
import lzma
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gpubuf.datasets.columns import NUMERIC, File
from gpubuf.errors import FormatError

OPENERS: dict[bytes, Callable[..., Any]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}


class Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple) -> None:
        self.order = state[1]


class Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.state = data, dtype, shape, "F" if fortran else "C"


def from_buffer(
    data: Any, dtype: Dtype, shape: tuple, order: str, axes: tuple | None = None
) -> np.ndarray:
    """An array over `data`. Values that are not numbers are left out: only their shape is kept."""
    stored = np.dtype(dtype.code)
    if stored.kind not in NUMERIC:
        return np.broadcast_to(np.array(None), shape)
    data = data.encode("latin1") if isinstance(data, str) else data
    flat = np.frombuffer(data, stored.newbyteorder(dtype.order))
    if axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order="F" if order == "F" else "C")


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, Array):
        return from_buffer(*value.state)
    if isinstance(value, list | tuple):
        rows = [as_array(row) for row in value]
        if len({row.shape for row in rows}) > 1:
            return np.broadcast_to(np.array(None), len(rows))
        return np.array(rows)
    return np.asarray(value if isinstance(value, np.ndarray | int | float) else None)


ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": Array,
    "numpy.dtype": Dtype,
    "numpy.core.multiarray._reconstruct": Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: from_buffer(data, dtype, (), "C"),
    "numpy.core.numeric._frombuffer": from_buffer,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),  # bytes, in protocol 2
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": lambda: {},
}


class Unpickler(pickle._Unpickler):
    """Built on the Python unpickler: one damaged memo index makes the C one fill gigabytes."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, stream: Any, path: Path) -> None:
        super().__init__(stream, encoding="latin1")
        self.path = path

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        stand_in = ALLOWED.get(full.replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise FormatError(
                f"{self.path}: refused, because the pickle refers to {full!r} and that could run "
                "code; it may hold only NumPy arrays, numbers, lists and dicts"
            )
        return stand_in

    def load_bytearray(self: Any) -> None:
        """As bytes: the inherited method zeroes as much memory as a damaged length asks for."""
        self.append(self.read(*struct.unpack("<Q", self.read(8))))

    dispatch[pickle.BYTEARRAY8[0]] = load_bytearray


class Pickle(File):
    """A pickle has no index, so it is loaded whole, and again after `close`."""

    overlaps = False  # each holds all its arrays in memory

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.arrays = self._load()
        self.nbytes = sum(array.nbytes for array in self.arrays.values())
        for key, array in self.arrays.items():
            self.declare(key, array.shape, array.dtype)

    def _load(self) -> dict[str, np.ndarray]:
        with self.path.open("rb") as handle:
            opener = OPENERS.get(handle.read(2), open)
        with opener(self.path, "rb") as stream:
            content = Unpickler(stream, self.path).load()
            if stream.read(1):  # reaching the end also checks a compressed file's checksum
                raise FormatError(f"{self.path}: more data follows the pickle")
        if not isinstance(content, dict):
            raise FormatError(f"{self.path}: the pickle is not a dict of arrays")
        return {str(key): as_array(value) for key, value in content.items()}

    def read(self, key: str, start: int, out: np.ndarray) -> None:
        self.arrays = self.arrays or self._load()
        out[:] = self.arrays[key][start : start + len(out)]

    def close(self) -> None:
        self.arrays = {}
