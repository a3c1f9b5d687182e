"""Random numbers, and searches that turn them into steps.

A kernel that uses a stream runs as one program, which can then move the counter without a race.
"""

import torch
import triton
import triton.language as tl

from gpubuf_kernels import types
from gpubuf_kernels.types import Stream

BLOCK = 1024
GOLDEN, MIX_1, MIX_2, RANDOM_BITS = map(
    tl.constexpr, (types.GOLDEN, types.MIX_1, types.MIX_2, types.RANDOM_BITS)
)


@triton.jit
def _shifted(bits, SHIFT: tl.constexpr):
    return (bits.to(tl.uint64) >> SHIFT).to(tl.int64)


@triton.jit
def _hash(key, number):
    bits = number * GOLDEN + key
    bits = (bits ^ _shifted(bits, 30)) * MIX_1
    bits = (bits ^ _shifted(bits, 27)) * MIX_2
    return _shifted(bits ^ _shifted(bits, 31), 64 - RANDOM_BITS)


@triton.jit
def _reserve(state, count):
    """The key, and the first of `count` numbers that are now used."""
    key, used = tl.load(state), tl.load(state + 1)
    tl.debug_barrier()  # every thread has read the counter before one of them moves it
    tl.store(state + 1, used + count)
    return key, used


@triton.jit(do_not_specialize=["count"])
def _random_kernel(state, out, count: tl.int64, BLOCK: tl.constexpr):
    key, used = _reserve(state, count)
    row = tl.arange(0, BLOCK).to(tl.int64)
    while tl.min(row) < count:
        tl.store(out + row, _hash(key, used + row), row < count)
        row += BLOCK


def random_bits(stream: Stream, count: int) -> torch.Tensor:
    out = stream.state.new_empty(count)
    _random_kernel[(1,)](stream.state, out, count, BLOCK)
    return out


@triton.jit(do_not_specialize=["count"], debug=True)  # debug keeps the assertion
def _uniform_kernel(
    state,
    begin,
    end,
    through,
    out,
    count: tl.int64,
    ENVS: tl.constexpr,
    LENGTH: tl.constexpr,
    TIME_MAJOR: tl.constexpr,
    ENV_BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
):
    trim: tl.constexpr = (LENGTH - 1) * ENVS
    lanes = tl.arange(0, ENV_BLOCK).to(tl.int64)
    least = tl.full((), 1 << 62, tl.int64)
    for base in range(0, ENVS, ENV_BLOCK):
        env = base + lanes
        sizes = tl.load(end + env, env < ENVS, 1 << 62) - tl.load(begin + env, env < ENVS, 0)
        least = tl.minimum(least, tl.min(sizes))
    common = tl.maximum(least - trim, 0)
    total = common
    for base in range(0, ENVS, ENV_BLOCK):
        env = base + lanes
        sizes = tl.load(end + env, env < ENVS, 0) - tl.load(begin + env, env < ENVS, 0)
        extra = tl.maximum(sizes - trim - common, 0) // ENVS
        tl.store(through + env, total + tl.cumsum(extra, 0), env < ENVS)
        total += tl.sum(extra)
    tl.device_assert(total > 0, "gpubuf: there is nothing to draw")
    key, used = _reserve(state, count)  # its barrier also publishes `through`

    done = tl.zeros((), tl.int64)
    while done < count:
        row = done + tl.arange(0, ROWS)
        picks = _hash(key, used + row) % tl.maximum(total, 1)
        owner = picks % ENVS
        starts = tl.load(begin + owner) + picks - owner
        if total > common:
            owner = tl.zeros_like(picks)
            for level in tl.static_range(DEPTH):
                probe = tl.minimum(owner + (1 << (DEPTH - 1 - level)), ENVS - 1)
                owner = tl.where(tl.load(through + probe - 1) <= picks, probe, owner)
            searched = tl.load(end + owner) - trim - (tl.load(through + owner) - picks) * ENVS
            starts = tl.where(picks < common, starts, searched)
        for first in range(0, LENGTH, STEPS):
            time = first + tl.arange(0, STEPS)[None, :].to(tl.int64)
            if TIME_MAJOR:
                at = time * count + row[:, None]
            else:
                at = row[:, None] * LENGTH + time
            inside = (row[:, None] < count) & (time < LENGTH)
            tl.store(out + at, starts[:, None] + time * ENVS, inside)
        done += ROWS


def uniform(
    stream: Stream,
    begin: torch.Tensor,
    end: torch.Tensor,
    count: int,
    length: int = 1,
    time_major: bool = False,
) -> torch.Tensor:
    envs = len(begin)
    depth = (envs - 1).bit_length()
    steps = min(1 << (length - 1).bit_length(), 64)
    out = begin.new_empty((length, count) if time_major else (count, length))
    through = torch.empty_like(begin)
    tiles = min(1 << depth, BLOCK), depth, min(BLOCK, 4 * BLOCK // steps), steps
    _uniform_kernel[(1,)](
        stream.state, begin, end, through, out, count, envs, length, time_major, *tiles, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _bisect_kernel(
    ring,
    lows,
    highs,
    targets,
    out,
    count: tl.int64,
    CAPACITY: tl.constexpr,
    ENVS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = row < count
    low, high = tl.load(lows + row, present, 0), tl.load(highs + row, present, 0)
    target = tl.load(targets + row, present, 0)
    while tl.max(high - low) > 0:
        middle = low + (high - low) // (2 * ENVS) * ENVS
        below = (tl.load(ring + middle % CAPACITY) < target) & (low < high)
        low = tl.where(below, middle + ENVS, low)
        high = tl.where(below, high, middle)
    tl.store(out + row, low, present)


def bisect(
    ring: torch.Tensor, low: torch.Tensor, high: torch.Tensor, targets: torch.Tensor, envs: int
) -> torch.Tensor:
    out = torch.empty_like(low)
    grid = (triton.cdiv(len(low), 128),)
    _bisect_kernel[grid](ring, low, high, targets, out, len(low), len(ring), envs, 128)
    return out
