"""One vocabulary over NumPy and torch, so that index arithmetic is written once.

On the CPU, state lives in NumPy arrays, whose calls cost less than torch's; on a GPU it lives in
tensors. Operators, indexing and most methods already agree. This module holds what does not.
Dtypes are always named by torch.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

Array: TypeAlias = Any
"""An `np.ndarray` or a `torch.Tensor`."""

Shape: TypeAlias = int | Sequence[int]

NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64"),
    )
}
# NumPy has no bfloat16. A one-member record carries its bits, and refuses arithmetic.
BFLOAT16 = NUMPY_DTYPES[torch.bfloat16] = np.dtype([("bfloat16", np.int16)])
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}
# torch cannot index the wide unsigned types, so their bits move as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def to_tensor(array: Array) -> torch.Tensor:
    """The same memory as a tensor."""
    if not isinstance(array, np.ndarray):  # a tensor's type is slower to ask about
        return array
    if array.dtype.names:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(array: Array) -> np.ndarray:
    """The same memory as a NumPy array, or a copy if it lies on a device."""
    if isinstance(array, np.ndarray):
        return array
    if array.dtype is torch.bfloat16:
        return array.view(torch.int16).numpy(force=True).view(BFLOAT16)
    if array.is_cpu and not array.requires_grad:
        return array.numpy()
    return array.numpy(force=True)


def _accumulate(ufunc: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """In place. NumPy's own goes column by column, which is slow for wide rows."""
    if rows[0].size < 128:
        return ufunc.accumulate(rows, 0, out=rows)
    for before, row in pairwise(rows):
        ufunc(before, row, out=row)
    return rows


class NumpyArrays:
    """The vocabulary for the CPU."""

    where: Any = staticmethod(np.where)
    minimum: Any = staticmethod(np.minimum)
    maximum: Any = staticmethod(np.maximum)
    concatenate: Any = staticmethod(np.concatenate)
    exp: Any = staticmethod(np.exp)
    log: Any = staticmethod(np.log)
    isfinite: Any = staticmethod(np.isfinite)
    asarray = staticmethod(to_numpy)

    def empty(self, shape: Shape, dtype: torch.dtype = torch.int64) -> Array:
        return np.empty(shape, NUMPY_DTYPES[dtype])

    def zeros(self, shape: Shape, dtype: torch.dtype = torch.int64) -> Array:
        return np.zeros(shape, NUMPY_DTYPES[dtype])

    def full(self, value: float, dtype: torch.dtype) -> Array:
        """One value, with no axes."""
        return self.cast(np.array(value), dtype)

    def arange(self, *bounds: int) -> Array:
        return np.arange(*bounds, dtype=np.int64)

    def cast(self, array: Array, dtype: torch.dtype) -> Array:
        if dtype is torch.bfloat16 or array.dtype.names:
            return to_numpy(to_tensor(array).to(dtype))
        return array.astype(NUMPY_DTYPES[dtype], copy=False)

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def wrap(self, vector: Array, modulus: Any) -> Array:
        """`%` for long arrays: NumPy vectorises division by one number, but not the remainder."""
        return vector % modulus if vector.size < 256 else vector - vector // modulus * modulus

    def take(self, array: Array, rows: Array, out: Array = None) -> Array:
        """`array[rows]`, for rows known to be in range."""
        if array.flags.c_contiguous:
            return array.take(rows, 0, out, "clip")
        assert out is None
        return array[rows]  # `take` would first copy all of a strided array

    def bits(self, array: Array) -> Array:
        """A view that can be indexed, whatever the dtype."""
        return array

    def dtype_of(self, array: Array) -> torch.dtype:
        return TORCH_DTYPES[array.dtype]

    def copy(self, array: Array) -> Array:
        return array.copy()

    def truth(self, flags: Array) -> Array:
        """Flags of any dtype as bool."""
        return flags if flags.dtype.kind == "b" else self.cast(flags, torch.bool)

    def extremes(self, vector: Array) -> tuple[int, int]:
        """The least and the greatest value. Waits for a device."""
        return vector.item(vector.argmin()), vector.item(vector.argmax())  # faster than min()

    def row_sums(self, matrix: Array) -> Array:
        return np.einsum("ij->i", matrix)  # several times faster than sum(1) on short rows

    def row_cumsums(self, matrix: Array) -> Array:
        return torch.from_numpy(matrix).cumsum(1).numpy()  # likewise

    def first_true(self, matrix: Array) -> Array:
        """The column of each row's first true value."""
        return matrix.argmax(1)

    def nonzero(self, mask: Array) -> Array:
        """Indices of the true values of a vector. Waits for a device."""
        return mask.nonzero()[0]

    def search(self, ascending: Array, values: Array) -> Array:
        """How many entries are at most each value."""
        return ascending.searchsorted(values, "right")

    def argsort(self, vector: Array) -> Array:
        return vector.argsort(kind="stable")

    def smallest(self, vector: Array, count: int) -> Array:
        """The `count` smallest values, ascending."""
        return np.sort(np.partition(vector, count - 1)[:count])

    def cumsum(self, array: Array) -> Array:
        """Running sums down the first axis, of flags or integers."""
        return _accumulate(np.add, array.astype(np.int64))

    def cumprod(self, array: Array) -> Array:
        return _accumulate(np.multiply, array.copy())

    def logcumsumexp(self, array: Array) -> Array:
        return np.logaddexp.accumulate(array, 0)


class TorchArrays:
    """The vocabulary for a device. Nothing here waits for it unless it says so."""

    where: Any = staticmethod(torch.where)
    minimum: Any = staticmethod(torch.clamp_max)  # unlike torch.minimum, these take numbers too
    maximum: Any = staticmethod(torch.clamp_min)
    concatenate: Any = staticmethod(torch.cat)
    exp: Any = staticmethod(torch.exp)
    log: Any = staticmethod(torch.log)
    isfinite: Any = staticmethod(torch.isfinite)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def asarray(self, array: Array) -> Array:
        """Waits, if the array has to be moved."""
        return to_tensor(array).to(self.device)

    def empty(self, shape: Shape, dtype: torch.dtype = torch.int64) -> Array:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: Shape, dtype: torch.dtype = torch.int64) -> Array:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def full(self, value: float, dtype: torch.dtype) -> Array:
        return torch.full((), value, dtype=dtype, device=self.device)

    def arange(self, *bounds: int) -> Array:
        return torch.arange(*bounds, device=self.device)

    def cast(self, array: Array, dtype: torch.dtype) -> Array:
        return array.to(dtype)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def wrap(self, vector: Array, modulus: Any) -> Array:
        return vector % modulus

    def take(self, array: Array, rows: Array, out: Array = None) -> Array:
        values = self.bits(array)[rows].view(array.dtype)
        return values if out is None else out.copy_(values)

    def bits(self, array: Array) -> Array:
        return array.view(_SIGNED[array.dtype]) if array.dtype in _SIGNED else array

    def dtype_of(self, array: Array) -> torch.dtype:
        return array.dtype

    def copy(self, array: Array) -> Array:
        return array.clone()

    def truth(self, flags: Array) -> Array:
        return flags.bool()

    def extremes(self, vector: Array) -> tuple[int, int]:
        return int(vector.min()), int(vector.max())

    def row_sums(self, matrix: Array) -> Array:
        return matrix.sum(1)

    def row_cumsums(self, matrix: Array) -> Array:
        return matrix.cpu().cumsum(1).to(self.device)  # a parallel scan need not ascend

    def first_true(self, matrix: Array) -> Array:
        return matrix.byte().argmax(1)

    def nonzero(self, mask: Array) -> Array:
        return mask.nonzero()[:, 0]

    def search(self, ascending: Array, values: Array) -> Array:
        return torch.searchsorted(ascending, values, right=True)

    def argsort(self, vector: Array) -> Array:
        return vector.argsort(stable=True)

    def smallest(self, vector: Array, count: int) -> Array:
        return vector.topk(count, largest=False).values

    def cumsum(self, array: Array) -> Array:
        return array.cumsum(0)

    def cumprod(self, array: Array) -> Array:
        return array.cumprod(0)

    def logcumsumexp(self, array: Array) -> Array:
        return array.logcumsumexp(0)


Arrays: TypeAlias = NumpyArrays | TorchArrays
NUMPY = NumpyArrays()
torch_arrays = cache(TorchArrays)


def arrays_of(array: Array) -> Arrays:
    """The vocabulary that makes arrays like this one."""
    return NUMPY if isinstance(array, np.ndarray) else torch_arrays(array.device)
