"""The dtypes that can be stored, and passing memory between NumPy and torch."""

import numpy as np
import torch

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


def to_tensor(array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """The same memory as a tensor."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.names:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """The same memory as a NumPy array, or a copy if it lies on a device."""
    if isinstance(array, np.ndarray):
        return array
    if array.dtype is torch.bfloat16:
        return array.view(torch.int16).numpy(force=True).view(BFLOAT16)
    return array.numpy(force=True)
