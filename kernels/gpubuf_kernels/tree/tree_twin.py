"""The twins of `tree_gpu`. They go level by level, so that many rows wait for memory at once."""

import math

from llvmlite import ir
from numba import types

from gpubuf_kernels.core.basics_twin import (
    I32,
    LINE,
    UNIT,
    address_of,
    at,
    float32s,
    floats,
    helper,
    ints,
    number_at,
    prefetch,
    primitive,
    random_bits,
)
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.core.structs import NOT_FINITE, NOTHING_TO_DRAW
from gpubuf_kernels.ledger.cursors_twin import live, public
from gpubuf_kernels.ledger.queue_twin import start_of, ticket_of, tickets_of
from gpubuf_kernels.plan.plan_twin import Spent, spend
from gpubuf_kernels.tree.tree import BETA, FANOUT, FRESH, RAREST, Assign, Descend, Tree


@primitive(types.float64(types.int64))
def _sum_of(builder, children):
    """Pairwise, which is the same on every CPU and takes five steps where a loop takes 32."""
    sums = builder.load(at(builder, children, ir.VectorType(ir.DoubleType(), FANOUT)), align=8)
    while (half := sums.type.count // 2) > 0:
        halves = (ir.VectorType(I32, half)(list(range(i, i + half))) for i in (0, half))
        sums = builder.fadd(*(builder.shuffle_vector(sums, sums, order) for order in halves))
    return builder.extract_element(sums, I32(0))


@helper
def _children(tree, level, parent):
    return address_of(tree.nodes) + 8 * (tree.levels[level] + parent * FANOUT)


@helper
def _refresh(tree, level, parent):
    tree.nodes[tree.levels[level + 1] + parent] = _sum_of(_children(tree, level, parent))


@helper
def _weigh(tree, ticket, stop, weight):
    """Give one env's tickets a weight. An ancestor is summed once its last leaf is done."""
    envs, capacity = tree.queue.cursors.envs, tree.queue.cursors.capacity
    while ticket < stop:
        node = ticket % capacity
        tree.nodes[node] = weight
        ticket += envs
        following = node + envs if ticket < stop and node + envs < capacity else -1
        for level in range(tree.depth):
            node, following = node // FANOUT, following // FANOUT
            if node == following:
                break
            _refresh(tree, level, node)


def _follow(given, call, work, first, stop):
    tree = given[0][0]
    queue = tree.queue
    envs, capacity = queue.cursors.envs, queue.cursors.capacity
    for env in range(envs):
        begin, end = tickets_of(queue, env)
        _weigh(tree, max(tree.begin[env], end - capacity), begin, 0.0)
        _weigh(tree, max(queue.mark[env], begin), end, tree.settings[FRESH])
        if queue.rule.acts and end - begin < capacity:  # a start may have been withdrawn
            _weigh(tree, end, end + envs, 0.0)
        tree.begin[env], queue.mark[env] = begin, end
    return 0


def tree(struct: Tree) -> Program:
    return Program([(_follow, struct)])


@helper
def _leaf_of(tree, shown):
    ticket = ticket_of(tree.queue, live(tree.queue.cursors, shown))
    return ticket % tree.queue.cursors.capacity if ticket >= 0 else -1


def _assign(given, call, work, first, count):
    tree, values, priorities, alpha, eps = given[0][0]
    leaves, weights = ints(work), floats(work + 8 * count)
    for row in range(count):
        leaves[row] = _leaf_of(tree, ints(call[1])[row])
    for row in range(count):
        value = number_at(call[2], row, values.dtype)
        weights[row] = max(value, eps) ** alpha if priorities else value
        if not math.isfinite(value + weights[row]) or value < 0 or not (priorities or value):
            return NOT_FINITE
    for row in range(count):
        if leaves[row] >= 0:
            tree.nodes[leaves[row]] = weights[row]
    for row in range(count if priorities else 0):
        if leaves[row] >= 0:
            tree.settings[FRESH] = max(tree.settings[FRESH], tree.nodes[leaves[row]])
    for level in range(tree.depth):
        parents = (tree.levels[level + 1] - tree.levels[level]) // FANOUT
        for parent in range(parents if parents <= count else 0):
            _refresh(tree, level, parent)
        for row in range(count):
            leaves[row] //= FANOUT
            if leaves[row] >= 0 and parents > count:
                _refresh(tree, level, leaves[row])
    return 0


def assign(struct: Assign) -> Program:
    return Program([(_assign, struct)], work_a_row=16)


@helper
def _child(weights, target):
    """The first whose running sum passes the target, or else the last that has any weight."""
    sum, child = 0.0, 0
    for sibling in range(FANOUT):  # with no branch to mispredict, the next rows overlap this one
        sum += weights[sibling]
        child += sum <= target
    while child == FANOUT or not weights[child]:
        child -= 1
    return child


def _draw(given, call, work, first, stop):
    tree, random, _ = given[0][0]
    cursors, nodes = tree.queue.cursors, ints(work)
    if not tree.nodes[tree.levels[tree.depth]] > 0:
        return NOTHING_TO_DRAW
    for row in range(first, stop):
        nodes[row] = 0
    for level in range(tree.depth - 1, -1, -1):
        for row in range(first, stop):
            target = random_bits(random, level * call[0] + row) * UNIT
            target *= tree.nodes[tree.levels[level + 1] + nodes[row]]
            nodes[row] = nodes[row] * FANOUT + _child(
                floats(_children(tree, level, nodes[row])), target
            )
            for line in range(0, 8 * FANOUT if level else 0, LINE):
                prefetch(_children(tree, level - 1, nodes[row]) + line)
    for row in range(first, stop):
        begin = tickets_of(tree.queue, nodes[row] % cursors.envs)[0]
        ticket = begin + (nodes[row] - begin) % cursors.capacity
        ints(call[1])[row] = public(cursors, start_of(tree.queue, ticket))
    return 0


def _find(given, call, work, first, stop):
    tree = given[0][0]
    for row in range(first, stop):
        ints(work)[row] = max(_leaf_of(tree, ints(call[1])[row]), 0)
    return 0


def _importance(given, call, work, first, stop):
    tree, least = given[0][0], math.inf
    for row in range(first, stop):
        least = min(least, tree.nodes[ints(work)[row]])
    for row in range(first, stop):
        float32s(call[2])[row] = (least / tree.nodes[ints(work)[row]]) ** tree.settings[BETA]
    tree.settings[RAREST] = least / tree.nodes[tree.levels[tree.depth]]
    return 0


def descend(struct: Descend) -> Program:
    tail: list[tuple[object, ...]] = [(_importance, struct.tree)] * struct.weighs
    if struct.random is None:
        return Program([(_find, struct.tree)], tail=tail, work_a_row=8)
    tail.append((spend, Spent(struct.random, struct.tree.depth)))
    return Program(body=[(_draw, struct)], tail=tail, cost=1024, work_a_row=8)
