"""A trainer's own state, as JSON and tensors, to be saved atomically with the buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpubuf.checkpoint.folder import Tensors
from gpubuf_kernels.dtypes import NUMPY_DTYPES, TORCH_DTYPES, to_numpy, to_tensor


def encode(value: Any, tensors: Tensors, where: str = "extra") -> Any:
    """JSON for a nest of state dicts. Copies of its arrays go into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity
    if isinstance(value, Mapping):
        pairs = ((key, item, f"{where}[{key!r}]") for key, item in value.items())
        return {"dict": [[encode(k, tensors, at), encode(v, tensors, at)] for k, v, at in pairs]}
    if isinstance(value, list | tuple):
        items = [encode(item, tensors, f"{where}[{n}]") for n, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    kind = "tensor" if isinstance(value, torch.Tensor) else "array"
    dtypes = NUMPY_DTYPES if kind == "tensor" else TORCH_DTYPES
    if not isinstance(value, torch.Tensor | np.ndarray) or value.dtype not in dtypes:
        raise TypeError(
            f"{where} is a {type(value).__name__}; a checkpoint holds only numeric tensors and "
            "arrays, numbers, strings and None, in dicts, lists and tuples"
        )
    name = str(len(tensors))
    tensors[name] = to_numpy(value).copy()
    return {kind: name}


def decode(encoded: Any, tensors: Tensors) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {decode(key, tensors): decode(item, tensors) for key, item in content}
    if kind in ("list", "tuple"):
        items = [decode(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    array = tensors[content].copy()
    return to_tensor(array) if kind == "tensor" else array
