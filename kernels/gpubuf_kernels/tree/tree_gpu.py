"""The tree in Triton. A change has a phase for each level, so sums never mix old and new."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import (
    USED,
    advance,
    exact,
    finish,
    ints,
    items,
    numbers,
    pointer,
    power,
    random_fractions,
    take_turn,
    wait_for,
)
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.core.structs import power_of_two
from gpubuf_kernels.ledger.cursors_gpu import live
from gpubuf_kernels.ledger.queue_gpu import MOST_PROGRAMS, deliver, ticket_of, tickets_of
from gpubuf_kernels.tree import tree as structs

FANOUT, FRESH = tl.constexpr(structs.FANOUT), tl.constexpr(structs.FRESH)
BETA, RAREST = tl.constexpr(structs.BETA), tl.constexpr(structs.RAREST)
LEAST = tl.constexpr(structs.LEAST)
LEAVES = tl.constexpr(64)  # that a program changes at a time
DRAWS = tl.constexpr(16)  # of a program
CLAIM = tl.constexpr(0x7FF8 << 48)  # above the bits of every weight
LARGEST = tl.constexpr(0x7FF << 52)  # the bits of infinity


@triton.jit
def _level(at, level, T: tl.constexpr):
    return at[T.nodes] + tl.load(at[T.levels] + level)


@triton.jit
def _refresh(at, leaf, mask, level, T: tl.constexpr):
    """Sum the leaves' ancestors above `level` anew. Adding differences instead would drift."""
    parent = leaf >> 5 * (level + 1)
    children = _level(at, level, T) + parent[:, None] * FANOUT
    sums = tl.sum(tl.load(children + tl.arange(0, FANOUT)[None, :], mask[:, None], 0.0), 1)
    tl.store(_level(at, level + 1, T) + parent, sums, mask)


class _Following(NamedTuple):
    tree: structs.Tree
    lanes: int  # envs in a tile
    groups: int


@triton.jit
def _follow(at, call, work, C: tl.constexpr):
    """The phases are the leaves, each level, and the cursors."""
    T: tl.constexpr = C.tree
    ENVS: tl.constexpr = T.queue.cursors.envs
    turn, capacity = take_turn(at), at[T.queue.cursors.capacity]
    width = (tl.num_programs(0) - C.groups) // (T.depth + 1)
    phase = turn // width
    wait_for(at, phase * width)
    env = turn % C.groups * C.lanes + tl.arange(0, LEAVES) % C.lanes
    real = env < ENVS
    begin, end = tickets_of(at, env, real, T.queue)
    if phase <= T.depth:
        # An env's changes are the tickets that left, and then those that came. One more stands for
        # a start that was withdrawn.
        left = tl.maximum(tl.load(at[T.begin] + env, real, 0), end - capacity)
        entered = tl.maximum(tl.load(at[T.queue.mark] + env, real, 0), begin)
        gone = tl.maximum(begin - left, 0)
        changes = gone + end - entered
        if T.queue.rule.acts > 0:
            changes += tl.where(real & (end - begin < capacity), ENVS, 0)
        change = items(turn % width // C.groups, LEAVES) // C.lanes * ENVS
        while tl.max(changes - change) > 0:
            ticket = tl.where(change < gone, left + change, entered + change - gone)
            if phase == 0:
                valid = (ticket >= begin) & (ticket < end)
                weight = tl.where(valid, tl.load(at[T.settings] + FRESH), 0.0)
                tl.store(at[T.nodes] + ticket % capacity, weight, change < changes)
            else:
                _refresh(at, ticket % capacity, change < changes, phase - 1, T)
            change += (width // C.groups).to(tl.int64) * (LEAVES // C.lanes * ENVS)
    else:
        tl.store(at[T.begin] + env, begin, real)
        tl.store(at[T.queue.mark] + env, end, real)
    finish(at)


def tree(struct: structs.Tree) -> Kernel:
    lanes = min(power_of_two(struct.queue.cursors.envs), LEAVES.value // 2)
    groups = -(-struct.queue.cursors.envs // lanes)

    def sizes(gained: int) -> tuple[int, int]:
        parts = max(1, min(-(-2 * gained * lanes // LEAVES.value), MOST_PROGRAMS // groups))
        return groups * (parts * (struct.depth + 1) + 1), 0

    return Kernel(_follow, _Following(struct, lanes, groups), sizes)


@triton.jit
def _leaves_of(at, address, row, present, T: tl.constexpr):
    """For public ids. Those that are not valid starts get -1."""
    ids = live(at, tl.load(ints(address) + row, present, -1), T.queue.cursors)
    ticket = ticket_of(at, ids, T.queue)
    return tl.where(ticket < 0, -1, ticket % at[T.queue.cursors.capacity])


@triton.jit
def _assign(at, call, work, A: tl.constexpr):
    """Each row claims its leaf with its own number, and the highest writes. The levels follow."""
    T: tl.constexpr = A.tree
    turn, width = take_turn(at), tl.num_programs(0) // (T.depth + 2)
    phase, row = turn // width, items(turn % width, LEAVES)
    present = row < call[0]
    leaf = _leaves_of(at, call[1], row, present, T)
    wait_for(at, phase * width)
    if phase == 0:
        tl.atomic_max(ints(at[T.nodes]) + leaf, row + CLAIM, leaf >= 0, "relaxed")
    elif phase == 1:
        value = numbers(call[2], row, present, 1.0, A.values)
        weight, valid = value, value > 0
        if A.priorities:
            weight, valid = tl.maximum(value, exact(A.eps)), value >= 0
            if A.alpha != 1.0:
                weight = power(weight, exact(A.alpha))
        valid &= (value + weight).to(tl.int64, bitcast=True) < LARGEST
        tl.device_assert(
            valid, "gpubuf: a priority is negative or not finite, or a weight not positive"
        )
        won = tl.load(ints(at[T.nodes]) + leaf, leaf >= 0, 0) == row + CLAIM
        tl.debug_barrier()  # every thread that holds a row has seen its claim
        tl.store(at[T.nodes] + leaf, weight, won)
        if A.priorities:
            highest = tl.max(tl.where(won, weight, 0.0)).to(tl.int64, bitcast=True)
            tl.atomic_max(ints(at[T.settings]) + FRESH, highest, sem="relaxed")
    else:
        _refresh(at, leaf, leaf >= 0, phase - 2, T)
    finish(at)


def assign(struct: structs.Assign) -> Kernel:
    def sizes(count: int) -> tuple[int, int]:
        return -(-count // LEAVES.value) * (struct.tree.depth + 2), 0

    return Kernel(_assign, struct, sizes, asserts=True)


@triton.jit
def _draw(at, call, row, D: tl.constexpr):
    T: tl.constexpr = D.tree
    L: tl.constexpr = T.queue.cursors
    root = tl.load(_level(at, T.depth, T))
    tl.device_assert(root > 0, "gpubuf: there is nothing to draw")
    child, node = tl.arange(0, FANOUT)[None, :], tl.zeros_like(row)
    for level in tl.static_range(T.depth - 1, -1, -1):
        weights = tl.load(_level(at, level, T) + node[:, None] * FANOUT + child)
        target = random_fractions(at[D.random], level * call[0] + row) * tl.sum(weights, 1)
        # A parallel scan rounds each sum its own way, so it could land on a weight of 0.
        past = (tl.cumsum(weights, 1) > target[:, None]) & (weights > 0)
        final = tl.max(tl.where(weights > 0, child, 0), 1)
        node = node * FANOUT + tl.minimum(tl.min(tl.where(past, child, FANOUT), 1), final)
    begin, _ = tickets_of(at, node % L.envs, row >= 0, T.queue)
    ticket = begin + (node - begin % at[L.capacity] + at[L.capacity]) % at[L.capacity]
    deliver(at, call, row, ticket, T.queue)
    return node


@triton.jit
def _descend(at, call, work, D: tl.constexpr):
    """The phases are the draws and the importance weights. LEAST holds `LARGEST - bits`."""
    T: tl.constexpr = D.tree
    turn, width = take_turn(at), tl.cdiv(call[0], DRAWS)
    least, masses = ints(at[T.settings]) + LEAST, pointer(work, tl.float64)
    row = items(turn % width, DRAWS)
    present = row < call[0]
    if turn < width:
        if D.random is None:
            leaf = tl.maximum(_leaves_of(at, call[1], row, present, T), 0)
        else:
            leaf = _draw(at, call, row, D)
        if D.weighs:
            mass = tl.load(at[T.nodes] + leaf)
            tl.store(masses + row, mass, present)
            bits = tl.where(present, mass.to(tl.int64, bitcast=True), LARGEST)
            tl.atomic_max(least, -tl.min(bits) + LARGEST, sem="relaxed")
    elif D.weighs:
        wait_for(at, width)
        rarest = (-tl.load(least) + LARGEST).to(tl.float64, bitcast=True)
        # A ratio that underflows would make NaN of an exponent of 0.
        ratio = tl.maximum(rarest / tl.load(masses + row, present, 1.0), exact(5e-324))
        weight = power(ratio, tl.load(at[T.settings] + BETA))
        tl.store(pointer(call[2], tl.float32) + row, weight, present)
        root = tl.load(_level(at, T.depth, T))
        tl.store(at[T.settings] + RAREST, rarest / root)
    if finish(at):
        tl.store(least, 0)
        if D.random is not None:
            advance(at[D.random] + USED, T.depth * call[0])


def descend(struct: structs.Descend) -> Kernel:
    def sizes(count: int) -> tuple[int, int]:
        return -(-count // DRAWS.value) * (1 + struct.weighs), 8 * count * struct.weighs

    return Kernel(_descend, struct, sizes, asserts=True)
