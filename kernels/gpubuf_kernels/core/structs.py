"""The members that a struct may have.

`int`, `bool`, `float` and `torch.dtype` are settings: Triton compiles a kernel for their values. A
`Size` and the tensors are arguments. A member may also be a struct, a tuple of structs, or None.
"""

import importlib
import re
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeAlias, Union, get_args, get_origin

import torch
from torch import Tensor

Size: TypeAlias = Annotated[int, "size"]
Bytes: TypeAlias = Annotated[Tensor, "uint8"]
Ints: TypeAlias = Annotated[Tensor, "int64"]
ShortInts: TypeAlias = Annotated[Tensor, "int32"]
Floats: TypeAlias = Annotated[Tensor, "float64"]

RANDOM_BITS = 53
"""Bits in a random number: as many as a float64 holds exactly."""

# Random number i is SplitMix64's hash of a key and i. These are its constants, as signed integers.
GOLDEN, MIX_1, MIX_2 = (
    word - (1 << 64) for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)

KEY, USED, AUGMENTED = range(3)
"""A random state: its key, how many numbers were used, and how many batches had corners drawn."""

# What a twin returns where its kernel would fail by assertion.
NOTHING_TO_DRAW, INVALID_START, NOT_FINITE = range(1, 4)


class Flag(NamedTuple):
    """Truth values of any dtype, handled by their bits."""

    ring: Bytes | None
    width: int  # bytes
    bits: torch.dtype  # the integers of that width
    one: int  # the bits of 1
    magnitude: int  # all bits but a float's sign
    infinite: int  # the bits that infinity and NaN have set, or 0 for integers

    @classmethod
    def of(cls, dtype: torch.dtype, ring: Tensor | None = None) -> "Flag":
        width, bits = dtype.itemsize, integers_of(dtype.itemsize)
        if not dtype.is_floating_point:
            return cls(ring, width, bits, 1, -1, 0)
        one, infinite = torch.tensor([1, torch.inf], dtype=dtype, device="cpu").view(bits).tolist()
        return cls(ring, width, bits, one, (1 << 8 * width - 1) - 1, infinite)


class Numbers(NamedTuple):
    """A ring of numbers of any dtype, which are read as float64."""

    ring: Bytes | None
    dtype: torch.dtype


@cache
def members(struct: type) -> dict[str, Any]:
    """Each member's annotation, without `| None`."""
    found = {}
    for name, kind in struct.__annotations__.items():
        if get_origin(kind) in (Union, UnionType):
            (kind,) = (option for option in get_args(kind) if option is not NoneType)
        found[name] = kind
    return found


def code_for(struct: Any, side: str) -> Any:
    """What `struct_name(struct)` gives in the module beside the struct's own."""
    module = importlib.import_module(f"{type(struct).__module__}_{side}")
    return getattr(module, re.sub(r"\B([A-Z])", r"_\1", type(struct).__name__).lower())(struct)


def integers_of(width: int) -> torch.dtype:
    return getattr(torch, f"int{8 * width}") if width > 1 else torch.uint8


def padded(rows: int) -> int:
    """Scratch holds one array after another, each for this many rows, so that all are aligned."""
    return (rows + 15) & -16


def power_of_two(number: int) -> int:
    """The least one that is not below `number`."""
    return 1 << (number - 1).bit_length()
