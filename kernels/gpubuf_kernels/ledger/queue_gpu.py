"""Device functions that read a queue of starts, and the kernel that brings it up to date."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import exact, finish, ints, is_set, items, take_turn, wait_for
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.core.structs import power_of_two
from gpubuf_kernels.ledger.cursors_gpu import (
    BLOCK,
    by_blocks,
    episode_at,
    last_action,
    live,
    public,
)
from gpubuf_kernels.ledger.queue import Locate, Queue

MOST_PROGRAMS = 1024  # enough to fill a GPU
NO_MASS = tl.constexpr(-1e30)  # terms are never negative, so this stands for -inf and makes no NaN
LOW, HIGH, BEGIN, END, CARRIED, PARTS = (tl.constexpr(row) for row in range(6))  # rows of `work`


@triton.jit
def tickets_of(at, env, mask, Q: tl.constexpr):
    """The envs' ranges `[begin, end)`."""
    L: tl.constexpr = Q.cursors
    if Q.ids is None:
        begin = tl.load(at[L.oldest] + env, mask, 0)
        end = tl.maximum(tl.load(at[L.head] + env, mask, 0) - (Q.rule.length - 1) * L.envs, begin)
    else:
        begin, end = tl.load(at[Q.begin] + env, mask, 0), tl.load(at[Q.end] + env, mask, 0)
    return begin, end


@triton.jit
def start_of(at, ticket, mask, Q: tl.constexpr):
    if Q.ids is not None:
        ticket = tl.load(at[Q.ids] + ticket % at[Q.cursors.capacity], mask, 0)
    return ticket


@triton.jit
def deliver(at, call, row, ticket, Q: tl.constexpr):
    """How a selector's draw ends: the tickets' public ids go to the address in its second word."""
    ids = public(at, start_of(at, ticket, row >= 0, Q), Q.cursors)
    tl.store(ints(call[1]) + row, ids, row < call[0])


@triton.jit
def ticket_of(at, ids, Q: tl.constexpr):
    """-1 for ids that are -1 or no valid starts."""
    valid, ticket = ids >= 0, ids
    if Q.ids is not None:
        ticket = tl.load(at[Q.tickets] + ids % at[Q.cursors.capacity], valid, 0)
    begin, end = tickets_of(at, ids % Q.cursors.envs, valid, Q)
    valid &= (ticket >= begin) & (ticket < end)
    return tl.where(valid & (start_of(at, ticket, valid, Q) == ids), ticket, -1)


@triton.jit
def _locate(at, call, work, C: tl.constexpr):
    row = items(tl.program_id(0), BLOCK)
    ids = live(at, tl.load(ints(call[1]) + row, row < call[0], -1), C.queue.cursors)
    tl.store(ints(call[2]) + row, ticket_of(at, ids, C.queue), row < call[0])


def locate(struct: Locate) -> Kernel:
    return Kernel(_locate, struct, by_blocks)


class _CatchUp(NamedTuple):
    queue: Queue
    lanes: int  # envs in a tile
    steps: int  # of each env in a tile
    groups: int  # of `lanes` envs
    episodic: bool  # whether a step's validity depends on its episode's bounds


@triton.jit
def _judgeable(at, env, real, Q: tl.constexpr):
    """The envs' ranges of steps that have their history, and whose validity is known."""
    L: tl.constexpr = Q.cursors
    head, low = tl.load(at[L.head] + env, real, 0), tl.load(at[L.oldest] + env, real, 0)
    if Q.rule.back > 0:
        # Where its first step is gone, an episode's oldest steps lack their history.
        first, last = episode_at(at, low % at[L.capacity], low < head, L)
        whole_from = tl.minimum(low + Q.rule.back * L.envs, last + L.envs)
        low = tl.where((first < low) & (low < head), whole_from, low)
    high = head - (Q.rule.length - 1) * L.envs
    if not Q.rule.crosses:
        newest = tl.load(at[L.episode] + env, real, 0) % at[L.capacity]
        closed = tl.load(at[L.closed] + env, real, 1) != 0
        settled = tl.where(closed, head, tl.load(at[L.bounds] + 2 * newest))
        if Q.rule.closed_only:
            high = settled
        else:
            high = tl.maximum(high, settled)
    return low, high


@triton.jit
def _valid(at, ids, inside, C: tl.constexpr):
    Q: tl.constexpr = C.queue
    L: tl.constexpr = Q.cursors
    R: tl.constexpr = Q.rule
    valid, anchor = inside, at[L.origin]
    if R.stride > 1:
        valid &= (ids - anchor) // L.envs % R.stride == 0
    if C.episodic:
        row = ids % at[L.capacity]
        first, last = episode_at(at, row, inside, L)
        fits = ids + (R.span - 1) * L.envs <= last
        if R.ends:
            fits |= is_set(at[L.terminated.ring], row, inside, L.terminated)
        if R.acts > 0:
            fits &= ids + (R.acts - 1) * L.envs <= last_action(at, last, inside, L)
        if R.firsts_only:
            fits &= ids == first
        valid &= fits & (ids - R.lead * L.envs >= first)
        if Q.subset is not None:
            valid &= _listed(at[Q.subset], at[Q.subset_size], first)
        if R.anchored:
            anchor = first
    if R.period > 0:
        valid &= (ids - anchor) // L.envs % R.period < R.stride
    return valid


@triton.jit
def _listed(ascending, size, wanted):
    place, size = tl.zeros_like(wanted), tl.cast(size, tl.int64)
    while size > 1:
        half = size // 2
        place = tl.where(tl.load(ascending + place + half) <= wanted, place + half, place)
        size -= half
    return tl.load(ascending + place) == wanted


@triton.jit
def _logaddexp(a, b):
    high, low = tl.maximum(a, b), tl.minimum(a, b)
    return high + tl.log(1.0 + tl.exp(low - high))


@triton.jit
def _logsumexp(terms):
    """Over the last of two axes."""
    peak = tl.max(terms, 1)
    return peak + tl.log(tl.sum(tl.exp(terms - peak[:, None]), 1))


@triton.jit
def exponent_of(at, ids, Q: tl.constexpr):
    return ((ids - at[Q.cursors.origin]) // Q.cursors.envs).to(tl.float64) * exact(Q.rule.rate)


@triton.jit
def _share(low, high, part, parts, ENVS: tl.constexpr):
    each = tl.cdiv((high - low) // ENVS, parts) * ENVS
    return low + part * each, tl.minimum(low + (part + 1) * each, high)


@triton.jit
def _count(at, work, env, part, parts, C: tl.constexpr):
    """Find what is new, and count the valid starts in this part of it."""
    Q: tl.constexpr = C.queue
    ENVS: tl.constexpr = Q.cursors.envs
    real, capacity = env < ENVS, at[Q.cursors.capacity]
    low, high = _judgeable(at, env, real, Q)
    decided, end = tl.load(at[Q.decided] + env, real, 0), tl.load(at[Q.end] + env, real, 0)
    begin = tl.where(low < decided, tl.load(at[Q.tickets] + low % capacity), end)
    if Q.rule.acts > 0:
        # The newest step may since have turned out to be a final observation.
        newest, judged = decided - ENVS, low < decided
        withdrawn = judged & (tl.load(at[Q.tickets] + newest % capacity, judged) < end)
        withdrawn &= ~_valid(at, newest, withdrawn, C)
        end = tl.where(withdrawn, end - ENVS, end)
    low = tl.maximum(low, decided)
    high = tl.maximum(low, high)
    if part == 0:
        tl.store(work + LOW * ENVS + env, low, real)
        tl.store(work + HIGH * ENVS + env, high, real)
        tl.store(work + BEGIN * ENVS + env, begin, real)
        tl.store(work + END * ENVS + env, end, real)
        if Q.mass is not None:
            carried = tl.load(at[Q.mass] + (end + capacity - ENVS) % capacity)
            tl.store(work + CARRIED * ENVS + env, carried.to(tl.int64, bitcast=True), real)

    low, high = _share(low, high, part, parts, ENVS)
    found, mass = tl.zeros_like(low), tl.zeros_like(low).to(tl.float64) + exact(NO_MASS)
    # No part comes after the last, so none needs its count.
    while (part + 1 < parts) & (tl.max(high - low) > 0):
        ids = low[:, None] + tl.arange(0, C.steps)[None, :] * ENVS
        valid = _valid(at, ids, ids < high[:, None], C)
        found += tl.sum(valid.to(tl.int64), 1)
        if Q.mass is not None:
            terms = tl.where(valid, exponent_of(at, ids, Q), exact(NO_MASS))
            mass = _logaddexp(mass, _logsumexp(terms))
        low += C.steps * ENVS
    tl.store(work + (2 * part + PARTS) * ENVS + env, found, real)
    tl.store(work + (2 * part + 1 + PARTS) * ENVS + env, mass.to(tl.int64, bitcast=True), real)


@triton.jit
def _number(at, work, env, part, parts, C: tl.constexpr):
    """Give this part's valid starts the tickets that follow those of the parts before it."""
    Q: tl.constexpr = C.queue
    ENVS: tl.constexpr = Q.cursors.envs
    real, capacity = env < ENVS, at[Q.cursors.capacity]
    decided = tl.load(work + HIGH * ENVS + env, real, 0)
    low, high = _share(tl.load(work + LOW * ENVS + env, real, 0), decided, part, parts, ENVS)
    kept = tl.load(work + END * ENVS + env, real, 0)
    mass = tl.load(work + CARRIED * ENVS + env, real, 0).to(tl.float64, bitcast=True)
    end, summed = kept, tl.zeros_like(part)
    while summed < part:
        earlier = summed + tl.arange(0, C.steps)[None, :]
        results, before = work + (2 * earlier + PARTS) * ENVS + env[:, None], earlier < part
        end += tl.sum(tl.load(results, real[:, None] & before, 0), 1) * ENVS
        if Q.mass is not None:
            masses = tl.load(results + ENVS, real[:, None] & before, 0).to(tl.float64, bitcast=True)
            mass = _logaddexp(mass, _logsumexp(tl.where(before, masses, exact(NO_MASS))))
        summed += C.steps

    while tl.max(high - low) > 0:
        ids = low[:, None] + tl.arange(0, C.steps)[None, :] * ENVS
        valid = _valid(at, ids, ids < high[:, None], C)
        taken = valid.to(tl.int64) * ENVS
        ticket = end[:, None] + tl.cumsum(taken, 1) - taken
        tl.store(at[Q.tickets] + ids % capacity, ticket, ids < high[:, None])
        tl.store(at[Q.ids] + ticket % capacity, ids, valid)
        if Q.mass is not None:
            terms = tl.where(valid, exponent_of(at, ids, Q), exact(NO_MASS))
            sums = _logaddexp(tl.associative_scan(terms, 1, _logaddexp), mass[:, None])
            tl.store(at[Q.mass] + ticket % capacity, sums, valid)
            mass = tl.max(sums, 1)
        end += tl.sum(taken, 1)
        low += C.steps * ENVS
    if part == parts - 1:
        tl.store(at[Q.decided] + env, decided, real)
        tl.store(at[Q.begin] + env, tl.load(work + BEGIN * ENVS + env, real), real)
        tl.store(at[Q.end] + env, end, real)
        if Q.rule.acts > 0:
            tl.atomic_min(at[Q.mark] + env, kept, real, "relaxed")


@triton.jit
def _catch_up(at, call, work, C: tl.constexpr):
    """Each env's new steps are cut into parts, which are first counted and then numbered."""
    turn, width = take_turn(at), tl.num_programs(0) // 2
    env, part = items(turn % C.groups, C.lanes), turn % width // C.groups
    if turn < width:
        _count(at, ints(work), env, part, width // C.groups, C)
    else:
        wait_for(at, width)
        _number(at, ints(work), env, part, width // C.groups, C)
    finish(at)


def queue(struct: Queue) -> Kernel:
    envs, rule = struct.cursors.envs, struct.rule
    lanes = min(power_of_two(envs), 32)
    episodic = struct.subset is not None or rule.span > 1
    episodic |= any((rule.acts, rule.lead, rule.firsts_only, rule.anchored))
    tuned = _CatchUp(struct, lanes, 256 // lanes, -(-envs // lanes), episodic)

    def sizes(gained: int) -> tuple[int, int]:
        parts = max(1, min(-(-gained // tuned.steps), MOST_PROGRAMS // tuned.groups))
        return 2 * parts * tuned.groups, 8 * envs * (PARTS.value + 2 * parts)

    return Kernel(_catch_up, tuned, sizes)
