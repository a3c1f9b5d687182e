"""Fitting a dataset's fields to those of another buffer: `like=` and `fill=`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpubuf.datasets.casting import as_numpy, exactly, host_dtype
from gpubuf.datasets.containers.column import NUMERIC
from gpubuf.datasets.containers.errors import Refusal, blaming
from gpubuf.datasets.frames import not_bytes
from gpubuf.errors import FormatError
from gpubuf.fields import AnyField, Field, Image, squeezed


def field_like(field: AnyField) -> AnyField:
    """Another buffer's field, without its folder or a byte limit that could drop steps."""
    if isinstance(field.store, Path):
        field = replace(field, store=None)
    return replace(field, max_bytes=None) if isinstance(field, Image) else field


def fitter(
    where: str, name: str, found: AnyField, wanted: AnyField
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from `[N, *found.shape]` to what `wanted` takes. Refuses what cannot fit."""
    axes = list(range(len(found.shape)))
    if isinstance(wanted, Image):
        if found.dtype is not torch.uint8:
            raise not_bytes(where, name, host_dtype(found.dtype))
        if isinstance(found, Image):
            axes = [found.layout.index(axis) for axis in wanted.layout]
    shape = tuple(found.shape[axis] for axis in axes)
    if squeezed(shape) != squeezed(wanted.shape):
        raise FormatError(
            f"{where}: {name!r} has steps of shape {shape}, but the buffer's have {wanted.shape}"
            + "; size= resizes frames" * isinstance(found, Image)
        )

    def fit(values: np.ndarray) -> np.ndarray:
        values = values.transpose(0, *(axis + 1 for axis in axes))
        with blaming(f"{where}, {name!r}"):
            return exactly(values.reshape(len(values), *wanted.shape), wanted.dtype)

    return fit


def constant(name: str, value: Any, field: AnyField | None) -> tuple[np.ndarray, AnyField]:
    """A value of `fill` as one step of its field. Without a field, one is made to fit."""
    array = as_numpy(value)
    if array.dtype.kind not in NUMERIC:
        raise TypeError(f"fill[{name!r}] must be a number or an array, not {value!r}")
    if field is None:
        single = name in ("reward", "discount") or array.dtype == np.float64
        field = Field(array.shape, torch.float32 if single else array.dtype)  # type: ignore[arg-type]
    try:
        if array.shape in ((), field.shape):
            return np.broadcast_to(exactly(array, field.dtype), field.shape), field
    except Refusal:
        pass
    raise ValueError(f"fill[{name!r}] = {value!r} does not fit {field}")
