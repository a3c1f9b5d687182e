"""Drawing in proportion to weights."""

import torch

from gpubuf_kernels.arrays import Array, arrays_of
from gpubuf_kernels.twin.ledger import spans
from gpubuf_kernels.types import FANOUT, RANDOM_BITS, Tree


def tree_set(tree: Tree, leaves: Array, weights: Array, mask: Array = None) -> None:
    """Give distinct leaves [n] new float64 weights [n], where `mask` is true."""
    if mask is not None:
        leaves, weights = leaves[mask], weights[mask]
    tree.nodes[leaves] = weights
    _refresh(tree, leaves)


def tree_follow(tree: Tree, seen: Array, begin: Array, end: Array, fresh: Array) -> None:
    """Track the envs' ranges of tickets, each of which owns the leaf `ticket % capacity`.

    `seen` [2, E] holds the previous `begin` and `end`, and is updated. Tickets that entered since
    then get the weight `fresh[0]`, and those that left get 0.
    """
    xp = arrays_of(begin)
    left = xp.maximum(seen[0], end - tree.capacity), begin, 0.0
    entered = xp.maximum(seen[1], begin), end, fresh
    changed = []
    for low, high, weight in (left, entered):
        one_each = xp.extremes(high - low) == (len(low), len(low))
        for tickets in [low] if one_each else (ids[inside] for _, ids, inside in spans(low, high)):
            changed.append(tickets % tree.capacity)
            tree.nodes[changed[-1]] = weight
    if changed:
        _refresh(tree, xp.concatenate(changed))
    seen[0], seen[1] = begin, end


def _refresh(tree: Tree, changed: Array) -> None:
    """Recompute ancestors from their children. Adding differences instead would drift."""
    xp = arrays_of(changed)
    for below, above in zip(tree.levels, tree.levels[1:], strict=False):
        children = tree.nodes[below:above].reshape(-1, FANOUT)
        if len(changed) >= len(children):
            tree.nodes[above : above + len(children)] = xp.row_sums(children)
        else:
            changed = changed // FANOUT
            tree.nodes[above:][changed] = xp.row_sums(xp.take(children, changed))


def tree_draw(tree: Tree, bits: Array) -> Array:
    """Leaves [n], in proportion to their weights, from random integers [levels - 1, n].

    Each level has a number of its own, so a small weight is never lost beside a large one.
    """
    xp = arrays_of(bits)
    fractions = xp.cast(bits, torch.float64) * 2.0**-RANDOM_BITS
    top = tree.nodes[tree.levels[-2] : tree.levels[-1]].cumsum(0)
    if not top[-1] > 0:
        raise IndexError("there is nothing to draw: every weight is zero")
    nodes = xp.search(top, fractions[-1] * top[-1])
    for level in reversed(range(len(bits) - 1)):
        children = tree.nodes[tree.levels[level] : tree.levels[level + 1]].reshape(-1, FANOUT)
        sums = xp.row_cumsums(xp.take(children, nodes))
        # The target lies below the last sum, and a child of weight 0 repeats the sum before it.
        nodes = nodes * FANOUT + xp.first_true(sums > (fractions[level] * sums[:, -1])[:, None])
    return nodes
