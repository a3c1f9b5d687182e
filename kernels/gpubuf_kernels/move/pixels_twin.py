"""The twins' loops over the pixels of one frame. Arguments are addresses."""

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpubuf_kernels.core.basics_twin import (
    I8,
    I16,
    I32,
    I64,
    LINE,
    at,
    bytes_at,
    copy,
    copy_row,
    fill,
    helper,
    prefetch,
    primitive,
)

LANES = 32  # pixels that are transposed together
MOST_PLANES = 16  # with more, LLVM takes long to find the shuffles

specialised = numba.njit(inline="always", error_model="numpy")
"""For functions that must see their caller's constants as constants."""


@intrinsic(prefer_literal=True)
def _transpose_lanes(_, mixed, planar, pitch, planes, interleave):
    def generate(context, builder, _, values):
        count, lanes = planes.literal_value, ir.VectorType(I8, LANES)
        whole = ir.VectorType(I8, LANES * count)

        def shuffled(one, other, order):
            return builder.shuffle_vector(one, other, ir.VectorType(I32, len(order))(order))

        mixed = at(builder, values[0], whole)
        places = [builder.add(values[1], builder.mul(values[2], I64(p))) for p in range(count)]
        if not interleave.literal_value:
            pixels = builder.load(mixed, align=1)
            for plane, place in enumerate(places):
                order = list(range(plane, LANES * count, count))
                builder.store(shuffled(pixels, pixels, order), at(builder, place, lanes), align=1)
            return context.get_dummy_value()
        parts = [builder.load(at(builder, place, lanes), align=1) for place in places]
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [shuffled(a, b, list(range(2 * a.type.count))) for a, b in pairs]
        order = [i % count * LANES + i // count for i in range(LANES * count)]
        builder.store(shuffled(parts[0], parts[0], order), mixed, align=1)
        return context.get_dummy_value()

    if isinstance(planes, types.Literal) and isinstance(interleave, types.Literal):
        return types.void(types.int64, types.int64, types.int64, planes, interleave), generate
    return None


@specialised
def transpose(mixed, planar, pixels, planes, shuffled, interleave):
    """Between `mixed` [pixels, planes] and `planar` [planes, pixels].

    `shuffled` is the constant `shuffled_planes(planes)`, and `interleave` the constant direction.
    """
    done = 0
    if shuffled == planes:
        while done + LANES <= pixels:
            _transpose_lanes(mixed + done * shuffled, planar + done, pixels, shuffled, interleave)
            done += LANES
    _transpose_rest(mixed, planar, done, pixels, planes, interleave)


@helper
def _transpose_rest(mixed, planar, done, pixels, planes, interleave):
    while done < pixels:
        for plane in range(planes):
            one, other = mixed + done * planes + plane, planar + plane * pixels + done
            bytes_at(one if interleave else other)[0] = bytes_at(other if interleave else one)[0]
        done += 1


def shuffled_planes(planes: int) -> int:
    return planes if planes <= MOST_PLANES else 1


@helper
def crop(target, source, top, left, frames):
    """One frame's planes. Pixels outside it repeat its edge."""
    height, width, high, wide = frames.height, frames.width, frames.out_height, frames.out_width
    before, after = min(max(-left, 0), wide), min(max(left + wide - width, 0), wide)
    # The lines from `low` to `end` lie in the frame. At least one does, or stands for the edge.
    low = min(max(-top, 0), high - 1)
    end, inside = max(min(height - top, high), low + 1), wide - before - after
    for channel in range(frames.channels):
        first = source + (channel * height + min(max(low + top, 0), height - 1)) * width
        lines, count = target + low * wide, end - low
        if wide == width and inside > 0:  # they lie together, and the edges are filled in below
            copy(lines + before, first + left + before, (count - 1) * wide + inside)
        else:
            for y in range(count):
                copy_row(lines + y * wide + before, first + y * width + left + before, inside)
        _fill_edge(lines, wide, first, width, count, before)
        _fill_edge(lines + wide - after, wide, first + width - 1, width, count, after)
        for y in range(high - count):
            nearest = lines if y < low else lines + (count - 1) * wide
            copy_row(target + (y if y < low else y + count) * wide, nearest, wide)
        target += high * wide


@helper
def _fill_edge(target, wide, source, width, lines, count):
    """Repeat one byte of each line `count` times."""
    if count > 4:
        for y in range(lines):
            fill(target + y * wide, count, bytes_at(source)[y * width])
    elif count:
        for y in range(lines):
            line, byte = bytes_at(target + y * wide), bytes_at(source)[y * width]
            line[0] = line[(count - 1) // 2] = line[count // 2] = line[count - 1] = byte


@primitive(types.uint16(types.float32))
def half_of(builder, number):
    return builder.bitcast(builder.fptrunc(number, ir.HalfType()), I16)


@primitive(types.void(types.int64, types.int64))
def _stream_line(builder, target, source):
    line = ir.VectorType(I64, LINE // 8)
    store = builder.store(
        builder.load(at(builder, source, line), align=1), at(builder, target, line), align=LINE
    )
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@helper
def stream(target, source, count, upcoming):
    """`copy` past the cache, which spares reading what is about to be overwritten.

    Meanwhile it asks for as many bytes at `upcoming`, so that reads and writes overlap.
    """
    done = min(-target & LINE - 1, count)
    if done:
        copy(target, source, done)
    while done + LINE <= count:
        _stream_line(target + done, source + done)
        prefetch(upcoming + done)
        done += LINE
    if done < count:
        copy(target + done, source + done, count - done)
