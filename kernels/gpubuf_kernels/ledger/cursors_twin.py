"""The twins of `cursors_gpu`."""

import numpy as np

from gpubuf_kernels.core.basics_twin import bytes_at, helper, ints, is_set, set_flag
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.ledger.cursors import Close, Translate


@helper
def episode_at(cursors, row):
    number = np.int64(np.uint32(cursors.episode_of[row]))
    return cursors.bounds[2 * number], cursors.bounds[2 * number + 1] - cursors.envs


@helper
def is_closed(cursors, last):
    env = last % cursors.envs
    return last + cursors.envs != cursors.head[env] or cursors.closed[env] != 0


@helper
def last_action(cursors, last):
    row = last % cursors.capacity
    acted = is_set(cursors.terminated, row) or is_set(cursors.truncated, row)
    return last - cursors.envs if is_closed(cursors, last) and not acted else last


@helper
def public(cursors, id):
    for era in range(cursors.era_count - 1, -1, -1):
        firsts = era * (cursors.envs + 1)
        if id >= cursors.eras[firsts + id % cursors.envs]:
            return id + cursors.eras[firsts + cursors.envs]
    return id


@helper
def live(cursors, shown):
    env = shown % cursors.envs
    oldest, head = cursors.oldest[env], cursors.head[env]
    for era in range(cursors.era_count - 1, -1, -1):
        firsts = era * (cursors.envs + 1)
        first = max(cursors.eras[firsts + env], oldest)
        id = max(shown, 0) - cursors.eras[firsts + cursors.envs]
        if first <= id < head:
            return id
        head = first
    return shown if oldest <= shown < head else -1


@helper
def show_boundary(cursors, env):
    if cursors.oldest[env] < cursors.head[env]:
        set_flag(cursors.is_last, (cursors.head[env] - cursors.envs) % cursors.capacity, True)


def _close(given, call, work, first, stop):
    cursors = given[0][0]
    for env in range(first, stop):
        if not call[1] or bytes_at(call[1])[env]:
            show_boundary(cursors, env)
            cursors.closed[env] = 1
    return 0


def close(struct: Close) -> Program:
    return Program([(_close, struct.cursors)])


def _translate(given, call, work, first, stop):
    cursors, publishes = given[0][0]
    for row in range(first, stop):
        id = ints(call[1])[row]
        ints(call[2])[row] = public(cursors, id) if publishes else live(cursors, id)
    return 0


def translate(struct: Translate) -> Program:
    return Program([(_translate, struct)])
