"""The plan draws starts, sums rewards, and works out every id that the gather needs.

It leaves its results in scratch memory, as arrays with one row for each row of the batch. A member
called a *place* says where one lies, in bytes for each row; -1 means that it is not wanted.
"""

from typing import NamedTuple

import torch

from gpubuf_kernels.core.structs import Flag, Floats, Ints, Numbers
from gpubuf_kernels.ledger.queue import Queue

STARTS = 0
"""The place of the starts, int64 [B]."""

PADDING, SKIPPED = -1, -2
"""Rows for which the gather writes zeros, and nothing."""

GAMMA, N_STEP = range(2)


class View(NamedTuple):
    """Steps at offsets from each row's anchor, as int64 [B, steps, stack].

    Windows, lags, stacks, next steps and clips are all views.
    """

    anchor: int = STARTS  # the place of the anchors
    steps: int = 1
    shift: int = 0  # offset k is `shift + k * stride`...
    stride: int = 1
    offsets: Ints | None = None  # ...unless these [steps] are given
    bounded: bool = False  # an offset beyond the anchor's episode gives the nearest step in it...
    zeros: bool = False  # ...or PADDING
    acts: bool = False  # the episode ends before its final observation
    lag: bool = False  # each is the step before, or PADDING at an episode's first step
    stack: int = 1  # each comes after this many less one earlier steps, the first one repeated
    chooser: int = -1  # the place of a bool [B]: rows where it is not `chosen` are SKIPPED
    chosen: bool = False
    # Steps are given as their rows in the rings, unless one of these three says otherwise.
    ids: bool = False
    public: bool = False
    mask: bool = False  # bool [B, steps]: whether the offset lies in the episode
    place: int = -1


class Noise(NamedTuple):
    """Random integers [B, steps], from which the gather takes the corners of crops."""

    salt: int
    steps: int
    place: int


class Goals(NamedTuple):
    """Hindsight's choice of rows, and of a step for each whose achieved goal becomes its goal."""

    threshold: int  # a row is relabelled if its random number is below this
    final: bool  # the episode's last step...
    future: bool  # ...a later one...
    anywhere: bool  # ...any live one, or else any live one of the episode
    number: int  # the first of its two blocks of random numbers
    relabelled: int  # places
    goal: int


class Sums(NamedTuple):
    """Discounted rewards over n steps, and the steps that follow a start."""

    settings: Floats  # GAMMA and N_STEP, which may change between the replays of a graph
    reward: Numbers
    width: int  # values in a step's reward
    discount: Numbers
    dtype: torch.dtype  # of the sums
    lookahead: int
    number: int  # the block of random numbers for the lookahead
    total: int  # places
    factor: int
    terminated: int
    next: int
    future: int
    future_offset: int
    final: int
    final_total: int
    final_factor: int
    # In relabelled rows these [n, B] replace the stored values. Words give their addresses.
    relabelled: int = -1  # a place
    scores: Numbers | None = None
    ends: Flag | None = None


class Plan(NamedTuple):
    """Words: the rows, scratch, the given starts' public ids, and the scores and ends of `Sums`."""

    queue: Queue
    random: Ints
    given: bool  # whether the starts are given, and only checked
    views: tuple[View, ...]
    noises: tuple[Noise, ...]
    numbers: int  # blocks of B random numbers that it uses up
    goals: Goals | None = None
    sums: Sums | None = None


class RandomNumbers(NamedTuple):
    """The next random integers below 2^53. Words: their count and their address."""

    random: Ints
