"""Moving rows out of rings and into them: one launch for all fields."""

from collections.abc import Sequence
from functools import lru_cache
from math import frexp, ldexp, prod
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from gpubuf_kernels.archive import BLOCK, Archive, Geometry
from gpubuf_kernels.gpu.codec_format import decode_runs, decode_tile
from gpubuf_kernels.gpu.constants import Constant, constant
from gpubuf_kernels.types import Form, Placement, Read, Write

TILE = 4096  # elements a program moves: 32 for each thread of 4 warps
MOST_ROWS = 128  # each row costs an int64 address, so tiles of narrow rows are kept short


class Tiling(NamedTuple):
    """One program moves `rows` rows by `block` elements, and `parts` programs cover a row."""

    rows: int
    block: int
    parts: int

    def programs(self, rows: int) -> int:
        return -(-rows // self.rows) * self.parts


@lru_cache(1024)
def _tiling(width: int) -> Tiling:
    block = min(TILE, 1 << (width - 1).bit_length())
    return Tiling(min(MOST_ROWS, TILE // block), block, -(-width // block))


@triton.jit
def _tile(program, count, T: tl.constexpr, VECTOR: tl.constexpr = 16):
    """A program's rows [T.rows, 1] and columns [1, T.block], and the job's number of programs."""
    row = program // T.parts * T.rows + tl.arange(0, T.rows)[:, None]
    column = (program % T.parts).to(tl.int32) * T.block + tl.arange(0, T.block)[None, :]
    column = tl.max_contiguous(column, [1, min(VECTOR, T.block)])
    return row, column, (count + T.rows - 1) // T.rows * T.parts


class _Reading(NamedTuple):
    """One job of a gather."""

    form: Form
    tiling: Tiling
    coarse: float  # 1 / divisor to 16 bits, so that its product with a byte is exact
    fine: float  # the rest of 1 / divisor
    geometry: Geometry | None  # of a compressed source
    run: int  # the pixels that are decoded together

    @classmethod
    def of(cls, form: Form, geometry: Geometry | None) -> "_Reading":
        reciprocal = 1 / float(np.float32(form.divisor or 1))
        mantissa, exponent = frexp(reciprocal)
        coarse = ldexp(round(mantissa * 2**16), exponent - 16)
        tiling = _tiling(form.stack * form.width)
        blocked = geometry is not None and geometry.period > 0 and geometry.pixels % BLOCK == 0
        by_runs = blocked and tiling.rows == 1 and not form.interleave
        return cls(form, tiling, coarse, reciprocal - coarse, geometry, BLOCK if by_runs else 1)


@triton.jit
def _scaled(byte, dtype: tl.constexpr, JOB: tl.constexpr):
    F: tl.constexpr = JOB.form
    if dtype == tl.float64:
        divisor = tl.full(byte.shape, F.divisor, tl.float64)
        value = byte.to(tl.float64) / divisor + tl.full(byte.shape, F.shift, tl.float64)
    else:
        # This rounds as a true division does. Triton's `/` is approximate, and its `div_rn`
        # compiles to a branch and a dozen instructions for each element.
        value = byte.to(tl.float32) * JOB.coarse + byte.to(tl.float32) * JOB.fine
        if F.shift != 0.0:
            value += tl.full(byte.shape, F.shift, tl.float32)
    return value


@triton.jit
def _decoded(program, data, index, ids, step, element, live, JOB: tl.constexpr):
    F: tl.constexpr = JOB.form
    G: tl.constexpr = JOB.geometry
    T: tl.constexpr = JOB.tiling
    if JOB.run > 1:
        # Planar output takes a block's pixels together, so one lookup serves them all.
        column = (program % T.parts).to(tl.int32) * T.block + tl.arange(
            0, T.block // JOB.run
        ) * JOB.run
        inside = column < F.stack * F.width
        if F.stack > 1:
            owner = tl.load(ids + program // T.parts * F.stack + column // F.width, inside, -1)
        else:
            owner = tl.load(ids + program // T.parts)
        channel, pixel = column % F.width // G.pixels, column % G.pixels
        runs = decode_runs(
            data, index, tl.maximum(owner, 0), channel, pixel, tl.where(inside, owner, -1) >= 0, G
        )
        value = tl.reshape(runs, (1, T.block))
    else:
        element = tl.broadcast_to(element, live.shape)
        value = decode_tile(
            data, index, tl.maximum(step, 0), element // G.pixels, element % G.pixels, live, G
        )
    return tl.where(live, value, 0)


@triton.jit
def _read(program, source, index, ids, out, places, batch, total, offset, JOB: tl.constexpr):
    """Do this job's share, if `program` is one of its own. Returns its number among the rest."""
    F: tl.constexpr = JOB.form
    count = batch * (F.outer * F.inner)
    # A thread loads just the elements of one 16-byte store. With wider loads of bytes, the floats
    # would have to cross shared memory to reach the threads that store them.
    vector: tl.constexpr = 16 // max(1, out.dtype.element_ty.primitive_bitwidth // 8)
    row, column, programs = _tile(program, count, JOB.tiling, vector)
    if (program >= 0) & (program < programs):
        present = row < count
        inside = present & (column < F.stack * F.width)
        if F.interleave:
            plane = column % (F.stack * F.channels)
            member = plane // F.channels
            element = plane % F.channels * (F.width // F.channels)
            element += column // (F.stack * F.channels)
        elif F.stack > 1:
            member, element = column // F.width, column % F.width
        else:
            member, element = 0, column
        if F.stack > 1:
            step = tl.load(ids + row * F.stack + member, inside, -1)
        else:
            step = tl.load(ids + row, present, -1)
        live = inside & (step >= 0)
        if JOB.geometry is None:
            value = tl.load(source + step % F.capacity * F.width + element, live, 0)
        else:
            value = _decoded(program, source, index, ids, step, element, live, JOB)
        if F.divisor != 0.0:
            value = _scaled(value, out.dtype.element_ty, JOB)
            if F.padded:
                value = tl.where(live, value, 0.0)

        sample = row // F.inner
        outer = 0
        if F.outer > 1:
            outer = sample // batch
            sample -= outer * batch
        if places is not None:
            sample = tl.load(places + sample, present, 0)
        target = (outer * total + offset + sample) * F.inner + row % F.inner
        tl.store(out + target * (F.stack * F.width) + column, value, inside)
    return program - programs


@triton.jit(do_not_specialize=["batch", "total", "offset"])
def _gather_kernel(
    sources,
    indexes,
    ids,
    outs,
    places,
    batch: tl.int64,
    total: tl.int64,
    offset: tl.int64,
    JOBS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    for j in tl.static_range(len(outs)):
        program = _read(
            program, sources[j], indexes[j], ids[j], outs[j], places, batch, total, offset, JOBS[j]
        )


@lru_cache(1024)
def _gather_plan(
    forms: tuple[Form, ...], geometries: tuple[Geometry | None, ...], batch: int
) -> tuple[Constant, int]:
    jobs = tuple(map(_Reading.of, forms, geometries))
    programs = sum(job.tiling.programs(batch * job.form.outer * job.form.inner) for job in jobs)
    return constant(jobs), programs


def gather(reads: Sequence[Read], place: Placement | None = None) -> None:
    sources, ids, outs, forms = zip(*reads, strict=True)
    ids = tuple(steps.contiguous() for steps in ids)
    batch = ids[0].numel() // (forms[0].outer * forms[0].inner * forms[0].stack)
    total, offset, places = place or (batch, 0, None)
    parts = [
        (s.data, s.index, s.geometry) if isinstance(s, Archive) else (s, None, None)
        for s in sources
    ]
    sources, indexes, geometries = zip(*parts, strict=True)
    jobs, programs = _gather_plan(forms, geometries, batch)
    _gather_kernel[(programs,)](sources, indexes, ids, outs, places, batch, total, offset, jobs)


class _Writing(NamedTuple):
    """One job of a scatter."""

    capacity: int
    width: int
    channels: int  # unless 0, the values are interleaved and the ring is planar
    tiling: Tiling


@triton.jit
def _write(program, ring, values, ids, mask, count, length, envs, R: tl.constexpr):
    row, column, programs = _tile(program, count * length, R.tiling)
    if (program >= 0) & (program < programs):
        present = row < count * length
        time = row // count
        lane = row - time * count
        if mask is not None:
            present &= tl.load(mask + lane, present, 0) != 0
        step = tl.load(ids + lane, present, 0) + time * envs
        element = column
        if R.channels > 0:
            pixels = R.width // R.channels
            element = column % pixels * R.channels + column // pixels
        inside = present & (column < R.width)
        value = tl.load(values + row * R.width + element, inside)
        tl.store(ring + step % R.capacity * R.width + column, value, inside)
    return program - programs


@triton.jit(do_not_specialize=["count", "length", "envs"], do_not_specialize_on_alignment=["ids"])
def _scatter_kernel(
    rings,
    values,
    ids,
    mask,
    count: tl.int64,
    length: tl.int64,
    envs: tl.int64,
    JOBS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    for j in tl.static_range(len(rings)):
        program = _write(program, rings[j], values[j], ids, mask, count, length, envs, JOBS[j])


def scatter(
    writes: Sequence[Write], ids: torch.Tensor, envs: int, mask: torch.Tensor | None = None
) -> None:
    length, count = writes[0][1].shape[:2]
    rings, arrays, jobs = [], [], []
    for ring, values in writes:
        channels = 0
        if not values.is_contiguous():
            if values.ndim == 5 and values.movedim(2, -1).is_contiguous():
                channels = values.shape[2]
            else:
                values = values.contiguous()
        rings.append(ring)
        arrays.append(values)
        capacity, *shape = ring.shape
        jobs.append(_Writing(capacity, prod(shape), channels, _tiling(prod(shape))))
    programs = sum(job.tiling.programs(length * count) for job in jobs)
    _scatter_kernel[(programs,)](
        tuple(rings), tuple(arrays), ids, mask, count, length, envs, constant(tuple(jobs))
    )
