"""Changes of dtype that refuse to change a value, other than by a float's rounding."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from gpubuf.datasets.refusals import Refusal

UserArray = ArrayLike | torch.Tensor  # what users may give where an array is wanted


def host_dtype(dtype: torch.dtype) -> np.dtype:
    """NumPy has no bfloat16, so float32 carries it."""
    return torch.empty(0, dtype=torch.float32 if dtype is torch.bfloat16 else dtype).numpy().dtype


def as_numpy(value: UserArray) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).detach().cpu()
    return np.asarray(value)


def exactly(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """`values` in `host_dtype(dtype)`. Raises a Refusal if `dtype` cannot hold them."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(host_dtype(dtype), copy=False)
    if dtype is torch.bfloat16:
        changed = torch.tensor(cast.copy()).to(dtype).isinf().numpy() & ~np.isinf(values)
    elif cast is values:
        return cast
    elif dtype.is_floating_point:
        changed = np.isinf(cast) & ~np.isinf(values)
    else:
        changed = cast != values
    if changed.any():
        raise Refusal(f"has values that {dtype} cannot hold, such as {values[changed][0]}")
    return cast
