"""Checking what callers pass, before any of it is written."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpubuf.backend import Backend
from gpubuf.fields import AnyField, Field, Image, flattened
from gpubuf_kernels.arrays import NUMPY, NUMPY_DTYPES, TORCH_DTYPES, Array, to_numpy

FLAG = Field((), torch.bool)
ID = Field((), torch.int64)


def by_field(values: Any, fields: Mapping[str, AnyField], complete: bool) -> dict[str, Any]:
    """A mapping's values, in the order of the buffer's fields."""
    given = flattened(values)
    if unknown := [name for name in given if name not in fields]:
        raise ValueError(f"unknown fields {unknown}; the buffer has {list(fields)}")
    if complete and len(given) < len(fields):
        raise ValueError(f"missing fields {[name for name in fields if name not in given]}")
    return {name: given[name] for name in fields if name in given}


def as_array(label: str, value: Any) -> Array:
    """A NumPy array, or a detached tensor if the value lies on a device."""
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach() if value.requires_grad else value
            return to_numpy(value) if value.is_cpu else value
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            return as_array(label, torch.stack(value))
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{label} is not an array of one shape and dtype: {error}") from None


def check(
    label: str,
    value: Any,
    field: AnyField,
    leading: tuple[int, ...],
    backend: Backend,
    axes: str = "rows",
) -> Array:
    """The value in the field's dtype, shaped `[*leading, *field.shape]`, for `backend.upload`."""
    array = as_array(label, value)
    if array.shape != leading + field.shape:
        raise ValueError(
            f"{label} has the shape {list(array.shape)}, but needs {[*leading, *field.shape]}: "
            f"{axes} {list(leading)}, then one step's {list(field.shape)}"
        )
    if isinstance(array, np.ndarray):
        return array if array.dtype == NUMPY_DTYPES[field.dtype] else _by_value(label, array, field)
    if array.dtype != field.dtype:
        _check_dtype(label, array.dtype, field)
    if backend.on_host:
        return to_numpy(array.to(field.dtype))
    if array.dtype == field.dtype and array.device == backend.device:
        return array
    return array.to(backend.device, field.dtype)


def check_ids(label: str, ids: Any, backend: Backend) -> Array:
    """Ids of any shape."""
    array = as_array(label, ids)
    return check(label, array, ID, tuple(array.shape), backend)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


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
    if not array.size:
        return NUMPY.empty(array.shape, field.dtype)
    source = TORCH_DTYPES.get(array.dtype) or TORCH_DTYPES.get(array.dtype.newbyteorder())
    _check_kind(label, source or array.dtype, field)
    if not field.dtype.is_floating_point:
        least, most = _limits(field.dtype)
        for extreme in NUMPY.extremes(array.reshape(-1)):
            if not least <= extreme <= most:
                raise ValueError(f"{label} takes {field.dtype}, which cannot hold {extreme}")
    elif torch.bfloat16 in (source, field.dtype):
        # torch does this cast, and needs a plain writable array.
        array = np.array(array, array.dtype if array.dtype.names else np.float64, order="C")
    try:
        with np.errstate(over="raise"):
            return NUMPY.cast(array, field.dtype)
    except FloatingPointError:
        raise ValueError(
            f"{label} takes {field.dtype}, in which its values would overflow"
        ) from None
