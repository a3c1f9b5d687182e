"""The steps at which a sampler's rows may start."""

from typing import NamedTuple

from gpubuf_kernels.core.structs import Floats, Ints, Size
from gpubuf_kernels.ledger.cursors import Cursors


class Rule(NamedTuple):
    """Which steps are valid starts. All distances count steps."""

    length: int = 1  # steps that must be stored from the start on, unless its episode closes first
    crosses: bool = False  # boundaries do not matter: neither closing nor `span` applies
    span: int = 1  # steps that must lie in the start's episode, itself included
    acts: int = 0  # how many of them must have an action, which a final observation has not
    ends: bool = False  # a terminated step is valid whatever `span` says
    closed_only: bool = False
    firsts_only: bool = False  # only an episode's first step
    lead: int = 0  # earlier steps that must lie in the start's episode
    back: int = 0  # earlier steps of the episode that must be alive
    stride: int = 1
    period: int = 0  # unless 0, keep one start in each run of this many steps...
    anchored: bool = False  # ...counted from the episode's first step, not the env's
    rate: float = 0.0  # unless 0, sum `exp(rate * step number)` along the queue


class Queue(NamedTuple):
    """Each env's valid starts in order. The k-th of env e holds the *ticket* `k * E + e`.

    Plain windows need none of the tensors but `mark`: their starts are a range of ids, which serve
    as their own tickets.

    As a kernel, it catches up: it drops the starts that are gone, and judges the new steps. Its one
    word is a guess at how many steps an env has gained, which only sets how the work is shared.
    """

    cursors: Cursors
    rule: Rule
    mark: Ints  # [E]: a ticket that a selector keeps; it moves back if a start is withdrawn
    subset: Ints | None = None  # ascending: the first ids of the only episodes that count
    subset_size: Size = 0
    decided: Ints | None = None  # [E]: the first id not yet judged
    begin: Ints | None = None  # [E]: the ticket of the oldest valid start
    end: Ints | None = None  # [E]: the ticket that the next one gets
    ids: Ints | None = None  # [capacity], by ticket
    tickets: Ints | None = None  # [capacity], by id: that of the first valid start from there on
    mass: Floats | None = None  # [capacity], by ticket: the log of the running sum


class Locate(NamedTuple):
    """The tickets of public ids, or -1 for those that are not valid starts.

    Words: the count, the address of the ids, and that of the result.
    """

    queue: Queue
