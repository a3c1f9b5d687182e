"""What a step holds."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from math import prod
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf_kernels.dtypes import NUMPY_DTYPES, TORCH_DTYPES

Store: TypeAlias = Literal["device", "host"] | Path

BOUNDARY_FLAGS = ("is_first", "is_last")
OUTCOMES = ("reward", "terminated", "discount")
"""The fields that samplers compute with."""
MEANINGFUL = (*BOUNDARY_FLAGS, *OUTCOMES, "action", "truncated")
"""The fields that are not observations."""
ACCOUNTED = (*BOUNDARY_FLAGS, *OUTCOMES, "truncated")
"""The fields that kernels compute with."""


def is_result(key: str) -> bool:
    """Whether a field is an action or what it produced, so that a final observation has none."""
    return key in (*OUTCOMES, "action", "truncated") or key.startswith("action/")


def observation_name(key: str) -> str:
    """One of several observations keeps its name, unless that means something else."""
    return f"obs/{key}" if key in (*MEANINGFUL, "id") else key


def squeezed(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def check_store(store: Any) -> Store:
    if isinstance(store, os.PathLike):
        return Path(store).expanduser()
    if store not in ("device", "host"):
        raise ValueError(f"store must be 'device', 'host' or a pathlib.Path, not {store!r}")
    return store


def portable(store: Any) -> Any:
    """Where a copy or a checkpoint of a buffer puts its steps: a folder serves only one buffer."""
    return "host" if isinstance(store, Path) else store


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    return tuple(arguments.integer("each size in a shape", size, 1) for size in sizes)


def _dtype(dtype: Any) -> torch.dtype:
    """Accepts NumPy's dtypes too."""
    known = dtype if isinstance(dtype, torch.dtype) else TORCH_DTYPES.get(np.dtype(dtype))
    if known is None or known not in NUMPY_DTYPES:
        raise TypeError(f"dtype must be bool, an integer or a float of 16 to 64 bits, not {dtype}")
    return known


@dataclass(frozen=True)
class Field:
    """An array in each step, stored and returned as it is.

    >>> Field((3,), torch.float16).nbytes
    6
    """

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    _: KW_ONLY
    store: Store | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _shape(self.shape))
        object.__setattr__(self, "dtype", _dtype(self.dtype))
        object.__setattr__(self, "store", self.store and check_store(self.store))

    @property
    def nbytes(self) -> int:
        """Bytes in one step."""
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Image:
    """A uint8 frame in each step, which samplers cast, scale and lay out as `Pixels` says.

    `shape` and `layout` describe frames as they are added. With `max_bytes`, all the field's frames
    are stored losslessly compressed in that many bytes, and the oldest steps leave to make room.

    >>> Image((48, 64, 3)).planar_shape
    (3, 48, 64)
    """

    shape: tuple[int, ...]
    _: KW_ONLY
    layout: Literal["HWC", "CHW"] = "HWC"
    store: Store | None = None
    max_bytes: int | None = None
    dtype: ClassVar[torch.dtype] = torch.uint8

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _shape(self.shape))
        object.__setattr__(self, "store", self.store and check_store(self.store))
        arguments.choice("layout", self.layout, ("HWC", "CHW"))
        if len(self.shape) != 3:
            raise ValueError(
                f"an Image has three axes ({self.layout}), not the shape {self.shape}; "
                "give a greyscale frame a channel axis of size 1"
            )
        channels, *sides = self.planar_shape
        if channels >= 32 and min(sides) <= 4 and max(sides) >= 32:
            other = "CHW" if self.layout == "HWC" else "HWC"
            raise ValueError(
                f"as {self.layout}, the shape {self.shape} has {channels} channels; "
                f"pass layout={other!r}, or use a Field if it is not a picture"
            )
        if self.max_bytes is not None:
            object.__setattr__(self, "max_bytes", arguments.integer("max_bytes", self.max_bytes, 1))

    @property
    def nbytes(self) -> int:
        """Bytes in one uncompressed frame."""
        return prod(self.shape)

    @property
    def planar_shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        a, b, c = self.shape
        return (c, a, b) if self.layout == "HWC" else (a, b, c)


AnyField: TypeAlias = Field | Image


def check_fields(fields: Any) -> dict[str, AnyField]:
    if not isinstance(fields, Mapping) or not fields:
        raise ValueError(f"fields must map at least one name to a Field or Image, not {fields!r}")
    for name, field in fields.items():
        if not isinstance(name, str) or not isinstance(field, AnyField):
            raise TypeError(f"fields must map names to Field or Image, not {name!r} to {field!r}")
        if name in BOUNDARY_FLAGS:
            check_scalar(name, field)
    return dict(fields)


def check_scalar(name: str, field: AnyField) -> None:
    if isinstance(field, Image) or prod(field.shape) != 1:
        raise ValueError(f"field {name!r} must be a Field of one value a step, not {field}")


def image_of(shape: tuple[int, ...]) -> Image:
    """The Image for frames of this shape, whose channels lie at the shorter end."""
    planar = len(shape) == 3 and shape[0] < shape[2] and shape[2] > 4
    return Image(shape, layout="CHW" if planar else "HWC")


def flattened(step: Any) -> dict[str, Any]:
    """A mapping as a dict, with the keys of nested ones joined by "/"."""
    if not hasattr(step, "items"):
        raise TypeError(f"expected a mapping from field names to values, not {type(step)}")
    flat = {}
    for name, value in step.items():
        inner = flattened(value).items() if hasattr(value, "items") else [(None, value)]
        for key, leaf in inner:
            if (path := name if key is None else f"{name}/{key}") in flat:
                raise ValueError(f"field {path!r} is given twice")
            flat[path] = leaf
    return flat


def fields_of(step: Mapping[str, Any], *, images: str | Iterable[str] = ()) -> dict[str, AnyField]:
    """The fields that fit one env's example step, with no axis for envs.

    Arrays keep their dtype, and Python floats become float32. `images` names the frames.

    >>> frame = torch.zeros(8, 8, 3, dtype=torch.uint8)
    >>> fields = fields_of({"obs": frame, "reward": 0.5}, images="obs")
    >>> fields == {"obs": Image((8, 8, 3)), "reward": Field()}
    True
    """
    step = flattened(step)
    frames = arguments.names("images", images, step)
    fields: dict[str, AnyField] = {}
    for name, value in step.items():
        try:
            if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
                value = np.asarray(value)
                value = value.astype(np.float32) if value.dtype.kind == "f" else value
            field = Field(tuple(value.shape), value.dtype)
            if name in frames and field.dtype != torch.uint8:
                raise TypeError(f"an Image holds uint8, not {field.dtype}")
            fields[name] = image_of(field.shape) if name in frames else field
        except (TypeError, ValueError) as error:
            raise type(error)(f"field {name!r}: {error}") from None
    return fields
