"""The twin of the gather: one stage for each output."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf_kernels.codec.archive import BLOCK
from gpubuf_kernels.codec.decode_twin import decode
from gpubuf_kernels.core.basics_twin import (
    LINE,
    address_of,
    array,
    bits_of_float,
    bytes_at,
    copy,
    copy_row,
    fill,
    float32s,
    floats,
    helper,
    ints,
    keep,
    prefetch,
    scratch,
    uint16s,
)
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.core.structs import Bytes
from gpubuf_kernels.move.gather import OFFSET, ROWS, SEATS, TOTAL, Gather, Read
from gpubuf_kernels.move.pixels_twin import crop, half_of, shuffled_planes, stream, transpose
from gpubuf_kernels.plan.plan import SKIPPED

BYTES_AHEAD = 8192  # that are asked for before they are needed
LARGE_ROW = 2048  # bytes
PIECE = 256  # pixels of each channel that are scaled at a time
STREAMED_BYTES = 16 << 20  # a batch from this size on would not stay in the cache anyway


@helper
def _destination(read, call, number):
    """Where a step of the view goes in the output. Both are counted over all rows."""
    row, step = number // read.steps, number % read.steps
    seat = ints(call[SEATS])[row] if call[SEATS] else call[OFFSET] + row
    return step * call[TOTAL] + seat if read.time_major else seat * read.steps + step


@helper
def _source(read, call, entry, row):
    if read.packed >= 0:
        return array(call[read.packed], call[ROWS], read.place) + entry * read.width
    if address_of(read.addresses):
        return read.addresses[row]
    return address_of(read.ring) + row * read.width


class _Extras(NamedTuple):
    """What the twin adds to a read."""

    batch_bytes: int  # in one row of all outputs
    # Each element's mean, then its factor, for one piece of each plane or of the interleaved.
    norm: Bytes | None = None


@helper
def _ask_for(address, width):
    line = address & -LINE
    while line < address + width:
        prefetch(line)
        line += LINE


@helper
def _copy_run(read, call, target, first, stop, ahead, end):
    """Entries of the view whose rows lie together in the output. The view goes on to `end`."""
    width, ring = read.width, address_of(read.ring)
    view = ints(scratch(call, read.lookup))
    for entry in range(first, stop):
        if entry + ahead < end:
            _ask_for(ring + view[entry + ahead] * width, width)
        if view[entry] >= 0:
            copy_row(target, ring + view[entry] * width, width)
        elif view[entry] != SKIPPED:
            fill(target, width, 0)
        target += width


@helper
def _copy_run_of_large(read, call, target, first, stop, streamed):
    """The same for rows that the CPU fetches ahead by itself, or that do not lie in one ring."""
    view = ints(scratch(call, read.lookup))
    for entry in range(first, stop):
        if view[entry] < 0:
            fill(target, read.width if view[entry] != SKIPPED else 0, 0)
        elif streamed:
            source = _source(read, call, entry, view[entry])
            stream(target, source, read.width, source)
        else:
            copy(target, _source(read, call, entry, view[entry]), read.width)
        target += read.width


def _copy_rows(given, call, work, first, stop):
    read, extras = given[0]
    steps = 1 if read.time_major else read.steps if call[SEATS] else read.steps * (stop - first)
    large = read.width > LARGE_ROW or not address_of(read.ring)
    streamed = read.width > LARGE_ROW and call[TOTAL] * extras.batch_bytes >= STREAMED_BYTES
    step, size, end = first * read.steps, read.stack * read.width, stop * read.steps * read.stack
    ahead, view = BYTES_AHEAD // (read.width + LINE), ints(scratch(call, read.lookup))
    if read.lookup >= 0 and not large:
        for entry in range(step * read.stack, min(step * read.stack + ahead, end)):
            _ask_for(address_of(read.ring) + view[entry] * read.width, read.width)
    while step < stop * read.steps:
        target = call[read.out] + _destination(read, call, step) * size
        low, high = step * read.stack, (step + steps) * read.stack
        if read.lookup >= 0 and large:
            _copy_run_of_large(read, call, target, low, high, streamed)
        elif read.lookup >= 0:
            _copy_run(read, call, target, low, high, ahead, end)
        elif read.packed >= 0:
            copy_row(target, _source(read, call, step * read.stack, 0), steps * size)
        else:
            for done in range(steps):
                copy_row(target + done * size, address_of(read.ring), size)
        step += steps
    return 0


@helper
def _corner(frames, call, number):
    spare_rows, spare_columns = frames.height - frames.out_height, frames.width - frames.out_width
    if frames.corners < 0:
        return spare_rows // 2, spare_columns // 2
    bits = ints(scratch(call, frames.corners))[number]
    top = (bits >> 26) * (spare_rows + 2 * frames.margin + 1) >> 27
    left = (bits & 0x3FFFFFF) * (spare_columns + 2 * frames.margin + 1) >> 26
    return top - frames.margin, left - frames.margin


@helper
def _scale_float64(target, source, count, frames, norm):
    for i in range(count):
        value = bytes_at(source)[i] / frames.divisor + frames.low
        if norm:
            value = (value - floats(norm)[i]) * floats(norm)[PIECE * frames.channels + i]
        floats(target)[i] = value


@helper
def _scaled(source, i, frames, norm):
    value = np.float32(bytes_at(source)[i])
    value = value * np.float32(frames.coarse) + value * np.float32(frames.fine)
    value += np.float32(frames.low)
    if norm:
        value = (value - float32s(norm)[i]) * float32s(norm)[PIECE * frames.channels + i]
    return value


@helper
def _scale_float32(target, source, count, frames, norm):
    for i in range(count):
        float32s(target)[i] = _scaled(source, i, frames, norm)


@helper
def _scale_float16(target, source, count, frames, norm):
    for i in range(count):
        uint16s(target)[i] = half_of(_scaled(source, i, frames, norm))


@helper
def _scale_bfloat16(target, source, count, frames, norm):
    for i in range(count):
        bits = bits_of_float(_scaled(source, i, frames, norm))
        rounded = bits + 0x7FFF + (bits >> 16 & 1)  # to nearest, or even
        uint16s(target)[i] = np.uint32(rounded) >> 16


@cache
def _frames_stage(
    dtype: torch.dtype, shuffled: int, cropped: bool, coded: bool, normed: bool
) -> Any:
    """Compiles only the steps that are asked for. `shuffled` is 0 for planar output."""
    size, is_half = dtype.itemsize, dtype is torch.float16
    interleaved = shuffled > 0

    def deliver_frames(given, call, work, first, stop):
        read, extras = given[0]
        frames, index = read.frames, ints(scratch(call, read.lookup))
        pixels = frames.out_height * frames.out_width
        frame, joined = frames.channels * pixels, read.stack if interleaved else 1
        unit = joined * frame  # what is scaled and written together
        streamed = call[TOTAL] * extras.batch_bytes >= STREAMED_BYTES
        room = read.width + BLOCK * frames.channels
        # Each step but the last leaves its result here, where the next finds it in the cache.
        memory = np.empty(8 * PIECE * frames.channels + 2 * unit + room + LINE, np.uint8)
        piece = np.int64(memory.ctypes.data) + LINE - 1 & -LINE
        planar = piece + 8 * PIECE * frames.channels
        mixed, decoded = planar + unit, planar + 2 * unit
        end = stop * read.steps * read.stack
        for entry in range(first * read.steps * read.stack, end, joined):
            step = entry // read.stack
            place = _destination(read, call, step)
            target = call[read.out] + (place * read.stack + entry % read.stack) * frame * size
            if index[entry] < 0:
                fill(target, unit * size if index[entry] != SKIPPED else 0, 0)
                continue
            source = planar
            for member in range(joined):
                if coded:
                    source = decode(read.archive, index[entry + member], decoded)
                else:
                    source = _source(read, call, entry + member, index[entry + member])
                if cropped:
                    top, left = _corner(frames, call, step // (read.steps // frames.corner_count))
                    crop(planar + member * frame, source, top, left, frames)
                    source = planar
                elif joined > 1:
                    copy(planar + member * frame, source, frame)
                    source = planar
            upcoming = source
            if not coded and entry + joined < end and index[entry + joined] >= 0:
                upcoming = _source(read, call, entry + joined, index[entry + joined])
            if interleaved:
                transpose(mixed, source, pixels, joined * frames.channels, shuffled, True)
                source = mixed
            if size == 1:
                if streamed:
                    stream(target, source, unit, upcoming)
                else:
                    copy(target, source, unit)
                continue
            done = 0
            while done < unit:
                count, norm = min(PIECE, unit - done), 0
                if normed:
                    norm = address_of(extras.norm)
                    if interleaved:
                        count = min(PIECE * frames.channels, unit - done)
                    else:
                        count = min(PIECE, pixels - done % pixels)
                        norm += done // pixels * PIECE * max(size, 4)
                elif streamed and not done:
                    count = min(PIECE - target % LINE // size, unit)  # later pieces are whole lines
                result = piece if streamed else target + done * size
                if size == 8:
                    _scale_float64(result, source + done, count, frames, norm)
                elif size == 4:
                    _scale_float32(result, source + done, count, frames, norm)
                elif is_half:
                    _scale_float16(result, source + done, count, frames, norm)
                else:
                    _scale_bfloat16(result, source + done, count, frames, norm)
                if streamed:
                    _ask_for(upcoming + done, count)
                    stream(target + done * size, piece, count * size, piece)
                done += count
        keep(memory)
        return 0

    return deliver_frames


def _stage(read: Read, batch_bytes: int) -> tuple[Any, ...]:
    if (frames := read.frames) is None:
        return _copy_rows, read, _Extras(batch_bytes)
    table = frames.norm
    if table is not None:
        table = table.repeat(1, PIECE) if frames.interleaved else table.repeat_interleave(PIECE, 1)
        table = table.to(torch.promote_types(frames.dtype, torch.float32))
    shuffled = shuffled_planes(read.stack * frames.channels) * frames.interleaved
    form = frames.dtype, shuffled, frames.cropped, read.archive is not None, table is not None
    return _frames_stage(*form), read, _Extras(batch_bytes, table)


def gather(struct: Gather) -> Program:
    written = fetched = 0
    for read in struct.reads:
        size, entries = read.frames.dtype.itemsize if read.frames else 1, read.steps * read.stack
        written += entries * read.width * size
        fetched += entries * (read.width + LINE * (read.lookup >= 0))
    return Program(body=[_stage(read, written) for read in struct.reads], cost=written + fetched)
