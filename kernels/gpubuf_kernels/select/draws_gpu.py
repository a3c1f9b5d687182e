"""The selectors' draws in Triton. Each first surveys the envs, and then fills rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import (
    USED,
    advance,
    exact,
    finish,
    ints,
    items,
    pointer,
    random_bits,
    random_fractions,
    take_turn,
    wait_for,
)
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.core.structs import power_of_two
from gpubuf_kernels.ledger.cursors_gpu import episode_at, public
from gpubuf_kernels.ledger.queue_gpu import deliver, exponent_of, start_of, ticket_of, tickets_of
from gpubuf_kernels.plan.tally_gpu import NONE, Tally, pick, search, tally, tally_starts, total_of
from gpubuf_kernels.select.draws import DrawByEpisode, DrawFresh, DrawRecent

ROWS = tl.constexpr(128)


class _Drawing(NamedTuple):
    draw: Any
    tally: Tally
    depth: int = 0  # of the tree of merges


def _programs(count: int) -> int:
    return -(-count // ROWS.value)


@triton.jit
def _by_episode(at, call, work, C: tl.constexpr):
    Q: tl.constexpr = C.draw.queue
    L: tl.constexpr = Q.cursors
    turn, random = take_turn(at), at[C.draw.random]
    if turn < C.tally.groups:
        # An env's oldest episode may have lost its leader. The ticket before the first stands in.
        env = items(turn, C.tally.lanes)
        begin, end = tickets_of(at, env, env < L.envs, Q)
        oldest = tl.where(begin < end, start_of(at, begin, begin < end, Q), -1)
        remnant = (begin < end) & (ticket_of(at, oldest, C.draw.leaders) < 0)
        low, high = tickets_of(at, env, env < L.envs, C.draw.leaders)
        low = tl.where(remnant, low - L.envs, low)
        tally(ints(work), turn, low + L.envs, (high - low) // L.envs, C.tally)
    else:
        wait_for(at, C.tally.groups)
        row = items(turn - C.tally.groups, ROWS)
        every = row >= 0
        leader = pick(ints(work), random_bits(random, row), C.tally)
        owner, leader = leader % L.envs, leader - L.envs
        oldest_ticket, after = tickets_of(at, owner, every, Q)
        led = leader >= tl.load(at[C.draw.leaders.begin] + owner)
        first = start_of(at, leader, led, C.draw.leaders)
        first = tl.where(led, first, start_of(at, oldest_ticket, every, Q))
        _, last = episode_at(at, first % at[L.capacity], every, L)
        if Q.ids is None:
            after = tl.minimum(last + L.envs, after)
        else:
            judged = last + L.envs < tl.load(at[Q.decided] + owner)
            following = tl.load(at[Q.tickets] + (last + L.envs) % at[L.capacity])
            after = tl.where(judged, following, after)
        ticket = ticket_of(at, first, Q)
        choices = tl.maximum((after - ticket) // L.envs, 1)
        deliver(at, call, row, ticket + random_bits(random, call[0] + row) % choices * L.envs, Q)
    if finish(at):
        advance(random + USED, 2 * call[0])


def draw_by_episode(struct: DrawByEpisode) -> Kernel:
    tallies = Tally.of(struct.queue.cursors.envs)

    def sizes(count: int) -> tuple[int, int]:
        return tallies.groups + _programs(count), 8 * tallies.words

    return Kernel(_by_episode, _Drawing(struct, tallies), sizes, asserts=True)


@triton.jit
def _masses(at, env, mask, Q: tl.constexpr):
    """The log of each env's sum, the share of it that is alive, and the log of the env's weight."""
    L: tl.constexpr = Q.cursors
    begin, end = tickets_of(at, env, mask, Q)
    stocked = begin < end
    total = tl.load(at[Q.mass] + (end - L.envs) % at[L.capacity], stocked, 0.0)
    # What is alive is all that follows the oldest start, and that start.
    through_oldest = tl.load(at[Q.mass] + begin % at[L.capacity], stocked, 0.0) - total
    oldest_alone = tl.where(
        stocked, exponent_of(at, start_of(at, begin, stocked, Q), Q) - total, 0.0
    )
    alive = 1 - tl.exp(through_oldest) + tl.exp(oldest_alone)
    weight = total + tl.log(alive) - exponent_of(at, tl.load(at[L.head] + env, mask, 0), Q)
    return total, alive, tl.where(stocked, weight, exact(-1e300))


@triton.jit
def _recent(at, call, work, C: tl.constexpr):
    Q: tl.constexpr = C.draw.queue
    ENVS: tl.constexpr = Q.cursors.envs
    GROUPS: tl.constexpr = C.tally.groups
    turn, random = take_turn(at), at[C.draw.random]
    peaks = pointer(work, tl.float64) + C.tally.words
    if turn < 2 * GROUPS:
        env = items(turn % GROUPS, C.tally.lanes)
        weight = _masses(at, env, env < ENVS, Q)[2]
        if turn < GROUPS:
            tl.store(peaks + turn, tl.max(weight))
        else:
            wait_for(at, GROUPS)
            group = tl.arange(0, C.tally.group_lanes)
            peak = tl.max(tl.load(peaks + tl.minimum(group, GROUPS - 1)))
            # Integer sums are exact on any device, so an env without starts is never chosen.
            share = (tl.exp(weight - peak) * exact(2.0**48 / ENVS)).to(tl.int64)
            share = tl.where(weight > exact(-1e300), share, 0)
            tally(ints(work), turn - GROUPS, env, share, C.tally)
    else:
        wait_for(at, 2 * GROUPS)
        row = items(turn - 2 * GROUPS, ROWS)
        picks = random_fractions(random, row) * total_of(ints(work), C.tally).to(tl.float64)
        owner, _ = search(ints(work), picks.to(tl.int64), 0, C.tally)
        total, alive, _ = _masses(at, owner, row >= 0, Q)
        target = total + tl.log(1 - random_fractions(random, call[0] + row) * alive)
        low, high = tickets_of(at, owner, row >= 0, Q)
        high -= ENVS
        while tl.max(high - low) > 0:
            middle = low + tl.maximum(high - low, 0) // (2 * ENVS) * ENVS
            below = (tl.load(at[Q.mass] + middle % at[Q.cursors.capacity]) < target) & (low < high)
            low, high = tl.where(below, middle + ENVS, low), tl.where(below, high, middle)
        deliver(at, call, row, low, Q)
    if finish(at):
        advance(random + USED, 2 * call[0])


def draw_recent(struct: DrawRecent) -> Kernel:
    tallies = Tally.of(struct.queue.cursors.envs)

    def sizes(count: int) -> tuple[int, int]:
        return 2 * tallies.groups + _programs(count), 8 * (tallies.words + tallies.groups)

    return Kernel(_recent, _Drawing(struct, tallies), sizes, asserts=True)


@triton.jit
def _merged(left, right, rank, mask):
    """The entry of this rank among two ascending lists, each of which is longer than it."""
    low, high = tl.zeros_like(rank), tl.where(mask, rank, 0)  # how many before it are `left`'s
    while tl.max(high - low) > 0:
        middle, going = (low + high) // 2, low < high
        more = tl.load(left + middle, going, 0) < tl.load(right + rank - 1 - middle, going, 0)
        low, high = tl.where(more, middle + 1, low), tl.where(more | ~going, high, middle)
    return tl.minimum(tl.load(left + low, mask, 0), tl.load(right + rank - low, mask, 0))


@triton.jit
def _fresh(at, call, work, C: tl.constexpr):
    """Each env lists its oldest waiting starts, and pairs of lists are merged until one is left.

    The lists lie as a heap: number i is made of 2i and 2i + 1.
    """
    F: tl.constexpr = C.draw.fresh
    ENVS: tl.constexpr = F.cursors.envs
    turn, count = take_turn(at).to(tl.int64), tl.cast(call[0], tl.int64)
    lists = ints(work) + C.tally.words
    if turn < C.tally.groups:
        tally_starts(at, ints(work), turn, C.draw.queue, C.tally)
    before = tl.full((), C.tally.groups, tl.int64)
    for level in range(C.depth + 1):
        width = (1 << C.depth) >> level
        programs = tl.cdiv(width * count, ROWS)
        if (turn >= before) & (turn < before + programs):
            item = items(turn - before, ROWS)
            number, rank, inside = item // count, item % count, item < width * count
            if level == 0:
                begin, end = tickets_of(at, number, number < ENVS, F)
                mark = tl.load(at[F.mark] + number, number < ENVS, 0)
                ticket = tl.maximum(mark, begin) + rank * ENVS
                ids = tl.where(ticket < end, start_of(at, ticket, ticket < end, F), NONE)
            else:
                wait_for(at, before)
                left = lists + 2 * (width + number) * count
                ids = _merged(left, left + count, rank, inside)
            tl.store(lists + width * count + item, ids, inside)
        before += programs
    if turn >= before:
        wait_for(at, before)
        row = items(turn - before, ROWS)
        oldest = tl.load(lists + count + row, row < count, NONE)
        waiting = oldest < NONE
        taken = ticket_of(at, tl.where(waiting, oldest, -1), F)
        tl.atomic_max(at[F.mark] + oldest % ENVS, taken + ENVS, waiting, "relaxed")
        drawn = pick(ints(work), random_bits(at[C.draw.random], row), C.tally)
        chosen = tl.where(waiting, oldest, start_of(at, drawn, row >= 0, C.draw.queue))
        tl.store(ints(call[1]) + row, public(at, chosen, F.cursors), row < count)
    if finish(at):
        advance(at[C.draw.random] + USED, count)


def draw_fresh(struct: DrawFresh) -> Kernel:
    tallies, lists = Tally.of(struct.queue.cursors.envs), power_of_two(struct.queue.cursors.envs)
    depth = lists.bit_length() - 1

    def sizes(count: int) -> tuple[int, int]:
        merges = sum(_programs((lists >> level) * count) for level in range(depth + 1))
        return tallies.groups + merges + _programs(count), 8 * (tallies.words + 2 * lists * count)

    return Kernel(_fresh, _Drawing(struct, tallies, depth), sizes, asserts=True)
