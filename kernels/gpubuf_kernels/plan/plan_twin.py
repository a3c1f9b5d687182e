"""The twin of the plan. Each stage is a short loop, so that many rows wait for memory at once."""

from typing import Any, NamedTuple

from gpubuf_kernels.core.basics_twin import (
    address_of,
    bytes_at,
    hashed,
    helper,
    ints,
    prefetch,
    random_bits,
    scratch,
)
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.core.structs import AUGMENTED, INVALID_START, KEY, USED, Ints
from gpubuf_kernels.ledger.cursors import Cursors
from gpubuf_kernels.ledger.cursors_twin import episode_at, last_action, live, public
from gpubuf_kernels.ledger.queue_twin import start_of, ticket_of
from gpubuf_kernels.plan.plan import PADDING, SKIPPED, Plan, RandomNumbers, View
from gpubuf_kernels.plan.sums_twin import look_ahead, sum_n_steps, sum_to_the_end
from gpubuf_kernels.plan.tally_twin import pick, tally, tally_bytes, tally_starts


def _draw(given, call, work, first, stop):
    queue, (random,) = given[0]
    starts = ints(call[1])
    for row in range(first, stop):
        starts[row] = pick(work, queue.cursors.envs, random_bits(random, row))
    for row in range(first, stop):
        starts[row] = start_of(queue, starts[row])
    return 0


def _check(given, call, work, first, stop):
    queue, starts = given[0][0], ints(call[1])
    capacity = queue.cursors.capacity
    for row in range(first, stop):
        starts[row] = live(queue.cursors, ints(call[2])[row])
        prefetch(address_of(queue.tickets) + 8 * (starts[row] % capacity))
    for row in range(first, stop if address_of(queue.ids) else 0):
        prefetch(address_of(queue.ids) + 8 * (queue.tickets[starts[row] % capacity] % capacity))
    for row in range(first, stop):
        if ticket_of(queue, starts[row]) < 0:
            return INVALID_START
    return 0


def _tally_steps(given, call, work, first, stop):
    """After the tally of the starts."""
    cursors = given[0][0]
    envs = cursors.envs
    for env in range(envs):
        oldest = cursors.oldest[env]
        tally(work + 8 * (2 * envs + 1), envs, env, oldest, (cursors.head[env] - oldest) // envs)
    return 0


def _choose_goals(given, call, work, first, stop):
    cursors, goals, (random,) = given[0]
    count, envs = call[0], cursors.envs
    for row in range(first, stop):
        prefetch(address_of(cursors.episode_of) + 4 * (ints(call[1])[row] % cursors.capacity))
    for row in range(first, stop):
        number = cursors.episode_of[ints(call[1])[row] % cursors.capacity]
        prefetch(address_of(cursors.bounds) + 16 * number)
    for row in range(first, stop):
        start = ints(call[1])[row]
        relabelled = random_bits(random, goals.number * count + row) < goals.threshold
        bits = random_bits(random, (goals.number + 1) * count + row)
        low, goal = episode_at(cursors, start % cursors.capacity)
        if goals.anywhere:
            goal = pick(work + 8 * (2 * envs + 1), envs, bits)
        elif not goals.final:
            low = start + envs if goals.future else max(low, cursors.oldest[start % envs])
            goal -= bits % max((goal - low) // envs + 1, 1) * envs
        bytes_at(scratch(call, goals.relabelled))[row] = relabelled
        ints(scratch(call, goals.goal))[row] = goal
    return 0


@helper
def _wrapped(row, capacity):
    return row + capacity if row < 0 else row if row < capacity else row - capacity


def _plain_view(given, call, work, first, stop):
    """`_view` for consecutive steps that need no look at their episodes."""
    cursors, view = given[0]
    anchors, target = ints(scratch(call, view.anchor)), ints(scratch(call, view.place))
    lap = 0 if view.ids or view.public else cursors.capacity
    for row in range(first, stop):
        step, entry = anchors[row] + view.shift * cursors.envs, row * view.steps
        if lap:
            step %= lap
        while entry < (row + 1) * view.steps:
            target[entry] = step
            step += cursors.envs - (lap if step + cursors.envs >= lap else 0)
            entry += 1
    return 0


def _view_stage(cursors: Cursors, view: View) -> tuple[Any, ...]:
    plain = view.offsets is None and view.stack == 1 and 1 in (view.stride, view.steps)
    plain &= not (view.bounded or view.lag or view.chooser >= 0)
    plain &= not (view.public and cursors.era_count)
    return _plain_view if plain else _view, cursors, view


def _view(given, call, work, first, stop):
    cursors, view = given[0]
    envs, capacity = cursors.envs, cursors.capacity
    anchors, target = ints(scratch(call, view.anchor)), scratch(call, view.place)
    for row in range(first, stop):
        anchor, entry = anchors[row], row * view.steps * view.stack
        base = anchor - anchor % capacity
        low, high = episode_at(cursors, anchor - base) if view.bounded else (0, 0)
        if view.acts:
            high = last_action(cursors, high)
        skipped = view.chooser >= 0 and bytes_at(scratch(call, view.chooser))[row] != view.chosen
        for k in range(view.steps):
            offset = view.offsets[k] if address_of(view.offsets) else view.shift + k * view.stride
            step, kept = anchor + offset * envs, True
            if view.bounded:
                reached = low <= step <= high
                if view.mask:
                    bytes_at(target)[entry + k] = reached
                    continue
                step, kept = min(max(step, low), high), reached or not view.zeros
            elif view.lag or view.stack > 1:
                low = episode_at(cursors, _wrapped(step - base, capacity))[0]
            if view.lag:
                step, kept = step - envs, kept and step > low
            for behind in range(view.stack - 1, -1, -1):
                id = max(step - behind * envs, low)
                if view.public:
                    id = public(cursors, id)
                elif not view.ids:
                    id = _wrapped(id - base, capacity)
                ints(target)[entry] = SKIPPED if skipped else id if kept else PADDING
                entry += 1
    return 0


def _noise(given, call, work, first, stop):
    noise, (random,) = given[0]
    key = hashed(hashed(random[KEY], ~noise.salt), random[AUGMENTED])
    for number in range(first * noise.steps, stop * noise.steps):
        ints(scratch(call, noise.place))[number] = hashed(key, number)
    return 0


class Spent(NamedTuple):
    random: Ints
    numbers: int  # for each row
    augmented: bool = False


def spend(given, call, work, first, stop):
    random, numbers, augmented = given[0][0]
    random[USED] += numbers * call[0]
    random[AUGMENTED] += augmented
    return 0


def plan(struct: Plan) -> Program:
    queue, goals, sums = struct.queue, struct.goals, struct.sums
    cursors, random = queue.cursors, RandomNumbers(struct.random)
    head: list[tuple[Any, ...]] = [] if struct.given else [(tally_starts, queue)]
    body: list[tuple[Any, ...]] = [(_check, queue) if struct.given else (_draw, queue, random)]
    if goals is not None:
        head += [(_tally_steps, cursors)] * goals.anywhere
        body.append((_choose_goals, cursors, goals, random))
    if sums is not None:
        body.append((sum_n_steps, cursors, sums))
        body += [(look_ahead, cursors, sums, random)] * (sums.future >= 0)
        body += [(sum_to_the_end, cursors, sums)] * (sums.final >= 0)
    body += [_view_stage(cursors, view) for view in struct.views]
    body += [(_noise, noise, random) for noise in struct.noises]
    tail = [(spend, Spent(struct.random, struct.numbers, bool(struct.noises)))]
    # A lookup costs about as much as moving a few cache lines.
    cost = 128 * len(body) + 32 * sum(view.steps * view.stack for view in struct.views)
    return Program(head, body, tail, cost, 2 * tally_bytes(cursors.envs))


def _random_bits(given, call, work, first, stop):
    (random,) = given[0][0]
    for row in range(first, stop):
        ints(call[1])[row] = random_bits(random, row)
    return 0


def random_numbers(struct: RandomNumbers) -> Program:
    return Program([(_random_bits, struct), (spend, Spent(struct.random, 1))])
