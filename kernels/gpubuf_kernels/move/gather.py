"""The gather reads all fields at the rows that the plan chose, and writes the finished batch."""

from typing import NamedTuple

import torch

from gpubuf_kernels.codec.archive import Archive
from gpubuf_kernels.core.structs import Bytes, Floats, Ints

ROWS, SCRATCH, TOTAL, OFFSET, SEATS, ADDRESSES = range(6)
"""The gather's words.

Its ROWS go into outputs that have TOTAL: together from OFFSET on, or where the int64 [ROWS] at the
address SEATS says, unless that is 0. The ADDRESSES of outputs and packed sources follow.
"""


class Frames(NamedTuple):
    """How planar uint8 frames are cropped, laid out and scaled."""

    channels: int
    height: int
    width: int
    out_height: int
    out_width: int
    interleaved: bool = False  # whether the planes of a stack become the last axis
    cropped: bool = False  # whether the output is anything but the whole frame
    margin: int = 0  # how far the corner may lie outside
    corners: int = -1  # the place of the corners' random numbers; -1 for the centre
    corner_count: int = 1  # for each row: one for each step of the view, or one for all
    dtype: torch.dtype = torch.uint8
    # Bytes become `byte / divisor + low`. In float32 that is `byte * coarse + byte * fine + low`,
    # which rounds as the division does, since the first product is exact.
    divisor: float = 1.0
    coarse: float = 1.0
    fine: float = 0.0
    low: float = 0.0
    norm: Floats | None = None  # [2, channels]: what is then subtracted, and a factor after that


class Read(NamedTuple):
    """One output `[B, steps, stack, ...]`, or `[steps, B, stack, ...]` if it is time-major.

    Its source is one of `ring`, `addresses`, `archive` and `packed`.
    """

    width: int  # bytes in a row of the source
    out: int  # the word with the output's address
    lookup: int = -1  # the place of a view; without one, a ring gives its first row to all
    steps: int = 1
    stack: int = 1
    time_major: bool = False
    ring: Bytes | None = None
    addresses: Ints | None = None  # of each row of a ring that lies in pieces; only for the twin
    archive: Archive | None = None  # its view gives ids, not rows
    packed: int = -1  # the word with the address of scratch that holds the rows in order...
    place: int = 0  # ...at this place
    frames: Frames | None = None  # None copies rows as they are


class Gather(NamedTuple):
    reads: tuple[Read, ...]
