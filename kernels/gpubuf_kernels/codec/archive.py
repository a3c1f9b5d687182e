"""The state of one losslessly compressed image field, and how a budget is spent on it.

Steps form groups that share a dictionary of pixel blocks, so a frame is little more than pointers.
docs/compression-format.md defines the bytes.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from gpubuf_kernels.core.structs import Bytes, Ints

BLOCK = 8
"""Pixels in a block, so that one channel of it is one int64."""
MAX_PERIOD = 64
MAX_RATIO = 32
"""The index has slots for at most this many times the frames that raw storage would hold."""
MULTIPLIER = 0x2545F4914F6CDD1D
"""Of the block hash."""

# An index row's second value, from bit 0: depth, whether the key is raw, literals, offset.
RAW_KEY_SHIFT, LITERALS_SHIFT, OFFSET_SHIFT = 6, 7, 32
MAX_BLOCKS = (1 << OFFSET_SHIFT - LITERALS_SHIFT) - 1

_ROW_BYTES, _CURSOR_BYTES = 16, 8


class Geometry(NamedTuple):
    """Every size in the format. With `period == 0`, frames are plain and the rest is 0 too."""

    envs: int
    channels: int
    pixels: int
    unit: int  # bytes in a row of `data`: a block, or a plain frame
    units: int  # in each env's ring
    slots: int  # the most steps that an env can keep
    period: int = 0  # the most steps in a group
    blocks: int = 0  # in a frame
    word: int = 0  # bytes in a mask, a rank or a pointer
    header: int = 0  # words before a record's pointers
    hash_bits: int = 0


class Archive(NamedTuple):
    """All state. Allocate zeros as `layout` says; only `data` may lie on another device."""

    data: Bytes
    entries: Ints  # the index
    cursor: Ints
    geometry: Geometry


def layout(geometry: Geometry) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each of an archive's arrays, by name."""
    return {
        "data": ((geometry.envs * geometry.units, geometry.unit), torch.uint8),
        "index": ((geometry.envs * geometry.slots, 2 if geometry.period else 0), torch.int64),
        "cursor": ((geometry.envs,), torch.int64),
    }


def plan(shape_chw: Sequence[int], num_envs: int, capacity: int, max_bytes: int) -> Geometry:
    """The longest period at which any content keeps 80% of the frames that raw storage would.

    Where not even a period of 1 does, as with frames of a few dozen bytes, frames stay plain.
    """
    channels, height, width = shape_chw
    pixels = height * width
    frame, steps = channels * pixels, capacity // num_envs
    # From five frames on, rounding down to whole ones loses less than a fifth.
    smallest = num_envs * min(5 * (frame + _CURSOR_BYTES), steps * frame + _CURSOR_BYTES)
    if max_bytes < smallest:
        raise ValueError(
            f"max_bytes={max_bytes} is too small for {num_envs} envs with frames of {frame} bytes; "
            f"the smallest budget is {smallest}."
        )
    budget = max_bytes // num_envs - _CURSOR_BYTES
    promised = min(steps, _ceil_div(4 * max_bytes, 5 * num_envs * frame))

    blocks, unit = _ceil_div(pixels, BLOCK), channels * BLOCK
    slots = min(steps, MAX_RATIO * budget // frame, max(promised, budget // 8 // _ROW_BYTES))
    units = (budget - slots * _ROW_BYTES) // unit
    # A group leaves whole, so a full ring may hold `period - 1` records that are of no use.
    period = min(MAX_PERIOD, slots, units // blocks - promised + 1)
    if period < 1 or blocks > MAX_BLOCKS:
        slots = min(steps, budget // frame)
        return Geometry(num_envs, channels, pixels, frame, slots, slots)

    units = min(units, (slots + period - 1) * blocks)
    word = 2 if period * blocks <= 1 << 16 else 4
    header = 2 * _ceil_div(blocks, 8 * word)
    hash_bits = max(8, (period * blocks - 1).bit_length())
    return Geometry(
        num_envs, channels, pixels, unit, units, slots, period, blocks, word, header, hash_bits
    )


def budget_for(shape_chw: Sequence[int], num_envs: int, capacity: int, ratio: float) -> int:
    """Within 2%, the least `max_bytes` that keeps `capacity` frames which compress by `ratio`."""
    frame, steps = prod(shape_chw), capacity // num_envs
    budget = num_envs * (min(5, steps) * (frame + _CURSOR_BYTES))
    while True:
        g = plan(shape_chw, num_envs, capacity, budget)
        units = (steps + g.period - 1) * g.blocks / ratio
        roomy = g.period == min(MAX_PERIOD, steps) and g.units >= min(units, steps * g.blocks)
        if g.slots == steps and (roomy or budget >= capacity * frame):
            return budget
        budget += budget // 50 + 1


def first_unit(archive: Archive, oldest: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """int64 [E]: the first unit that a live step, or the next to be encoded, needs."""
    _, index, cursor, g = archive
    first = index[oldest % len(index), 0] if g.period else oldest // g.envs
    return torch.where(oldest < head, first, cursor)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
