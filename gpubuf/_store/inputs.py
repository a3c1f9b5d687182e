"""Checking what callers pass, before any of it is written."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpubuf._arguments import hint
from gpubuf._store.device import Array, Device
from gpubuf.fields import AnyField, Field, Image, flattened
from gpubuf_kernels.dtypes import NUMPY_DTYPES, TORCH_DTYPES, to_numpy, to_tensor

FLAG = Field((), torch.bool)
ID = Field((), torch.int64)


def by_field(values: Any, fields: Mapping[str, AnyField], complete: bool) -> dict[str, Any]:
    """A mapping's values, in the order of the buffer's fields."""
    given = flattened(values)
    if unknown := [name for name in given if name not in fields]:
        raise ValueError(
            f"unknown fields {unknown}; the buffer has {list(fields)}{hint(unknown[0], fields)}"
        )
    if complete and len(given) < len(fields):
        raise ValueError(f"missing fields {[name for name in fields if name not in given]}")
    return {name: given[name] for name in fields if name in given}


def as_array(label: str, value: Any, device: Device) -> Array:
    """A NumPy array, or a detached tensor if the value lies on a device."""
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach() if value.requires_grad else value
            return value if device.holds(value) else to_numpy(value)
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            return as_array(label, torch.stack(value), device)
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{label} is not an array of one shape and dtype: {error}") from None


def check(
    label: str,
    value: Any,
    field: AnyField,
    leading: tuple[int, ...],
    device: Device,
    axes: str = "rows",
) -> Array:
    """The value in the field's dtype, shaped `[*leading, *field.shape]`, for `device.run`."""
    array = as_array(label, value, device)
    if array.shape != leading + field.shape:
        raise ValueError(
            f"{label} has the shape {list(array.shape)}, but needs {[*leading, *field.shape]}: "
            f"{axes} {list(leading)}, then one step's {list(field.shape)}"
        )
    if isinstance(array, np.ndarray):
        return array if array.dtype == NUMPY_DTYPES[field.dtype] else _by_value(label, array, field)
    if array.dtype is field.dtype and array.device == device.place:
        return array
    if array.dtype is not field.dtype:
        _check_dtype(label, array.dtype, field)
    cast = array.to(device.place, field.dtype)
    if _most(array.dtype) > 2 * _most(field.dtype) and field.dtype.is_floating_point:
        fits = (cast.isinf() == array.isinf().to(device.place)).all()
        message = f"gpubuf: {label} takes {field.dtype}, in which its values overflow"
        torch._assert_async(fits, message)
    return cast


def check_ids(label: str, ids: Any, device: Device) -> Array:
    """Ids of any shape."""
    if type(ids) is torch.Tensor and ids.dtype is torch.int64 and is_ready(ids, device):
        return ids
    array = as_array(label, ids, device)
    return check(label, array, ID, tuple(array.shape), device)


def constant(name: str, value: Any, field: AnyField) -> np.ndarray:
    """One step's value of a field, from that or from one number."""
    label, host = f"the constant for {name!r}", Device()
    array = to_numpy(as_array(label, value, host))
    if isinstance(field, Image) and array.dtype.kind == "i":
        array = to_numpy(check(label, array, Field(array.shape, torch.uint8), (), host))
    if not array.ndim:
        array = np.broadcast_to(array, field.shape)
    return to_numpy(check(label, array, field, (), host))


def is_ready(tensor: torch.Tensor, device: Device) -> bool:
    """Whether kernels can read a tensor where it lies."""
    return tensor.device == device.place and not tensor.is_sparse


def require_all(holds: np.ndarray, message: str) -> None:
    if len(wrong := np.flatnonzero(~holds)):
        count = f"wrong: {len(wrong)} of {len(holds)}, the first at {wrong[0]}"
        raise ValueError(f"{message} ({count})")


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _most(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else _limits(dtype)[1]


def _check_kind(label: str, dtype: Any, field: AnyField) -> None:
    if isinstance(field, Image):
        raise TypeError(f"{label} is an Image and takes uint8 bytes, not {dtype}")
    if dtype not in NUMPY_DTYPES:
        raise TypeError(f"{label} takes {field.dtype}, and cannot be filled from {dtype}")
    if dtype.is_floating_point and not field.dtype.is_floating_point:
        raise TypeError(f"{label} takes {field.dtype}, and casting {dtype} to it would lose data")


def _check_dtype(label: str, dtype: torch.dtype, field: AnyField) -> None:
    _check_kind(label, dtype, field)
    if not field.dtype.is_floating_point:
        (low, high), (least, most) = _limits(dtype), _limits(field.dtype)
        if low < least or high > most:
            raise TypeError(
                f"{label} takes {field.dtype}, which cannot hold every {dtype}. Values on a device "
                "are not inspected: cast them yourself."
            )


def _by_value(label: str, array: np.ndarray, field: AnyField) -> np.ndarray:
    dtype = NUMPY_DTYPES[field.dtype]
    if not array.size:
        return np.empty(array.shape, dtype)
    source = TORCH_DTYPES.get(array.dtype) or TORCH_DTYPES.get(array.dtype.newbyteorder())
    _check_kind(label, source or array.dtype, field)
    if not field.dtype.is_floating_point:
        least, most = _limits(field.dtype)
        for extreme in (array.min().item(), array.max().item()):
            if not least <= extreme <= most:
                raise ValueError(f"{label} takes {field.dtype}, which cannot hold {extreme}")
        return array.astype(dtype)
    if source is torch.bfloat16:
        array = to_tensor(array.copy()).float().numpy()
    try:
        if field.dtype is not torch.bfloat16:
            with np.errstate(over="raise"):
                return array.astype(dtype)
        exact = torch.from_numpy(np.array(array, np.float64, order="C"))
        if ((cast := exact.bfloat16()).isinf() == exact.isinf()).all():
            return to_numpy(cast)
    except FloatingPointError:
        pass
    raise ValueError(f"{label} takes {field.dtype}, in which its values would overflow")
