"""Bookkeeping as steps arrive. One program serves one env, and loops over however much is new."""

import torch
import triton
import triton.language as tl

from gpubuf_kernels.gpu.constants import constant
from gpubuf_kernels.types import Cursors, Queue, Rule

BLOCK = 256


@triton.jit
def _flags(flags, at, mask):
    if flags is None:
        value = tl.zeros_like(mask)
    else:
        value = tl.load(flags + at, mask, 0) != 0
    return value


@triton.jit(do_not_specialize=["length", "first_env"])
def _advance_kernel(
    heads,
    oldest,
    closed,
    episodes,
    episode_of,
    bounds,
    mask,
    first,
    last,
    length: tl.int64,
    first_env: tl.int64,
    CAPACITY: tl.constexpr,
    ENVS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    lane, lanes = tl.program_id(0), tl.num_programs(0)
    env = first_env + lane
    if mask is not None:
        if tl.load(mask + lane) == 0:
            return
    head = tl.load(heads + env)
    floor = tl.maximum(tl.load(oldest + env), head + length * ENVS - CAPACITY)
    if episode_of is not None:
        was_closed = tl.load(closed + env).to(tl.int32)
        episode = tl.load(episodes + env)
        done = tl.zeros((), tl.int64)
        while done < length:
            time = done + tl.arange(0, BLOCK)
            inside, followed = time < length, time + 1 < length
            at = time * lanes + lane
            opens = _flags(first, at, inside) | _flags(last, at - lanes, inside & (time > 0))
            opens |= tl.where(time == 0, was_closed, 0) != 0
            ends = _flags(last, at, inside) | _flags(first, at + lanes, followed) | ~followed
            rows = (episode + tl.cumsum(opens.to(tl.int64), 0) * ENVS) % CAPACITY
            ids = head + time * ENVS
            tl.store(episode_of + ids % CAPACITY, rows, inside)
            tl.store(bounds + 2 * rows, ids, opens)
            tl.store(bounds + 2 * rows + 1, ids + ENVS, inside & ends)
            episode += tl.sum(opens.to(tl.int64)) * ENVS
            done += BLOCK
            tl.debug_barrier()
        tl.store(episodes + env, episode)
        if last is None:
            tl.store(closed + env, False)
        else:
            tl.store(closed + env, tl.load(last + (length - 1) * lanes + lane))
    tl.debug_barrier()  # every thread has read the cursors before one of them moves them
    tl.store(heads + env, head + length * ENVS)
    tl.store(oldest + env, floor)


def advance(
    cursors: Cursors,
    capacity: int,
    length: int,
    env: int | None = None,
    mask: torch.Tensor | None = None,
    first: torch.Tensor | None = None,
    last: torch.Tensor | None = None,
) -> None:
    envs = len(cursors.head)
    flags = [flag if flag is None else flag.contiguous() for flag in (mask, first, last)]
    grid = (envs if env is None else 1,)
    block = 32 if length == 1 else BLOCK
    _advance_kernel[grid](*cursors, *flags, length, env or 0, capacity, envs, block, num_warps=1)


@triton.jit
def _logaddexp(a, b):
    high, low = tl.maximum(a, b), tl.minimum(a, b)
    return high + tl.log(1.0 + tl.exp(low - high))


@triton.jit(do_not_specialize=["origin"])
def _enqueue_kernel(
    heads,
    oldests,
    closed,
    episodes,
    episode_of,
    bounds,
    decideds,
    begins,
    ends,
    queued,
    tickets,
    mass,
    terminated,
    origin: tl.int64,
    R: tl.constexpr,
    CAPACITY: tl.constexpr,
    ENVS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    env = tl.program_id(0)
    head, low = tl.load(heads + env), tl.load(oldests + env)
    if R.back > 0:
        remnant = bounds + 2 * tl.load(episode_of + low % CAPACITY).to(tl.int64)
        whole_from = tl.minimum(low + R.back * ENVS, tl.load(remnant + 1))
        low = tl.where((tl.load(remnant) < low) & (low < head), whole_from, low)
    high = head - (R.length - 1) * ENVS
    if not R.crosses:
        opened = tl.load(bounds + 2 * (tl.load(episodes + env) % CAPACITY))
        settled = tl.where(tl.load(closed + env) != 0, head, opened)
        if R.closed_only:
            high = settled
        else:
            high = tl.maximum(high, settled)

    decided, end = tl.load(decideds + env), tl.load(ends + env)
    begin = tl.where(low < decided, tl.load(tickets + low % CAPACITY), end)
    low = tl.maximum(low, decided)
    decided = tl.maximum(low, high)
    while low < high:
        ids = low + tl.arange(0, BLOCK).to(tl.int64) * ENVS
        inside = ids < high
        rows = ids % CAPACITY
        valid = inside
        if R.stride > 1:
            valid &= (ids - origin) // ENVS % R.stride == 0
        anchor = origin
        if R.span > 1 or (R.firsts_only or R.anchored):
            episode = bounds + 2 * tl.load(episode_of + rows, inside, 0).to(tl.int64)
            fits = ids + R.span * ENVS <= tl.load(episode + 1)
            if R.ends:
                fits |= tl.load(terminated + rows, inside, 0) != 0
            if R.firsts_only:
                fits &= ids == tl.load(episode)
            valid &= fits
            if R.anchored:
                anchor = tl.load(episode)
        if R.period > 0:
            valid &= (ids - anchor) // ENVS % R.period < R.stride

        taken = valid.to(tl.int64) * ENVS
        ticket = end + tl.cumsum(taken, 0) - taken
        tl.store(tickets + rows, ticket, inside)
        tl.store(queued + ticket % CAPACITY, ids, valid)
        if R.rate != 0.0:
            carried = tl.load(mass + (end + CAPACITY - ENVS) % CAPACITY)
            terms = ((ids - origin) // ENVS).to(tl.float64) * tl.full((), R.rate, tl.float64)
            # Terms are never negative, so this stands for -inf without making NaN.
            sums = tl.associative_scan(tl.where(valid, terms, -1e30), 0, _logaddexp)
            tl.debug_barrier()
            tl.store(mass + ticket % CAPACITY, _logaddexp(sums, carried), valid)
            tl.debug_barrier()
        end += tl.sum(taken)
        low += BLOCK * ENVS
    tl.debug_barrier()
    tl.store(decideds + env, decided)
    tl.store(begins + env, begin)
    tl.store(ends + env, end)


def enqueue(
    cursors: Cursors, queue: Queue, terminated: torch.Tensor | None, origin: int, rule: Rule
) -> None:
    envs = len(cursors.head)
    # Many envs each bring little; few may bring a whole dataset.
    block, warps = (32, 1) if envs > 64 or rule.rate else (BLOCK, 4)
    _enqueue_kernel[(envs,)](
        *cursors,
        *queue,
        terminated,
        origin,
        constant(rule),
        len(queue.ids),
        envs,
        block,
        num_warps=warps,
    )
