"""What the gather and the scatter share: tiles, and pixels that travel four to a word."""

# Triton grows tuples in static loops, which mypy takes for a change of type.
# mypy: disable-error-code=assignment

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import items, pointer
from gpubuf_kernels.core.structs import integers_of, power_of_two

MOST_ROWS = 128  # each row costs an int64 address, so tiles of narrow rows are kept short


class Tiling(NamedTuple):
    """One program moves `rows` rows by `block` words, and `parts` programs cover a row."""

    word: int  # bytes
    bits: torch.dtype  # the integers of that width
    words: int  # in a row, or in one plane of it
    alignment: int  # of every row, in bytes
    rows: int
    block: int
    parts: int

    @classmethod
    def of(cls, word: int, words: int, alignment: int, tile: int) -> "Tiling":
        block = min(tile, power_of_two(words))
        rows, parts = min(MOST_ROWS, tile // block), -(-words // block)
        return cls(word, integers_of(word), words, alignment, rows, block, parts)

    @classmethod
    def for_copies(cls, width: int) -> "Tiling":
        word = gcd(width, 4)
        return cls.of(word, width // word, gcd(width, 16), 2048)

    def programs(self, rows: int) -> int:
        return -(-rows // self.rows) * self.parts


@triton.jit
def programs_for(rows, T: tl.constexpr):
    return (rows + T.rows - 1) // T.rows * T.parts


@triton.jit
def copy_tile(program, T: tl.constexpr):
    """A program's rows [T.rows, 1] and words [1, T.block]."""
    column = (program % T.parts).to(tl.int32) * T.block + tl.arange(0, T.block)
    return items(program // T.parts, T.rows)[:, None], column[None, :]


@triton.jit
def frame_tile(program, T: tl.constexpr):
    """A program's words [N] of each plane, and their rows: [N], or [1] if they share one."""
    item = tl.arange(0, T.rows * T.block)
    if T.rows == 1:
        row = items(program // T.parts, 1)
    else:
        row = tl.cast(program // T.parts, tl.int64) * T.rows + item // T.block
    # A thread takes single words. With wider loads, the floats that they become would have to
    # cross shared memory to reach the threads that store them.
    return row, tl.max_contiguous((program % T.parts).to(tl.int32) * T.block + item % T.block, 1)


@triton.jit
def words_at(address, T: tl.constexpr):
    """A pointer to the words of the rows that begin at one address."""
    return pointer(address, T.bits, T.alignment)


@triton.jit
def load_word(address, mask, T: tl.constexpr):
    return tl.load(pointer(address, T.bits), mask, 0).to(tl.uint32)


@triton.jit
def transposed(words, WORD: tl.constexpr, INTERLEAVE: tl.constexpr):
    """From one word of each plane to as many words of interleaved pixels, or the reverse."""
    result = ()
    for j in tl.static_range(len(words)):
        word = tl.zeros_like(words[0])
        for lane in tl.static_range(WORD):
            if INTERLEAVE:
                byte = words[(j * WORD + lane) % len(words)] >> 8 * (
                    (j * WORD + lane) // len(words)
                )
            else:
                byte = words[(lane * len(words) + j) // WORD] >> 8 * (
                    (lane * len(words) + j) % WORD
                )
            word |= (byte & 255) << 8 * lane
        result = result + (word,)
    return result
