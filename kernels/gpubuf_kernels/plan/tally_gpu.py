"""Drawing uniformly from ranges of tickets, one for each env.

A tally is int64 memory: each env's first ticket [E], the running sums of the ranges' sizes within
groups of envs [E], and each group's least size. One program tallies one group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import items
from gpubuf_kernels.core.structs import power_of_two
from gpubuf_kernels.ledger.queue_gpu import tickets_of

NONE = tl.constexpr(1 << 62)


class Tally(NamedTuple):
    envs: int
    lanes: int  # envs in a group
    depth: int  # its logarithm
    groups: int
    group_lanes: int  # `groups`, rounded up to a power of two
    words: int  # of memory

    @classmethod
    def of(cls, envs: int) -> "Tally":
        lanes = min(max(2, power_of_two(envs)), 512)
        groups = -(-envs // lanes)
        depth = lanes.bit_length() - 1
        return cls(envs, lanes, depth, groups, max(2, power_of_two(groups)), 2 * envs + groups)


@triton.jit
def tally(memory, group, begin, size, T: tl.constexpr):
    """Note a group's ranges, which hold `size` tickets from `begin` on."""
    env = items(group, T.lanes)
    real = env < T.envs
    tl.store(memory + env, begin, real)
    tl.store(memory + T.envs + env, tl.cumsum(tl.where(real, size, 0), 0), real)
    tl.store(memory + 2 * T.envs + group, tl.min(tl.where(real, size, NONE)))


@triton.jit
def tally_starts(at, memory, group, Q: tl.constexpr, T: tl.constexpr):
    env = items(group, T.lanes)
    begin, end = tickets_of(at, env, env < T.envs, Q)
    tally(memory, group, begin, (end - begin) // T.envs, T)


@triton.jit
def _group_sums(memory, T: tl.constexpr):
    group = tl.arange(0, T.group_lanes)
    last = tl.minimum((group + 1) * T.lanes, T.envs) - 1
    return tl.load(memory + T.envs + last, group < T.groups, 0), last


@triton.jit
def total_of(memory, T: tl.constexpr):
    sums, _ = _group_sums(memory, T)
    total = tl.sum(sums)
    tl.device_assert(total > 0, "gpubuf: there is nothing to draw")
    return tl.maximum(total, 1)


@triton.jit
def search(memory, picks, spent, T: tl.constexpr):
    """The env that holds each pick, and its place there, if all sizes are less by `spent`."""
    env = tl.zeros_like(picks)
    if T.groups > 1:
        sums, last = _group_sums(memory, T)
        through = tl.cumsum(sums, 0) - (last + 1) * spent
        passed = (through[None, :] <= picks[:, None]) & (last[None, :] < T.envs - 1)
        env = tl.sum(passed.to(tl.int64), 1) * T.lanes
        picks -= tl.max(tl.where(passed, through[None, :], 0), 1)
    first, place = env, picks
    for level in tl.static_range(T.depth):
        probe = env + (T.lanes >> (level + 1))
        before = (
            tl.load(memory + T.envs + probe - 1, probe < T.envs, NONE) - (probe - first) * spent
        )
        env = tl.where(before <= picks, probe, env)
        place = tl.where(before <= picks, picks - before, place)
    return env, place


@triton.jit
def pick(memory, bits, T: tl.constexpr):
    """A ticket for each random number, all being equally likely."""
    picks = bits % total_of(memory, T)
    if T.envs == 1:
        ticket = tl.load(memory) + picks
    else:
        # The tickets that every env can match are dealt round by round, with no search.
        group = tl.arange(0, T.group_lanes)
        least = tl.min(tl.load(memory + 2 * T.envs + group, group < T.groups, NONE))
        env, place = picks % T.envs, picks // T.envs
        if tl.max(place) >= least:
            owner, beyond = search(memory, tl.maximum(picks - least * T.envs, 0), least, T)
            env = tl.where(place < least, env, owner)
            place = tl.where(place < least, place, least + beyond)
        ticket = tl.load(memory + env) + place * T.envs
    return ticket
