"""The plan in Triton. A program takes a few rows of the batch through every step."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import (
    AUGMENTED,
    KEY,
    USED,
    advance,
    finish,
    hashed,
    ints,
    items,
    random_bits,
    scratch,
    take_turn,
    wait_for,
)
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
from gpubuf_kernels.ledger.queue_gpu import start_of, ticket_of
from gpubuf_kernels.plan import plan as structs
from gpubuf_kernels.plan.sums_gpu import sum_rewards
from gpubuf_kernels.plan.tally_gpu import Tally, pick, tally, tally_starts

STARTS, PADDING, SKIPPED = map(tl.constexpr, (structs.STARTS, structs.PADDING, structs.SKIPPED))
TILE = 512  # ids that a program works out at a time


class _Planning(NamedTuple):
    plan: structs.Plan
    tally: Tally
    anywhere: bool  # whether goals need a tally of all live steps
    surveyors: int  # programs that only tally; with one group, every program does it for itself
    rows: int  # of a program
    view_lanes: tuple[int, ...]
    noise_lanes: tuple[int, ...]


@triton.jit
def _survey(at, work, group, C: tl.constexpr):
    if not C.plan.given:
        tally_starts(at, work, group, C.plan.queue, C.tally)
    if C.anywhere:
        L: tl.constexpr = C.plan.queue.cursors
        env = items(group, C.tally.lanes)
        oldest = tl.load(at[L.oldest] + env, env < L.envs, 0)
        size = (tl.load(at[L.head] + env, env < L.envs, 0) - oldest) // L.envs
        tally(work + C.tally.words, group, oldest, size, C.tally)


@triton.jit
def _choose_goals(at, call, work, row, starts, C: tl.constexpr):
    G: tl.constexpr = C.plan.goals
    L: tl.constexpr = C.plan.queue.cursors
    count, random, present = call[0], at[C.plan.random], row < call[0]
    relabelled = random_bits(random, G.number * count + row) < G.threshold
    bits = random_bits(random, (G.number + 1) * count + row)
    if G.anywhere:
        goal = pick(work + C.tally.words, bits, C.tally)
    else:
        first, goal = episode_at(at, starts % at[L.capacity], present, L)
        if not G.final:
            if G.future:
                low = starts + L.envs
            else:
                low = tl.maximum(first, tl.load(at[L.oldest] + starts % L.envs, present, 0))
            goal -= bits % tl.maximum((goal - low) // L.envs + 1, 1) * L.envs
    tl.store(scratch(call, G.relabelled, tl.int8) + row, relabelled, present)
    tl.store(scratch(call, G.goal) + row, goal, present)
    return relabelled


@triton.jit
def _view(at, call, row, L: tl.constexpr, V: tl.constexpr, LANES: tl.constexpr):
    present, capacity = row < call[0], at[L.capacity]
    anchor = tl.load(scratch(call, V.anchor) + row, present, 0)
    base = anchor - anchor % capacity
    if V.bounded:
        first, last = episode_at(at, anchor - base, present, L)
        if V.acts:
            last = last_action(at, last, present, L)
    for begin in range(0, V.steps * V.stack, LANES):
        entry = begin + tl.arange(0, LANES)[None, :]
        inside = present & (entry < V.steps * V.stack)
        if V.offsets is None:
            offset = (entry // V.stack).to(tl.int64) * V.stride + V.shift
        else:
            offset = tl.load(at[V.offsets] + entry // V.stack, entry < V.steps * V.stack, 0)
        step, kept = anchor + offset * L.envs, inside
        if V.bounded:
            reached = (step >= first) & (step <= last)
            step = tl.minimum(tl.maximum(step, first), last)
            if V.zeros:
                kept &= reached
            own_first = first
        elif V.lag or V.stack > 1:
            own_first, _ = episode_at(at, _wrapped(step - base, capacity), inside, L)
        if V.lag:
            kept &= step > own_first
            step -= L.envs
        if V.stack > 1:
            behind = (V.stack - 1 - entry % V.stack).to(tl.int64)
            step = tl.maximum(step - behind * L.envs, own_first)

        target = row * (V.steps * V.stack) + entry
        if V.mask:
            tl.store(scratch(call, V.place, tl.int8) + target, reached, inside)
        else:
            if V.public:
                step = public(at, step, L)
            elif not V.ids:
                step = _wrapped(step - base, capacity)
            step = tl.where(kept, step, PADDING)
            if V.chooser >= 0:
                choice = tl.load(scratch(call, V.chooser, tl.int8) + row, present, 0) != 0
                step = tl.where(choice == V.chosen, step, SKIPPED)
            tl.store(scratch(call, V.place) + target, step, inside)


@triton.jit
def _wrapped(row, capacity):
    """An env's live steps lie within one lap of each other, which spares them a division."""
    return tl.where(row < 0, row + capacity, tl.where(row < capacity, row, row - capacity))


@triton.jit
def _noise(random, call, row, N: tl.constexpr, LANES: tl.constexpr):
    salted = hashed(tl.load(random + KEY), tl.full((), ~N.salt, tl.int64))
    key = hashed(salted, tl.load(random + AUGMENTED))
    for begin in range(0, N.steps, LANES):
        entry = begin + tl.arange(0, LANES)[None, :]
        number, inside = row * N.steps + entry, (row < call[0]) & (entry < N.steps)
        tl.store(scratch(call, N.place) + number, hashed(key, number), inside)


@triton.jit
def _plan_rows(at, call, work, part, C: tl.constexpr):
    P: tl.constexpr = C.plan
    L: tl.constexpr = P.queue.cursors
    row = items(part, C.rows)
    present = row < call[0]
    if P.given:
        starts = live(at, tl.load(ints(call[2]) + row, present, -1), L)
        valid = ticket_of(at, starts, P.queue) >= 0
        tl.device_assert(valid | ~present, "gpubuf: ids were given that are not valid starts")
        starts = tl.maximum(starts, 0)
    else:
        ticket = pick(work, random_bits(at[P.random], row), C.tally)
        starts = start_of(at, ticket, present, P.queue)
    tl.store(scratch(call, STARTS) + row, starts, present)
    relabelled = row < 0
    if P.goals is not None:
        relabelled = _choose_goals(at, call, work, row, starts, C)
    if P.sums is not None:
        sum_rewards(at, call, row, starts, relabelled, P)
    tl.debug_barrier()  # views read their anchors from scratch
    for j in tl.static_range(len(P.views)):
        _view(at, call, items(part, C.rows)[:, None], L, P.views[j], C.view_lanes[j])
    for j in tl.static_range(len(P.noises)):
        _noise(at[P.random], call, row[:, None], P.noises[j], C.noise_lanes[j])


@triton.jit
def _plan(at, call, work, C: tl.constexpr):
    if C.surveyors == 0:
        _survey(at, ints(work), 0, C)
        tl.debug_barrier()
        _plan_rows(at, call, ints(work), tl.program_id(0), C)
    else:
        turn = take_turn(at)
        if turn < C.surveyors:
            _survey(at, ints(work), turn, C)
        else:
            wait_for(at, C.surveyors)
            _plan_rows(at, call, ints(work), turn - C.surveyors, C)
    if finish(at):
        advance(at[C.plan.random] + USED, call[0] * C.plan.numbers)
        if len(C.plan.noises) > 0:
            advance(at[C.plan.random] + AUGMENTED, 1)


def plan(struct: structs.Plan) -> Kernel:
    tallies = Tally.of(struct.queue.cursors.envs)
    anywhere = struct.goals is not None and struct.goals.anywhere
    surveyed = tallies.groups > 1 and (anywhere or not struct.given)
    entries = [power_of_two(view.steps * view.stack) for view in struct.views]
    walks = struct.sums is not None and struct.sums.final >= 0
    rows = 4 if walks else min(max(TILE // max(entries, default=1), 4), 128)
    tuned = _Planning(
        struct,
        tallies,
        anywhere,
        tallies.groups * surveyed,
        rows,
        tuple(min(count, TILE // rows) for count in entries),
        tuple(min(power_of_two(noise.steps), TILE // rows) for noise in struct.noises),
    )

    def sizes(count: int) -> tuple[int, int]:
        return tuned.surveyors + -(-count // rows), 8 * tallies.words * (1 + anywhere)

    return Kernel(_plan, tuned, sizes, asserts=True)


@triton.jit
def _random_bits(at, call, work, R: tl.constexpr):
    row = items(tl.program_id(0), BLOCK)
    tl.store(ints(call[1]) + row, random_bits(at[R.random], row), row < call[0])
    if finish(at):
        advance(at[R.random] + USED, call[0])


def random_numbers(struct: structs.RandomNumbers) -> Kernel:
    return Kernel(_random_bits, struct, by_blocks)
