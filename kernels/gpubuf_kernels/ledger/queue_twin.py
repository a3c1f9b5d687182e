"""The twins of `queue_gpu`."""

import numpy as np

from gpubuf_kernels.core.basics_twin import address_of, helper, ints, is_set
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.ledger.cursors_twin import episode_at, last_action, live
from gpubuf_kernels.ledger.queue import Locate, Queue


@helper
def tickets_of(queue, env):
    if address_of(queue.ids):
        return queue.begin[env], queue.end[env]
    cursors = queue.cursors
    begin = cursors.oldest[env]
    return begin, max(cursors.head[env] - (queue.rule.length - 1) * cursors.envs, begin)


@helper
def start_of(queue, ticket):
    return queue.ids[ticket % queue.cursors.capacity] if address_of(queue.ids) else ticket


@helper
def ticket_of(queue, id):
    if id < 0:
        return -1
    ticket = queue.tickets[id % queue.cursors.capacity] if address_of(queue.ids) else id
    begin, end = tickets_of(queue, id % queue.cursors.envs)
    return ticket if begin <= ticket < end and start_of(queue, ticket) == id else -1


def _locate(given, call, work, first, stop):
    queue = given[0][0]
    for row in range(first, stop):
        ints(call[2])[row] = ticket_of(queue, live(queue.cursors, ints(call[1])[row]))
    return 0


def locate(struct: Locate) -> Program:
    return Program([(_locate, struct.queue)])


@helper
def _judgeable(cursors, rule, env):
    head, low = cursors.head[env], cursors.oldest[env]
    if rule.back and low < head:
        first, last = episode_at(cursors, low % cursors.capacity)
        if first < low:
            low = min(low + rule.back * cursors.envs, last + cursors.envs)
    high = head - (rule.length - 1) * cursors.envs
    if not rule.crosses:
        settled = head
        if not cursors.closed[env]:
            settled = cursors.bounds[2 * (cursors.episode[env] % cursors.capacity)]
        high = settled if rule.closed_only else max(high, settled)
    return low, high


@helper
def _listed(ascending, size, wanted):
    place = 0
    while size > 1:
        half = size // 2
        place += half if ascending[place + half] <= wanted else 0
        size -= half
    return ascending[place] == wanted


@helper
def _valid(queue, id, row):
    cursors, rule = queue.cursors, queue.rule
    envs, anchor = cursors.envs, cursors.origin
    if rule.stride > 1 and (id - anchor) // envs % rule.stride:
        return False
    if address_of(cursors.bounds):
        first, last = episode_at(cursors, row)
        fits = id + (rule.span - 1) * envs <= last
        if not (fits or (rule.ends and is_set(cursors.terminated, row))):
            return False
        if id - rule.lead * envs < first or (rule.firsts_only and id != first):
            return False
        if rule.acts and id + (rule.acts - 1) * envs > last_action(cursors, last):
            return False
        if queue.subset_size and not _listed(queue.subset, queue.subset_size, first):
            return False
        if rule.anchored:
            anchor = first
    return not rule.period or (id - anchor) // envs % rule.period < rule.stride


@helper
def exponent_of(queue, id):
    return (id - queue.cursors.origin) // queue.cursors.envs * queue.rule.rate


def _catch_up(given, call, work, first, stop):
    queue = given[0][0]
    cursors, rule = queue.cursors, queue.rule
    envs, capacity = cursors.envs, cursors.capacity
    for env in range(envs):
        low, high = _judgeable(cursors, rule, env)
        decided, end = queue.decided[env], queue.end[env]
        queue.begin[env] = queue.tickets[low % capacity] if low < decided else end
        if rule.acts and low < decided:
            row = (decided - envs) % capacity
            if queue.tickets[row] < end and not _valid(queue, decided - envs, row):
                end -= envs
                queue.mark[env] = min(queue.mark[env], end)
        id = max(low, decided)
        while id < high:
            row = id % capacity
            queue.tickets[row] = end
            if _valid(queue, id, row):
                queue.ids[end % capacity] = id
                if rule.rate:
                    before = queue.mass[(end - envs) % capacity]
                    queue.mass[end % capacity] = np.logaddexp(exponent_of(queue, id), before)
                end += envs
            id += envs
        queue.decided[env], queue.end[env] = id, end
    return 0


def queue(struct: Queue) -> Program:
    return Program([(_catch_up, struct)])
