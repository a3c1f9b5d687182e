"""Reading, comparing and hashing blocks. Each is a tuple of int64 runs, one for each channel."""

# Triton grows tuples in static loops, which mypy takes for a change of type.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from gpubuf_kernels.codec import archive
from gpubuf_kernels.codec.decode_gpu import BLOCK
from gpubuf_kernels.core.basics_gpu import ints

MULTIPLIER = tl.constexpr(archive.MULTIPLIER)


@triton.jit
def stored_blocks(data, rows, mask, G: tl.constexpr):
    """The blocks in these rows of the archive."""
    runs = ()
    for channel in tl.static_range(G.channels):
        runs = runs + (tl.load(ints(data) + rows * G.channels + channel, mask, 0),)
    return runs


@triton.jit
def given_blocks(frames, step, block, mask, G: tl.constexpr):
    """The blocks of the frames that are being added."""
    runs = ()
    for channel in tl.static_range(G.channels):
        plane = (step * G.channels + channel) * G.pixels
        if G.blocks * BLOCK == G.pixels:
            run = tl.load(ints(frames) + plane // BLOCK + block, mask, 0)
        else:
            lane = tl.arange(0, BLOCK)[None, :]
            inside = mask[:, None] & (block[:, None] * BLOCK + lane < G.pixels)
            values = tl.load(frames + (plane + block * BLOCK)[:, None] + lane, inside, 0)
            run = tl.sum(values.to(tl.int64) << lane * 8, 1)
        runs = runs + (run,)
    return runs


@triton.jit
def equal(one, other, mask):
    """False outside `mask`."""
    for channel in tl.static_range(len(one)):
        mask &= one[channel] == other[channel]
    return mask


@triton.jit
def bucket_of(runs, G: tl.constexpr):
    hashes = tl.zeros_like(runs[0])
    for channel in tl.static_range(G.channels):
        hashes = (hashes ^ runs[channel]) * MULTIPLIER
        hashes ^= hashes >> 32
    return hashes * MULTIPLIER >> 64 - G.hash_bits & (1 << G.hash_bits) - 1
