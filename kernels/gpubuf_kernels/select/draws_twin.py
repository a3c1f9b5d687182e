"""The twins of `draws_gpu`."""

import math

from gpubuf_kernels.core.basics_twin import UNIT, address_of, floats, helper, ints, random_bits
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.core.structs import NOTHING_TO_DRAW
from gpubuf_kernels.ledger.cursors_twin import episode_at, public
from gpubuf_kernels.ledger.queue_twin import exponent_of, start_of, ticket_of, tickets_of
from gpubuf_kernels.plan.plan_twin import Spent, spend
from gpubuf_kernels.plan.tally_twin import pick, search, tally, tally_bytes, tally_starts, total_of
from gpubuf_kernels.select.draws import DrawByEpisode, DrawFresh, DrawRecent

NONE = 1 << 62


def _by_episode(given, call, work, first, stop):
    queue, leaders, random = given[0][0]
    cursors, envs = queue.cursors, queue.cursors.envs
    for env in range(envs):
        begin, end = tickets_of(queue, env)
        remnant = begin < end and ticket_of(leaders, start_of(queue, begin)) < 0
        low = leaders.begin[env] - remnant * envs
        tally(work, envs, env, low, (leaders.end[env] - low) // envs)
    if not total_of(work, envs):
        return NOTHING_TO_DRAW
    for row in range(first, stop):
        leader = pick(work, envs, random_bits(random, row))
        env = leader % envs
        ticket, after = tickets_of(queue, env)
        if leader >= leaders.begin[env]:
            ticket = ticket_of(queue, start_of(leaders, leader))
        end = episode_at(cursors, start_of(queue, ticket) % cursors.capacity)[1] + envs
        if not address_of(queue.ids):
            after = min(end, after)
        elif end < queue.decided[env]:
            after = queue.tickets[end % cursors.capacity]
        ticket += random_bits(random, call[0] + row) % ((after - ticket) // envs) * envs
        ints(call[1])[row] = public(cursors, start_of(queue, ticket))
    return 0


def draw_by_episode(struct: DrawByEpisode) -> Program:
    stages = [(_by_episode, struct), (spend, Spent(struct.random, 2))]
    return Program(stages, work=tally_bytes(struct.queue.cursors.envs))


def _recent(given, call, work, first, stop):
    queue, random = given[0][0]
    envs, capacity = queue.cursors.envs, queue.cursors.capacity
    alive, weights, peak = floats(work), floats(work + 8 * envs), -math.inf
    shares = work + 16 * envs
    for env in range(envs):
        begin, end, weights[env] = queue.begin[env], queue.end[env], -math.inf
        if begin < end:
            total = queue.mass[(end - envs) % capacity]
            oldest_alone = math.exp(exponent_of(queue, start_of(queue, begin)) - total)
            alive[env] = 1 - math.exp(queue.mass[begin % capacity] - total) + oldest_alone
            newest = exponent_of(queue, queue.cursors.head[env])
            weights[env] = total + math.log(alive[env]) - newest
            peak = max(peak, weights[env])
    if peak == -math.inf:
        return NOTHING_TO_DRAW
    for env in range(envs):
        tally(shares, envs, env, 0, int(math.exp(weights[env] - peak) * (2.0**48 / envs)))
    for row in range(first, stop):
        share = int(random_bits(random, row) * UNIT * total_of(shares, envs))
        env = search(shares, envs, share, 0)[0]
        low, high = queue.begin[env], queue.end[env] - envs
        target = math.log(1 - random_bits(random, call[0] + row) * UNIT * alive[env])
        target += queue.mass[high % capacity]
        while low < high:
            middle = low + (high - low) // (2 * envs) * envs
            below = queue.mass[middle % capacity] < target
            low, high = (middle + envs, high) if below else (low, middle)
        ints(call[1])[row] = public(queue.cursors, start_of(queue, low))
    return 0


def draw_recent(struct: DrawRecent) -> Program:
    envs = struct.queue.cursors.envs
    stages = [(_recent, struct), (spend, Spent(struct.random, 2))]
    return Program(stages, work=16 * envs + tally_bytes(envs))


@helper
def _waiting(fresh, env):
    """An env's oldest start that was not yet taken."""
    fresh.mark[env] = max(fresh.mark[env], fresh.begin[env])
    return start_of(fresh, fresh.mark[env]) if fresh.mark[env] < fresh.end[env] else NONE


def _fresh(given, call, work, first, stop):
    """A tournament among the envs: entry i holds the lesser of entries 2i and 2i + 1."""
    queue, fresh, random = given[0][0]
    envs = queue.cursors.envs
    oldest = ints(work + 8 * (2 * envs + 1))
    for entry in range(2 * envs - 1, 0, -1):
        if entry < envs:
            oldest[entry] = min(oldest[2 * entry], oldest[2 * entry + 1])
        else:
            oldest[entry] = _waiting(fresh, entry - envs)
    for row in range(first, stop):
        id = oldest[1]
        if id == NONE:
            id = start_of(queue, pick(work, envs, random_bits(random, row)))
        else:
            entry = envs + id % envs
            fresh.mark[entry - envs] += envs
            oldest[entry] = _waiting(fresh, entry - envs)
            while entry > 1:
                entry //= 2
                oldest[entry] = min(oldest[2 * entry], oldest[2 * entry + 1])
        ints(call[1])[row] = public(queue.cursors, id)
    return 0


def draw_fresh(struct: DrawFresh) -> Program:
    envs = struct.queue.cursors.envs
    stages = [(tally_starts, struct.queue), (_fresh, struct), (spend, Spent(struct.random, 1))]
    return Program(stages, work=tally_bytes(envs) + 16 * envs)
