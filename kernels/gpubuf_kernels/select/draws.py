"""Kernels that choose starts. The words of each are a count, and the address of the public ids."""

from typing import NamedTuple

from gpubuf_kernels.core.structs import Ints
from gpubuf_kernels.ledger.queue import Queue


class DrawByEpisode(NamedTuple):
    """An episode uniformly, and then one of its starts."""

    queue: Queue
    leaders: Queue  # the first valid start of each episode
    random: Ints


class DrawRecent(NamedTuple):
    """An env by its share of the weights, and then a start by the running sums in `queue.mass`."""

    queue: Queue
    random: Ints


class DrawFresh(NamedTuple):
    """The oldest starts of `fresh` from its marks on, which move past them. The rest is uniform."""

    queue: Queue
    fresh: Queue
    random: Ints
