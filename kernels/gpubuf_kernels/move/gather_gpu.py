"""The gather in Triton: one launch, whose programs are dealt out to the outputs."""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.codec.archive import BLOCK
from gpubuf_kernels.core.basics_gpu import array, ints, is_given, scratch
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.core.structs import power_of_two
from gpubuf_kernels.move import gather as structs
from gpubuf_kernels.move.frames_gpu import deliver_frames
from gpubuf_kernels.move.tiles_gpu import Tiling, copy_tile, frame_tile, programs_for, words_at
from gpubuf_kernels.plan import plan

ROWS, SCRATCH, TOTAL, OFFSET, SEATS = map(tl.constexpr, range(structs.ADDRESSES))
SKIPPED = tl.constexpr(plan.SKIPPED)


class _Job(NamedTuple):
    """A read, cut into *units*: rows of the source, or whole stacks if they are interleaved."""

    read: structs.Read
    tiling: Tiling
    units: int  # for each step of the view
    pitch: int = 0  # bytes from a pixel of the source to the same in the next channel
    plane_lanes: int = 0  # the planes of an interleaved unit, rounded up to a power of two
    plane_depth: int = 0  # its logarithm

    @classmethod
    def of(cls, read: structs.Read) -> "_Job":
        if (frames := read.frames) is None:
            return cls(read, Tiling.for_copies(read.width), read.stack)
        pixels = frames.out_height * frames.out_width
        lengths = frames.height * frames.width, frames.out_width if frames.cropped else pixels
        word = 4 if gcd(*lengths, 4) == 4 else 1
        alignment = min(word * frames.dtype.itemsize, 16)
        blocked = read.archive is not None and read.archive.geometry.period > 0
        pitch = BLOCK if blocked else frames.height * frames.width
        if not frames.interleaved:
            tile = 512 if pixels // word % 512 == 0 else 256  # 84 × 84 wastes less in the smaller
            return cls(read, Tiling.of(word, pixels // word, alignment, tile), read.stack, pitch)
        lanes = power_of_two(read.stack * frames.channels)
        tiling = Tiling.of(word, pixels // word, alignment, max(32, min(256, 2048 // lanes)))
        return cls(read, tiling, 1, pitch, lanes, lanes.bit_length() - 1)


class _Jobs(NamedTuple):
    jobs: tuple[_Job, ...]


@triton.jit
def _destination(call, unit, present, J: tl.constexpr):
    """Where units go in the output, counted in units."""
    R: tl.constexpr = J.read
    row, within = unit // (R.steps * J.units), unit % (R.steps * J.units)
    seated = is_given(call[SEATS], present)
    seat = tl.where(seated, tl.load(ints(call[SEATS]) + row, seated, 0), call[OFFSET] + row)
    if R.time_major:
        target = (within // J.units * call[TOTAL] + seat) * J.units + within % J.units
    else:
        target = seat * (R.steps * J.units) + within
    return target


@triton.jit
def _first_row(at, call, R: tl.constexpr):
    """The address of a source that lies in one piece."""
    if R.packed >= 0:
        source = array(call[R.packed], call[ROWS], R.place)
    else:
        source = at[R.ring]
    return source.to(tl.int64)


@triton.jit
def _copy(at, call, program, units, J: tl.constexpr):
    R: tl.constexpr = J.read
    unit, column = copy_tile(program, J.tiling)
    present = unit < units
    row = tl.zeros_like(unit)
    if R.lookup >= 0:
        row = tl.load(scratch(call, R.lookup) + unit, present, SKIPPED)
    inside = present & (row != SKIPPED) & (column < J.tiling.words)
    source = words_at(_first_row(at, call, R), J.tiling)
    if R.packed >= 0:
        source += unit * J.tiling.words
    else:
        source += row * J.tiling.words
    words = tl.load(source + column, inside & (row >= 0), 0)
    target = words_at(call[R.out], J.tiling) + _destination(call, unit, present, J) * J.tiling.words
    tl.store(target + column, words, inside)


@triton.jit
def _read(at, call, program, J: tl.constexpr):
    """Do this job's share, if `program` is one of its own. Returns its number among the rest."""
    units = tl.cast(call[ROWS], tl.int64) * (J.read.steps * J.units)
    programs = programs_for(units, J.tiling)
    if (program >= 0) & (program < programs):
        if J.read.frames is None:
            _copy(at, call, program, units, J)
        else:
            unit, column = frame_tile(program, J.tiling)
            target = _destination(call, unit, unit < units, J)
            source = 0
            if J.read.archive is None:
                source = _first_row(at, call, J.read)
            deliver_frames(at, call, source, unit, unit < units, column, target, J)
    return program - programs


@triton.jit
def _gather(at, call, work, G: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    for j in tl.static_range(len(G.jobs)):
        program = _read(at, call, program, G.jobs[j])


def gather(struct: structs.Gather) -> Kernel:
    jobs = tuple(map(_Job.of, struct.reads))

    def sizes(rows: int) -> tuple[int, int]:
        return sum(job.tiling.programs(rows * job.read.steps * job.units) for job in jobs), 0

    return Kernel(_gather, _Jobs(jobs), sizes)
