"""The one place where a file's rows become gpubuf's steps.

A format module only describes its rows, as a `Run`. Step t then holds an observation, the action
taken from it and what that produced; an episode's final observation is a step of its own.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gpubuf.datasets.columns import Column, File
from gpubuf.datasets.table import Columns, check_numeric, check_rows
from gpubuf.errors import FormatError
from gpubuf.fields import observation_name, squeezed

Steps = dict[str, np.ndarray]

FLAGS = ("terminated", "truncated", "is_first", "is_last")


def name_observations(columns: Columns) -> Columns:
    """A single observation is "obs". Several keep their names, unless those mean something else."""
    if len(columns) == 1:
        return {"obs": next(iter(columns.values()))}
    return {observation_name(key): column for key, column in columns.items()}


@dataclass(slots=True)
class Run:
    """Whole episodes that lie end to end in a file, or in files that continue one another."""

    where: str  # for messages
    lengths: np.ndarray  # rows of observations in each episode
    observations: Columns
    results: Columns  # the action, and the reward and discount where there are any
    extras: Columns  # read only on request
    terminated: np.ndarray | None = None  # bool, as many rows as the action
    truncated: np.ndarray | None = None
    # Where an episode's final observation is: its last row; the last row of `successors`, the
    # observations after each action; or lost. "verbatim" never adds a row.
    final: Literal["row", "successor", "lost", "verbatim"] = "row"
    successors: Columns = field(default_factory=dict)
    late: Collection[str] = ()  # stored one row later, with the observation that they led to
    backwards: bool = False  # each episode is stored last step first
    layout: Literal["HWC", "CHW"] | None = None  # of pixels, where the format fixes it
    typed: bool = False  # the file declares its dtypes, so float images are meant
    steps: np.ndarray = field(init=False)  # of each episode, once aligned
    starts: np.ndarray = field(init=False)  # each episode's first row, then the total

    def __post_init__(self) -> None:
        if not self.observations:
            raise FormatError(f"{self.where}: holds no observations")
        self.starts = np.zeros(len(self.lengths) + 1, np.int64)
        self.lengths.cumsum(out=self.starts[1:])
        self.steps = self.lengths
        if self.final == "successor":
            self.steps = self.lengths + 1
        elif self.final == "lost" and self.terminated is not None:
            # After a termination the last observation is repeated: nothing bootstraps from it.
            self.steps = self.lengths + self.terminated[self.starts[1:] - 1]

    @property
    def columns(self) -> Columns:
        usual = self.observations | self.results
        return usual | {name: column for name, column in self.extras.items() if name not in usual}

    def check(self, name: str, column: Column) -> None:
        """Refuse a column that cannot be aligned with the actions."""
        rows, actions = int(self.starts[-1]), len(next(iter(self.results.values())))
        check_numeric(self.where, name, column)
        if name not in self.observations:
            check_rows(self.where, name, column, actions, rows)
            return
        check_rows(self.where, name, column, rows)
        if self.final == "successor":
            after = self.successors.get(name)
            if after is None or squeezed(after.shape) != squeezed(column.shape):
                raise FormatError(f"{self.where}: {name!r} has no next observation of its shape")
            check_rows(self.where, f"next {name}", after, rows)
            check_numeric(self.where, f"next {name}", after)


@dataclass(slots=True)
class Span:
    """Episodes `first` to `last` (exclusive) of a run."""

    run: Run
    first: int
    last: int

    @property
    def steps(self) -> np.ndarray:
        return self.run.steps[self.first : self.last]

    @property
    def rows(self) -> tuple[int, int]:
        return int(self.run.starts[self.first]), int(self.run.starts[self.last])

    @property
    def closing(self) -> np.ndarray:
        """Bool `[episodes]`: whether the last step is a final observation, with no action."""
        return (self.steps > self.run.lengths[self.first : self.last]) | (self.run.final == "row")

    @property
    def files(self) -> set[File]:
        action = next(iter(self.run.results.values()))
        start, stop = self.rows
        return {piece.file for piece in action.between(start, min(stop, len(action)))}


def align(span: Span, out: Steps) -> None:
    """Read a span into `out`, whose arrays are `[steps, ...]`; those of `FLAGS` start out False.

    Rows are read to the front of each array and moved in place, so that an episode of any size
    needs no second copy.
    """
    run, steps, closing, (start, stop) = span.run, span.steps, span.closing, span.rows
    ends = steps.cumsum() - 1
    finals = ends[closing]
    moved, sources = _moves(span, ends)
    columns = run.columns
    flags = {"terminated": run.terminated, "truncated": run.truncated}
    for name, array in out.items():
        source = flags.get(name) if name in FLAGS else columns[name]
        if source is None:
            continue
        rows = min(stop, len(source)) - start
        if isinstance(source, Column):
            source.read_into(array[:rows], start)
        else:
            array[:rows] = source[start:stop]
        if name in run.late:
            array[:-1] = array[1:]
        if sources is not None:
            array[moved:] = array[sources]
        if name in run.observations:
            if run.final == "successor":
                array[finals] = _final_observations(span, name).reshape(-1, *array.shape[1:])
        elif name in FLAGS or name in run.results or name in run.late or rows < len(array):
            array[finals] = 0

    out["is_first"][ends - steps + 1] = True
    out["is_last"][ends] = True
    # An episode that stops without terminating was cut short, whether or not the file says so.
    last_actions = (ends - closing)[steps > closing]
    out["truncated"][last_actions] |= ~out["terminated"][last_actions]


def _moves(span: Span, ends: np.ndarray) -> tuple[int, np.ndarray | None]:
    """The first step that is not at its own row, and the row of each step from there on."""
    run, steps, (start, stop) = span.run, span.steps, span.rows
    if not run.backwards and ends[-1] + 1 == stop - start:
        return 0, None
    lengths = run.lengths[span.first : span.last]
    last_row = np.repeat(lengths - 1, steps)
    within = np.minimum(np.arange(ends[-1] + 1) - np.repeat(ends - steps + 1, steps), last_row)
    sources = np.repeat(run.starts[span.first : span.last] - start, steps)
    sources += last_row - within if run.backwards else within
    moved = 0 if run.backwards else int(lengths[0])
    return moved, sources[moved:]


def _final_observations(span: Span, name: str) -> np.ndarray:
    starts = span.run.starts[span.first : span.last + 1]
    rows = starts[:-1] if span.run.backwards else starts[1:] - 1
    return span.run.successors[name].read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
