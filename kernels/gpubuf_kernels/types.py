"""The arguments that kernels and their twins share.

The tuples of plain numbers are compile-time constants to Triton.
"""

from typing import Any, NamedTuple

import numpy as np

from gpubuf_kernels.arrays import Array

FANOUT = 32
"""Children of a node in a weight tree: one warp reads them in one access."""

NO_WRAP = 1 << 62
"""The `capacity` of a source that is indexed by row rather than by id."""


class Form(NamedTuple):
    """How a gather turns stored rows into an output `[outer, B, inner, stack * width]`."""

    capacity: int  # rows in the source, or more if ids are below their number
    width: int  # elements in a row
    outer: int = 1
    inner: int = 1
    stack: int = 1  # rows joined into each output row
    padded: bool = False  # whether ids may be -1, which gives zeros
    channels: int = 0  # planes in a row, if it is a frame
    interleave: bool = False  # whether the planes become the last axis
    divisor: float = 0.0  # unless 0, bytes become `byte / divisor + shift`
    shift: float = 0.0


class Member(NamedTuple):
    """On the CPU, a field that shares a ring of records with others."""

    records: np.ndarray  # [capacity] of raw bytes
    layout: np.dtype  # a record's fields, each as raw bytes
    key: str  # this one's name there
    rows: np.ndarray  # [capacity]: a strided view of it


Read = tuple[Any, Array, Array, Form]
"""Rows, a member or an archive; ids `[outer, B, inner, stack]`; a contiguous output; its form."""

Write = tuple[Array, Array]
"""Ring `[capacity, ...]` and values `[L, n, ...]`."""


class Placement(NamedTuple):
    """Where B gathered rows go in an output that has `total`."""

    total: int
    offset: int = 0  # they lie together from here on...
    rows: Array = None  # ...unless this int64 [B] spreads them

    def select(self, batch: int) -> Any:
        """The index that selects those rows."""
        return slice(self.offset, self.offset + batch) if self.rows is None else self.rows


class Cursors(NamedTuple):
    """Which steps are alive, and which episode each belongs to. All but the last two are [E]."""

    head: Array  # the id that the next step gets
    oldest: Array  # the oldest live id
    closed: Array  # whether a boundary follows the newest step
    episode: Array  # the newest episode, numbered as steps are: it grows by E
    episode_of: Array  # [capacity]: a step's row in `bounds`; None without episodes
    bounds: Array  # [capacity, 2]: an episode's first id, and the id after its last stored step


class Rule(NamedTuple):
    """Which steps are valid starts. All distances count steps."""

    length: int = 1  # steps that must be stored from the start on, unless its episode closes first
    crosses: bool = False  # boundaries do not matter: neither closing nor `span` applies
    span: int = 1  # steps that must lie in the start's episode, itself included
    ends: bool = False  # a terminated step is valid whatever `span` says
    closed_only: bool = False
    firsts_only: bool = False  # only an episode's first step
    back: int = 0  # earlier steps of the episode that must be alive
    stride: int = 1
    period: int = 0  # unless 0, keep one start in each run of this many steps...
    anchored: bool = False  # ...counted from the episode's first step, not the env's
    rate: float = 0.0  # unless 0, sum `exp(rate * step number)` along the queue


class Queue(NamedTuple):
    """Each env's valid starts in order. The k-th of env e holds the ticket `k * E + e`."""

    decided: Array  # [E]: the first id not yet judged
    begin: Array  # [E]: the ticket of the oldest valid start
    end: Array  # [E]: the ticket that the next one gets
    ids: Array  # [capacity], by ticket
    tickets: Array  # [capacity], by id: the ticket of the first valid start from there on
    mass: Array  # [capacity], by ticket: the log of the running sum; None without `Rule.rate`


class Tree(NamedTuple):
    """Weights at the leaves; above them, each node holds the sum of its FANOUT children."""

    nodes: Array  # float64; each level is padded with zeros to a multiple of FANOUT
    levels: tuple[int, ...]  # where each level begins: the leaves first, the root last
    capacity: int  # leaves in use


class Stream:
    """Counter-based random numbers: number i is a hash of the key and i, on any device."""

    def __init__(self, state: Array) -> None:
        self.state = state  # int64 [2]: the key, and how many numbers have been used
        self.pool: Array = ()  # twins hash ahead...
        self.pool_start = 0  # ...from this count on


# SplitMix64's increment and multipliers, as signed integers.
GOLDEN, MIX_1, MIX_2 = (
    word - (1 << 64) for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
RANDOM_BITS = 53
"""Bits in a random number: as many as a float64 holds exactly."""
