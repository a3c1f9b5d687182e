"""Pickled dicts of NumPy arrays, read without calling anything that the file names.

NumPy's own constructors are not safe to allow: given an object dtype they treat bytes as
pointers. So each allowed name maps to a stand-in that only records its arguments. That also lets
long arrays stay in the file until their rows are wanted.
"""

import gzip
import lzma
import math
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpubuf.datasets.columns import NUMERIC, File, slices
from gpubuf.errors import FormatError

OPENERS: dict[bytes, Callable[..., Any]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}
# Longer arrays are left in the file. In a compressed one, that means decompressing them twice.
LONG_BYTES, LONG_COMPRESSED_BYTES = 1 << 20, 64 << 20


class Extent(NamedTuple):
    """Bytes that were left in the file."""

    offset: int
    size: int


class Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.value = np.dtype(code if isinstance(code, str) else object)

    def __setstate__(self, state: tuple) -> None:
        self.value = self.value.newbyteorder(state[1])


class Array:
    """Takes the arguments of NumPy's `_frombuffer`, or later the state of an `ndarray`."""

    def __init__(
        self, data: Any, dtype: Dtype, shape: tuple = (), order: Any = "C", axes: Any = None
    ) -> None:
        self.data: Any = data.encode("latin1") if isinstance(data, str) else data
        self.dtype, self.shape, self.order, self.axes = dtype.value, tuple(shape), order, axes

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        Array.__init__(self, data, dtype, shape, "F" if fortran else "C")

    @property
    def rows_in_file(self) -> bool:
        return (
            isinstance(self.data, Extent)
            and (self.order, self.axes) == ("C", None)
            and self.dtype.kind in NUMERIC
            and self.data.size == math.prod(self.shape) * self.dtype.itemsize
        )


ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda *_: None,
    "numpy.dtype": Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: Array(b"", Dtype("O")),
    "numpy.core.multiarray.scalar": lambda dtype, data: Array(data, dtype),
    "numpy.core.numeric._frombuffer": Array,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),  # bytes, in protocol 2
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": lambda: {},
}


def load_bytes(width: int, unpickler: Any) -> None:
    size, stream = int.from_bytes(unpickler.read(width), "little"), unpickler.stream
    if size > unpickler.long_bytes and unpickler._unframer.current_frame is None:
        unpickler.append(Extent(stream.tell(), size))
        stream.seek(stream.tell() + size)
    else:
        unpickler.append(unpickler.read(size))


class Unpickler(pickle._Unpickler):
    """Built on the Python unpickler: one damaged memo index makes the C one fill gigabytes."""

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BINBYTES[0]: partial(load_bytes, 4),
        pickle.BINBYTES8[0]: partial(load_bytes, 8),
        pickle.BYTEARRAY8[0]: partial(load_bytes, 8),
    }

    def __init__(self, stream: Any, path: Path, long_bytes: int) -> None:
        super().__init__(stream, encoding="latin1")
        self.stream, self.path, self.long_bytes = stream, path, long_bytes

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        stand_in = ALLOWED.get(full.replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise FormatError(
                f"{self.path}: refused, because the pickle refers to {full!r} and that could run "
                "code; it may hold only NumPy arrays, numbers, lists and dicts"
            )
        return partial(stand_in)  # a fresh object, since a pickle can set attributes on it


def as_array(value: Any, stream: Any) -> np.ndarray:
    """What is not made of numbers is left out, and only its shape is kept."""
    if isinstance(value, list | tuple) and not isinstance(value, Extent):
        rows = [as_array(row, stream) for row in value]
        even = len({row.shape for row in rows}) < 2
        return np.array(rows) if even else np.broadcast_to(np.array(None), len(rows))
    if not isinstance(value, Array):
        return np.asarray(value if isinstance(value, int | float) else None)
    if value.dtype.kind not in NUMERIC:
        return np.broadcast_to(np.array(None), value.shape)
    data = value.data
    if isinstance(data, Extent):
        stream.seek(data.offset)
        data = stream.read(data.size)
    flat = np.frombuffer(data, value.dtype)
    if value.axes is not None:
        return flat.reshape(value.shape).transpose(value.axes)
    return flat.reshape(value.shape, order=value.order)


class Pickle(File):
    overlaps = False  # each may hold its arrays in memory

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as handle:
            self.opener = OPENERS.get(handle.read(2), open)
        self.stream: Any = None
        self.arrays = self._load()
        self.nbytes = sum(getattr(array, "nbytes", 0) for array in self.arrays.values())
        for key, array in self.arrays.items():
            self.declare(key, array.shape, array.dtype)

    def _load(self) -> dict[str, np.ndarray | Array]:
        long_bytes = LONG_BYTES if self.opener is open else LONG_COMPRESSED_BYTES
        with self.opener(self.path, "rb") as stream:
            content = Unpickler(stream, self.path, long_bytes).load()
            if stream.read(1):  # reaching the end also checks a compressed file's checksum
                raise FormatError(f"{self.path}: more data follows the pickle")
            if not isinstance(content, dict):
                raise FormatError(f"{self.path}: the pickle is not a dict of arrays")
            return {
                str(key): v if isinstance(v, Array) and v.rows_in_file else as_array(v, stream)
                for key, v in content.items()
            }

    def read(self, key: str, start: int, out: np.ndarray) -> None:
        self.arrays = self.arrays or self._load()
        array = self.arrays[key]
        if isinstance(array, np.ndarray):
            out[:] = array[start : start + len(out)]
            return
        self.stream = self.stream or self.opener(self.path, "rb")
        self.stream.seek(array.data.offset + start * (out.nbytes // len(out)))
        target = out.reshape(-1).view(np.uint8)
        for part in slices(len(target), 1):
            if self.stream.readinto(target[part]) < part.stop - part.start:
                raise EOFError("the array ends early")

    def close(self) -> None:
        self.arrays = {}
        if self.stream is not None:
            self.stream.close()
            self.stream = None
