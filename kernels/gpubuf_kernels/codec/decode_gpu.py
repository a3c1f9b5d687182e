"""Device functions that read an archive. docs/compression-format.md defines their terms."""

import triton
import triton.language as tl

from gpubuf_kernels.codec import archive

BLOCK = tl.constexpr(archive.BLOCK)
MAX_BLOCKS = tl.constexpr(archive.MAX_BLOCKS)
MAX_PERIOD = tl.constexpr(archive.MAX_PERIOD)
RAW_KEY_SHIFT = tl.constexpr(archive.RAW_KEY_SHIFT)
LITERALS_SHIFT = tl.constexpr(archive.LITERALS_SHIFT)
OFFSET_SHIFT = tl.constexpr(archive.OFFSET_SHIFT)


@triton.jit
def block_rows(data, index, id, block, mask, G: tl.constexpr):
    """The rows of `data` that hold the given blocks of a live step."""
    key, offset, literals, raw_key, _ = read_index(index, id, G)
    env, start = id % G.envs, key % G.units
    # Triton 3.9's interpreter cannot broadcast a scalar condition into a mask.
    raw = tl.broadcast_to(literals, block.shape) == G.blocks

    # Whatever the record turns out to be, a block costs one mask, one rank and one pointer.
    entry, bit = block // (8 * G.word) * 2, block % (8 * G.word)
    flags = tl.load(word_at(data, env, start, offset, entry, G), mask & ~raw, 0).to(tl.uint32)
    rank = tl.load(word_at(data, env, start, offset, entry + 1, G), mask & ~raw, 0).to(tl.int32)
    changed = (flags >> bit & 1) != 0
    rank += _count_bits(flags - (flags >> bit << bit))
    word = G.header + tl.where(changed, rank, block)
    listed = ~raw & (changed | (tl.broadcast_to(raw_key, block.shape) == 0))
    pointer = tl.load(
        word_at(data, env, start, tl.where(changed, offset, 0), word, G), mask & listed
    )
    in_order = tl.where(raw, offset, 0) + block
    return ring_row(env, start, tl.where(listed, pointer.to(tl.int32), in_order), G)


@triton.jit
def read_index(index, id, G: tl.constexpr):
    """A step's key, offset, literals, whether its key is raw, and depth."""
    row = index_row(index, id, G)
    packed = tl.load(row + 1)
    return (
        tl.load(row),
        (packed >> OFFSET_SHIFT).to(tl.int32),
        (packed >> LITERALS_SHIFT & MAX_BLOCKS).to(tl.int32),
        (packed >> RAW_KEY_SHIFT & 1).to(tl.int32),
        (packed & MAX_PERIOD - 1).to(tl.int32),
    )


@triton.jit
def index_row(index, id, G: tl.constexpr):
    return index + id % (G.slots * G.envs) * 2


@triton.jit
def ring_row(env, start, offset, G: tl.constexpr):
    """The row of the unit `offset` past position `start` of a ring; both are below its length."""
    position = start + offset
    return env * G.units + tl.where(position < G.units, position, position - G.units)


@triton.jit
def word_at(data, env, start, offset, word, G: tl.constexpr):
    """The address of a word of the record that lies `offset` past position `start` of a ring."""
    per_unit: tl.constexpr = G.unit // G.word
    if G.word == 2:
        words = data.to(tl.pointer_type(tl.uint16))
    else:
        words = data.to(tl.pointer_type(tl.uint32))
    return words + ring_row(env, start, offset + word // per_unit, G) * per_unit + word % per_unit


@triton.jit
def _count_bits(x):
    # The interpreter has no libdevice, hence no popc.
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return ((x + (x >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
