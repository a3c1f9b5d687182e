"""The one place where a file's rows become gpubuf's steps.

A format only describes its rows, as a `Run`. Step t then holds an observation, the action taken
from it and what that produced; an episode's final observation is a step of its own.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gpubuf.datasets.containers.column import Column, Layout, NamedColumns, RowCopy, common_type
from gpubuf.errors import FormatError
from gpubuf.fields import AnyField, squeezed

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
    terminated: np.ndarray  # bool, as many rows as the action
    truncated: np.ndarray
    _: KW_ONLY
    # An episode's final observation is its last row, or lies beyond its rows: in `successors`, the
    # observations after each action, and without those it is lost. "verbatim" rows are steps.
    final: Literal["row", "beyond", "verbatim"] = "row"
    successors: NamedColumns = field(default_factory=dict)
    late: Collection[str] = ()  # fields and groups that are stored with the observation after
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
        if self.final == "row" or self.successors:
            return np.ones(len(self.lengths), bool)
        last_rows = self.starts + self.lengths - 1
        terminated, truncated = self.terminated[last_rows], self.truncated[last_rows]
        # After a termination a lost observation is the last one again: nothing bootstraps from it.
        return terminated if self.final == "beyond" else ~(terminated | truncated)

    @cached_property
    def steps(self) -> np.ndarray:
        """Of each episode, once aligned."""
        return self.lengths + (self.closing if self.final == "beyond" else 0)

    def is_late(self, name: str) -> bool:
        return name.partition("/")[0] in self.late

    def checked(self, name: str) -> Column:
        """A column, unless it cannot be aligned with the others."""
        if (column := self.columns.get(name)) is None:
            raise FormatError(
                f"{self.where}: has no {name!r}, which other episodes have; "
                "name the fields to read with keys="
            )
        alone = len(self.lengths) == 1 and not self.within
        if alone and name not in self.observations and not self.is_late(name):
            # One episode's array may go with its actions or with its observations.
            other = self.rows + (-1 if self.final == "row" else 1)
            return column.check(self.where, name, self.rows, other)
        column.check(self.where, name, self.rows)
        if not self.successors or name not in self.observations:
            return column
        after = self.successors.get(name)
        if after is None or squeezed(after.shape) != squeezed(column.shape):
            raise FormatError(f"{self.where}: {name!r} has no next observation of its shape")
        return common_type([column, after.check(self.where, f"next {name}", self.rows)])


class Unopened(NamedTuple):
    """An episode that the metadata lists. Its files are needed only if it is chosen."""

    open: Callable[[], Run]
    splits: Collection[str] = ()
    number: int | None = None  # by default, its place among the episodes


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
        return rows[acted] + run.is_late(name)

    out["is_first"][:], out["is_last"][:] = times == 0, left == 0
    out["terminated"][acted] = run.terminated[result_rows("terminated")]
    out["truncated"][acted] = run.truncated[result_rows("truncated")]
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
        elif name in run.results or run.is_late(name) or not has_final_row(run, column):
            yield list(column.copies(result_rows(name), array, acted))
        else:
            yield list(column.copies(rows + times - held, array, every))


def has_final_row(run: Run, extra: Column) -> bool:
    """Whether an extra goes with the observations, and so has a value for the final one."""
    return len(extra) == run.rows + (run.final != "row")
