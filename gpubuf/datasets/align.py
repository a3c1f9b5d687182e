"""The one place where a file's rows become gpubuf's steps.

A format only describes its rows, as a `Run`. Step t then holds an observation, the action taken
from it and what that produced; an episode's final observation is a step of its own.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gpubuf.datasets.containers.column import Column, Layout, NamedColumns, RowCopy
from gpubuf.fields import AnyField

Steps = dict[str, np.ndarray]

STEP_FLAGS = ("terminated", "truncated", "is_first", "is_last")


@dataclass
class Run:
    """Whole episodes that lie in the same arrays."""

    where: str  # for messages
    lengths: np.ndarray  # rows of observations in each episode
    observations: NamedColumns
    results: NamedColumns  # the action, and the reward and discount where there are any
    extras: NamedColumns  # read only on request
    terminated: np.ndarray | None = None  # bool, as many rows as the action
    truncated: np.ndarray | None = None
    _: KW_ONLY
    # Where an episode's final observation is: its last row; the last row of `successors`, the
    # observations after each action; or lost. With "verbatim", rows are steps already.
    final: Literal["row", "successor", "lost", "verbatim"] = "row"
    successors: NamedColumns = field(default_factory=dict)
    late: Collection[str] = ()  # stored one row later, with the observation that they led to
    backwards: bool = False  # each episode is stored last step first
    # Each episode's first row and the arrays' length, unless the episodes fill them end to end.
    within: tuple[np.ndarray, int] | None = None
    layout: Layout = "HWC"  # of frames whose shape leaves it open
    declared: Mapping[str, AnyField] = field(default_factory=dict)  # fields that need no guess
    left_out: Mapping[str, str] = field(default_factory=dict)  # unreadable observations, and why
    splits: Collection[str] = ()  # those that its episodes belong to
    tasks: Sequence[str] | None = None  # the texts that "task_index" counts

    def __post_init__(self) -> None:
        text = [name for name, column in self.observations.items() if column.is_text]
        self.observations = {name: c for name, c in self.observations.items() if name not in text}
        self.left_out = {**self.left_out, **dict.fromkeys(text, "text, not an array of numbers")}

    @cached_property
    def columns(self) -> NamedColumns:
        usual = self.observations | self.results
        return usual | {name: column for name, column in self.extras.items() if name not in usual}

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths if self.within is None else self.within[0]

    @cached_property
    def rows(self) -> int:
        return int(self.lengths.sum()) if self.within is None else self.within[1]

    @cached_property
    def closing(self) -> np.ndarray:
        """Bool `[episodes]`: whether the last step is a final observation, with no action."""
        if self.final in ("row", "successor"):
            return np.ones(len(self.lengths), bool)
        last_rows = self.starts + self.lengths - 1
        terminated, truncated = (flags_at(f, last_rows) for f in (self.terminated, self.truncated))
        # After a termination a lost observation is the last one again: nothing bootstraps from it.
        return terminated if self.final == "lost" else ~(terminated | truncated)

    @cached_property
    def steps(self) -> np.ndarray:
        """Of each episode, once aligned."""
        return self.lengths + (self.closing if self.final in ("successor", "lost") else 0)


class Unopened(NamedTuple):
    """An episode that the metadata lists. Its files are needed only if it is chosen."""

    open: Callable[[], Run]
    splits: Collection[str] = ()
    number: int | None = None  # by default, its place among the episodes


def flags_at(flags: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    return np.zeros(len(rows), bool) if flags is None else flags[rows]


def align(
    run: Run,
    episodes: np.ndarray,
    times: np.ndarray,
    out: Steps,
    prepare: Callable[[str, Column], Column],
) -> Iterator[list[RowCopy]]:
    """Write the flags of some steps, and plan the copies of each other field.

    Args:
        episodes, times: `[steps]`, each step's episode in the run and its place in that episode.
        out: zeroed arrays `[steps, ...]`, with those of `STEP_FLAGS`.
        prepare: gives a named column the dtype and size that `out` has for it.
    """
    lengths, closing = run.lengths[episodes], run.closing[episodes]
    left = run.steps[episodes] - 1 - times
    held = np.minimum(times, lengths - 1)
    rows = run.starts[episodes] + (lengths - 1 - held if run.backwards else held)
    is_final = (left == 0) & closing
    every = np.arange(len(times))
    acted = every if run.final == "verbatim" else np.flatnonzero(~is_final)

    def result_rows(name: str) -> np.ndarray:
        return rows[acted] + (name in run.late)

    out["is_first"][:], out["is_last"][:] = times == 0, left == 0
    out["terminated"][acted] = flags_at(run.terminated, result_rows("terminated"))
    out["truncated"][acted] = flags_at(run.truncated, result_rows("truncated"))
    # An episode that stops without terminating was cut short, whether or not the file says so.
    out["truncated"] |= (left == closing) & ~out["terminated"]

    for name, array in out.items():
        if name in STEP_FLAGS:
            continue
        column = prepare(name, run.columns[name])
        if name in run.successors:
            finals = np.flatnonzero(is_final)
            yield list(column.copies(rows[acted], array, acted))
            yield list(prepare(name, run.successors[name]).copies(rows[finals], array, finals))
        elif name in run.observations:
            yield list(column.copies(rows, array, every))
        elif name in run.results or name in run.late or not has_final_row(run, column):
            yield list(column.copies(result_rows(name), array, acted))
        else:
            yield list(column.copies(rows + times - held, array, every))


def has_final_row(run: Run, extra: Column) -> bool:
    """Whether an extra goes with the observations, and so has a value for the final one."""
    return len(extra) == run.rows + (run.final != "row")
