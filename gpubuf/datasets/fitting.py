"""Turning a file's arrays into a buffer's fields."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpubuf.datasets.columns import NUMERIC
from gpubuf.datasets.dataset import not_bytes
from gpubuf.datasets.stream import Spec
from gpubuf.errors import FormatError
from gpubuf.fields import AnyField, Field, Image, squeezed
from gpubuf_kernels.dtypes import NUMPY_DTYPES, TORCH_DTYPES


def field_for(spec: Spec) -> AnyField:
    """The field that holds a column as it is."""
    if spec.layout:
        return Image(spec.shape, layout=spec.layout)
    return Field(spec.shape, TORCH_DTYPES[spec.dtype])


def field_like(field: AnyField) -> AnyField:
    """Another buffer's field, without its folder or a byte limit that could drop steps."""
    if isinstance(field.store, Path):
        field = replace(field, store=None)
    return replace(field, max_bytes=None) if isinstance(field, Image) else field


def exactly(values: np.ndarray, field: AnyField) -> np.ndarray | None:
    """`values` in a dtype that the field accepts, or None if that would change them."""
    if field.dtype.is_floating_point:
        return values
    with np.errstate(invalid="ignore"):
        cast = values.astype(NUMPY_DTYPES[field.dtype], copy=False)
    return cast if cast is values or np.array_equal(cast, values) else None


def fitter(
    where: str, name: str, spec: Spec, field: AnyField
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from `[N, *spec.shape]` to what `field` takes. Refuses what cannot fit."""
    axes = list(range(len(spec.shape)))
    if isinstance(field, Image):
        if spec.dtype != np.uint8:
            raise not_bytes(where, name, spec.dtype)
        if spec.layout:
            axes = [spec.layout.index(axis) for axis in field.layout]
    shape = tuple(spec.shape[axis] for axis in axes)
    if squeezed(shape) != squeezed(field.shape):
        raise FormatError(
            f"{where}: {name!r} has steps of shape {shape}, but the buffer's have {field.shape}"
        )

    def fit(values: np.ndarray) -> np.ndarray:
        values = values.transpose(0, *(axis + 1 for axis in axes))
        cast = exactly(values.reshape(len(values), *field.shape), field)
        if cast is None:
            raise FormatError(f"{where}: {name!r} has values that {field.dtype} cannot hold")
        return cast

    return fit


def constant(name: str, value: Any, field: AnyField | None) -> tuple[np.ndarray, AnyField]:
    """A value of `fill` as one step of its field. Without a field, one is made to fit."""
    array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    if array.dtype.kind not in NUMERIC:
        raise TypeError(f"fill[{name!r}] must be a number or an array, not {value!r}")
    if field is None:
        single = name in ("reward", "discount") or array.dtype == np.float64
        field = field_for(Spec(array.shape, np.dtype("f4") if single else array.dtype))
    cast = exactly(array, field)
    if cast is None or array.shape not in ((), field.shape):
        raise ValueError(f"fill[{name!r}] = {value!r} does not fit {field}")
    return np.broadcast_to(cast, field.shape), field
