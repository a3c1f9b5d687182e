"""Fitting a dataset's fields to those of another buffer: `like=` and `fill=`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gpubuf.datasets.casting import UserArray, as_numpy, exactly, host_dtype
from gpubuf.datasets.containers.column import NUMERIC
from gpubuf.datasets.frames import in_layout, not_bytes
from gpubuf.datasets.refusals import Refusal, blaming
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
    if isinstance(wanted, Image) and found.dtype is not torch.uint8:
        raise not_bytes(where, name, host_dtype(found.dtype))

    def laid_out(values: np.ndarray) -> np.ndarray:
        if isinstance(found, Image) and isinstance(wanted, Image):
            return in_layout(values, found.layout, wanted.layout)
        return values

    shape = laid_out(np.empty((0, *found.shape))).shape[1:]
    if squeezed(shape) != squeezed(wanted.shape):
        advice = ""
        if isinstance(found, Image) and isinstance(wanted, Image):
            advice = "; size= resizes frames"
            if found.planar_shape[0] != wanted.planar_shape[0]:
                advice = "; to change channels, convert the episodes that read_episodes gives"
        raise FormatError(
            f"{where}: {name!r} has steps of shape {shape}, but the buffer's have {wanted.shape}"
            + advice
        )

    def fit(values: np.ndarray) -> np.ndarray:
        with blaming(f"{where}, {name!r}"):
            return exactly(laid_out(values).reshape(len(values), *wanted.shape), wanted.dtype)

    return fit


def filler(name: str, value: UserArray, field: AnyField | None) -> tuple[np.ndarray, AnyField]:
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
