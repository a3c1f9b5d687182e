"""The part of the gather that decodes, crops, lays out and scales frames, a word at a time."""

# Triton grows tuples in static loops, which mypy takes for a change of type.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from gpubuf_kernels.codec.decode_gpu import BLOCK, block_rows, ring_row
from gpubuf_kernels.core.basics_gpu import exact, pointer, scratch
from gpubuf_kernels.move.tiles_gpu import load_word, transposed
from gpubuf_kernels.plan import plan

SKIPPED = tl.constexpr(plan.SKIPPED)


@triton.jit
def _corner(call, step, present, R: tl.constexpr):
    """The top left of the crops for these steps of the view."""
    F: tl.constexpr = R.frames
    if F.corners < 0:
        top, left = (F.height - F.out_height) // 2, (F.width - F.out_width) // 2
    else:
        number = step // (R.steps // F.corner_count)
        bits = tl.load(scratch(call, F.corners) + number, present, 0)
        top = ((bits >> 26) * (F.height - F.out_height + 2 * F.margin + 1) >> 27).to(tl.int32)
        left = ((bits & 0x3FFFFFF) * (F.width - F.out_width + 2 * F.margin + 1) >> 26).to(tl.int32)
        top, left = top - F.margin, left - F.margin
    return top, left


@triton.jit
def _clamped(position, SIZE: tl.constexpr):
    return tl.minimum(tl.maximum(position, 0), SIZE - 1)


@triton.jit
def _address(at, source, row, pixel, mask, R: tl.constexpr):
    """Where a pixel of channel 0 lies. `row` is an id if the source is an archive."""
    if R.archive is None:
        address = source + row * R.width + pixel
    else:
        G: tl.constexpr = R.archive.geometry
        data = at[R.archive.data]
        if G.period == 0:
            place = ring_row(row % G.envs, row // G.envs % G.units, 0, G) * G.unit + pixel
        else:
            rows = block_rows(data, at[R.archive.entries], row, pixel // BLOCK, mask, G)
            place = rows * G.unit + pixel % BLOCK
        address = data.to(tl.int64) + place
    return address


@triton.jit
def _planes(at, call, source, entry, present, column, J: tl.constexpr):
    """For each channel, the output's words [N] from one frame of the view. Then the frame's row."""
    R: tl.constexpr = J.read
    F: tl.constexpr = R.frames
    WORD: tl.constexpr = J.tiling.word
    row = tl.load(scratch(call, R.lookup) + entry, present, SKIPPED)
    mask = (row >= 0) & (column < J.tiling.words)
    frame = tl.maximum(row, 0)
    if R.packed >= 0:
        frame = entry
    pitch: tl.constexpr = J.pitch
    pixel = column * WORD
    if F.cropped:
        top, left = _corner(call, entry // R.stack, present, R)
        x = pixel % F.out_width + left
        pixel = _clamped(pixel // F.out_width + top, F.height) * F.width + _clamped(x, F.width)
    low = _address(at, source, frame, pixel // WORD * WORD, mask, R)
    if F.cropped and WORD > 1:
        # A word's pixels lie in the aligned word that holds its first, and in the next.
        skew = pixel % WORD - _clamped(x, F.width)
        spills = mask & (skew + _clamped(x + WORD - 1, F.width) >= WORD)
        high = _address(at, source, frame, pixel // WORD * WORD + WORD, spills, R)
    words = ()
    for channel in tl.static_range(F.channels):
        word = load_word(low + channel * pitch, mask, J.tiling)
        if F.cropped and WORD > 1:
            pair = load_word(high + channel * pitch, spills, J.tiling).to(tl.uint64) << 32 | word
            word = tl.zeros_like(word)
            for lane in tl.static_range(WORD):
                shift = (8 * (skew + _clamped(x + lane, F.width))).to(tl.uint64)
                word |= ((pair >> shift).to(tl.uint32) & 255) << 8 * lane
        words = words + (word,)
    return words, row


@triton.jit
def _scaled(at, byte, channel, F: tl.constexpr):
    if F.dtype == tl.float64:
        value = byte.to(tl.float64) / exact(F.divisor) + exact(F.low)
    else:
        # Triton's `/` is approximate, and `div_rn` is a branch and a dozen instructions.
        value = byte.to(tl.float32)
        value = tl.fma(value, tl.full((), F.coarse, tl.float32), value * F.fine)
        if F.low != 0.0:
            value += tl.full((), F.low, tl.float32)
    if F.norm is not None:
        mean, factor = tl.load(at[F.norm] + channel), tl.load(at[F.norm] + F.channels + channel)
        value = (value - mean.to(value.dtype)) * factor.to(value.dtype)
    return value


@triton.jit
def _store(at, call, words, place, channel, mask, kept, J: tl.constexpr):
    """Write words [N] as the output's words number `place`. `channel` is their first pixel's."""
    F: tl.constexpr = J.read.frames
    WORD: tl.constexpr = J.tiling.word
    if F.dtype == tl.uint8:
        tl.store(pointer(call[J.read.out], J.tiling.bits) + place, words, mask)
    else:
        lane = tl.arange(0, WORD)[None, :]
        if F.interleaved:
            channel = (channel[:, None] + lane) % F.channels
        values = _scaled(at, words[:, None] >> (8 * lane).to(tl.uint32) & 255, channel, F)
        out = pointer(call[J.read.out], F.dtype, J.tiling.alignment)
        values = tl.where(kept[:, None], values, 0.0)
        tl.store(out + (place * WORD)[:, None] + lane, values, mask[:, None])


@triton.jit
def _side_by_side(words, J: tl.constexpr):
    """[N * lanes] from a tuple of [N], with each position's words together."""
    for _ in tl.static_range(J.plane_lanes - len(words)):
        words = words + (words[0],)
    for _ in tl.static_range(J.plane_depth):
        joined = ()
        for j in tl.static_range(len(words) // 2):
            joined = joined + (tl.join(words[j], words[j + len(words) // 2]),)
        words = joined
    return tl.reshape(words[0], (J.tiling.rows * J.tiling.block * J.plane_lanes,))


@triton.jit
def _repeated(values, J: tl.constexpr):
    """Each of [N] or [1], as often as `_side_by_side` has words for it."""
    N: tl.constexpr = J.tiling.rows * J.tiling.block
    return tl.reshape(tl.broadcast_to(values[:, None], (N, J.plane_lanes)), (N * J.plane_lanes,))


@triton.jit
def deliver_frames(at, call, source, unit, present, column, target, J: tl.constexpr):
    F: tl.constexpr = J.read.frames
    WORDS: tl.constexpr = J.tiling.words
    if F.interleaved:
        words = ()
        for frame in tl.static_range(J.read.stack):
            more, row = _planes(at, call, source, unit * J.read.stack + frame, present, column, J)
            words = words + more
        # Threads trade words, so that neighbours write neighbouring ones.
        mixed = _side_by_side(transposed(words, J.tiling.word, True), J)
        lane = tl.arange(0, mixed.shape[0]) % J.plane_lanes
        column, row = _repeated(column, J), _repeated(row, J)
        place = (_repeated(target, J) * WORDS + column) * len(words) + lane
        mask = (row != SKIPPED) & (column < WORDS) & (lane < len(words))
        _store(at, call, mixed, place, lane * J.tiling.word, mask, row >= 0, J)
    else:
        words, row = _planes(at, call, source, unit, present, column, J)
        mask = (row != SKIPPED) & (column < WORDS)
        for channel in tl.static_range(F.channels):
            place = (target * F.channels + channel) * WORDS + column
            _store(at, call, words[channel], place, channel, mask, row >= 0, J)
