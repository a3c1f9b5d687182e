"""Weights at the leaves of a tree in which each node holds the sum of its FANOUT children."""

from typing import NamedTuple

from gpubuf_kernels.core.structs import Floats, Ints, Numbers
from gpubuf_kernels.ledger.queue import Queue

FANOUT = 32
"""One warp reads a node's children in one access."""

FRESH, BETA, RAREST, LEAST, SETTINGS = range(5)
"""The weight of new starts, the exponent of importance weights, a batch's least probability, and a
cell that is 0 between calls."""


class Tree(NamedTuple):
    """The start with ticket t has the leaf `t % capacity`. Leaves up to `queue.mark` are weighed.

    As a kernel, it follows its queue: new starts get the FRESH weight, and those that left get 0.
    Its one word is a guess at how many steps an env has gained, as for the queue.
    """

    queue: Queue
    nodes: Floats  # each level is padded with zeros to a multiple of FANOUT
    levels: Ints  # [depth + 1]: where each begins, the leaves first and the root last
    depth: int
    begin: Ints  # [E]: the queue's, when it was last followed
    settings: Floats


class Assign(NamedTuple):
    """Give valid starts new weights, of which the last for each start wins.

    Words: the count, the address of the public ids, and that of the values.
    """

    tree: Tree
    values: Numbers
    # Priorities become `max(value, eps) ** alpha`, and raise the FRESH weight.
    priorities: bool = False
    alpha: float = 1.0
    eps: float = 0.0


class Descend(NamedTuple):
    """Draw starts in proportion to their weights, and give their float32 importance weights.

    Each level has a random number of its own, so a small weight is never lost beside a large one.
    Words: the count, the address of the public ids, and that of the importance weights.
    """

    tree: Tree
    random: Ints | None  # None if the ids are given
    weighs: bool
