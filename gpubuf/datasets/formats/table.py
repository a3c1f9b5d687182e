"""What formats work with: a file's columns, claimed one by one until they make a `Run`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from gpubuf.datasets.align import Run
from gpubuf.datasets.casting import exactly
from gpubuf.datasets.containers.column import Column, File, NamedColumns, concatenate
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.refusals import MOST_ARRAY_ROWS, MOST_EPISODES, MOST_ROW_BYTES, blaming
from gpubuf.errors import FormatError
from gpubuf.fields import observation_name, squeezed

TIME_LIMITS = ("timeouts", "timeout", "time_outs", "truncations", "truncated", "truncateds")


class Table:
    """Columns whose length is set by the actions. Those that no one takes are the extras."""

    def __init__(self, where: object, columns: NamedColumns, action: str) -> None:
        self.where, self.columns, self.action = str(where), dict(columns), action
        self.rows = len(next(iter(self.find(action).values())))
        if not self.rows:
            raise FormatError(f"{where}: is empty: {action!r} has no rows")
        if self.rows > MOST_ARRAY_ROWS:
            raise FormatError(
                f"{where}: declares {self.rows:,} rows; the limit is {MOST_ARRAY_ROWS:,}"
            )

    def find(self, key: str, required: bool = True) -> NamedColumns:
        """The array `key`, or the arrays nested in it, under their full names."""
        inside = key + "/"
        found = {k: c for k, c in self.columns.items() if k == key or k.startswith(inside)}
        if required and not found:
            raise FormatError(f"{self.where}: has no {key!r}; it holds {list(self.columns)}")
        return found

    def group(self, key: str, required: bool = True) -> NamedColumns:
        """Take what `find` finds, named from inside `key`. A plain array is named ""."""
        return {name[len(key) + 1 :]: self.columns.pop(name) for name in self.find(key, required)}

    def all_but(self, others: re.Pattern[str]) -> NamedColumns:
        """Take every column whose name has no other meaning."""
        return {k: self.columns.pop(k) for k in list(self.columns) if not others.fullmatch(k)}

    def peek(self, key: str) -> Column:
        """A column of numbers with a row for each action."""
        if key not in self.columns:
            raise FormatError(f"{self.where}: has no array {key!r}; it holds {list(self.columns)}")
        return self.columns[key].check(self.where, key, self.rows)

    def take(self, key: str) -> Column:
        self.peek(key)
        return self.columns.pop(key)

    def _scalars(self, key: str) -> Column:
        column = self.peek(key)
        if squeezed(column.shape):
            raise FormatError(f"{self.where}: {key!r} has rows of {column.shape}, not one value")
        return replace(column, shape=())

    def values(self, key: str) -> np.ndarray:
        """Read a column of one number a row, as `[rows]`, and leave it in the table."""
        return self._scalars(key).read()

    def counts(self, key: str) -> np.ndarray:
        """Read a column that counts rows for each episode, as int64 `[episodes]`."""
        if self.rows > MOST_EPISODES:
            raise FormatError(f"{self.where}: has over {MOST_EPISODES:,} episodes")
        values = self.values(key)
        if not ((values >= 0) & (values <= MOST_ARRAY_ROWS) & (values == values.round())).all():
            raise FormatError(f"{self.where}: {key!r} should hold counts up to {MOST_ARRAY_ROWS:,}")
        return values.astype(np.int64)

    def flags(self, key: str, required: bool = True) -> np.ndarray:
        """Take a column of 0 and 1, as bool `[rows]`. One that may be absent is then all False."""
        if not required and key not in self.columns:
            return np.zeros(self.rows, bool)
        parts = []
        for values in self._scalars(key).sparse().slices():
            values = values.view(np.uint8) if values.dtype == bool else values
            parts.append(values == 1)
            if np.count_nonzero(parts[-1]) != np.count_nonzero(values):
                odd = values[~parts[-1] & (values != 0)][0]
                raise FormatError(f"{self.where}: {key!r} should hold only 0 and 1, but has {odd}")
        del self.columns[key]
        return np.concatenate(parts)

    def time_limits(self) -> np.ndarray:
        """Take the flags that mark time limits, under any of their usual names."""
        flags = np.zeros(self.rows, bool)
        for key in self.columns.keys() & TIME_LIMITS:
            flags |= self.flags(key)
        return flags

    def lengths(
        self, *, first: np.ndarray | bool = False, last: np.ndarray | bool = False
    ) -> np.ndarray:
        """Rows of each episode, given bool `[rows]` marks. Both ends are boundaries."""
        starts = np.zeros(self.rows + 1, bool)
        starts[:-1] |= first
        starts[1:] |= last
        starts[[0, -1]] = True
        if np.count_nonzero(starts) - 1 > MOST_EPISODES:
            raise FormatError(f"{self.where}: has over {MOST_EPISODES:,} episodes")
        return np.diff(np.flatnonzero(starts))

    def run(
        self,
        lengths: np.ndarray,
        observations: NamedColumns,
        terminated: np.ndarray | None = None,
        truncated: np.ndarray | None = None,
        successors: NamedColumns | None = None,
        **how: Any,
    ) -> Run:
        """Take the action and any reward, and leave the rest as extras. See `Run` for `how`."""
        if not observations:
            raise FormatError(f"{self.where}: holds no observations")
        results = {"action" + k[len(self.action) :]: self.take(k) for k in self.find(self.action)}
        if (reward := "rewards" if self.action == "actions" else "reward") in self.columns:
            results["reward"] = as_float(self.take(reward).sparse())
        flags = (np.zeros(self.rows, bool) if f is None else f for f in (terminated, truncated))
        how["successors"] = as_observations(successors or {})
        observations = as_observations(observations)
        return Run(self.where, lengths, observations, results, self.columns, *flags, **how)

    @staticmethod
    def join(tables: Sequence[Table], needed: Callable[[str], bool]) -> Table:
        """Tables end to end. Columns that do not line up are dropped, or refused if `needed`."""
        columns = {}
        for key in dict.fromkeys(key for table in tables for key in table.columns):
            try:
                columns[key] = concatenate([table.peek(key) for table in tables])
            except FormatError:
                if needed(key):
                    raise
        more = f" and {len(tables) - 1} files that continue it" if len(tables) > 1 else ""
        return Table(tables[0].where + more, columns, tables[0].action)


def as_observations(columns: NamedColumns) -> NamedColumns:
    """A single one is "obs". Several keep their names, unless those mean something else."""
    return {"obs" if len(columns) == 1 else observation_name(k): c for k, c in columns.items()}


def as_float(column: Column) -> Column:
    """As float32, with `(N, 1)` flattened."""
    shape = column.shape if squeezed(column.shape) else ()
    if column.dtype == np.float32:
        return replace(column, shape=shape)
    return column.map(partial(exactly, dtype=torch.float32), shape, np.float32)


def written(file: File, table: Table) -> Table:
    """A table without the rows at its end that a writer of HDF5 reserved and never filled."""
    if not isinstance(file, Hdf5):
        return table
    actions = table.find(table.action)
    stepwise = {k: c for k, c in (actions | table.columns).items() if len(c) - table.rows in (0, 1)}
    blank = table.rows
    for key, column in stepwise.items():
        if blank and column.is_numeric and column.row_bytes <= MOST_ROW_BYTES:
            with blaming(f"{table.where}, {key!r}"):
                blank = file.blank_rows(column.key, blank)
    if 0 < blank < table.rows:  # an array of nothing but zeros was written as such, or is refused
        warnings.warn(
            f"{table.where}: leaving out the last {blank:,} of {table.rows:,} rows, which are "
            "blank in every array",
            stacklevel=1,
        )
        cut = {key: column.cut(0, len(column) - blank) for key, column in stepwise.items()}
        table = Table(table.where, table.columns | cut, table.action)
    for key, column in actions.items():  # before anything as long as the table is allocated
        with blaming(f"{table.where}, {key!r}"):
            file.check_written_to(column.key, table.rows)
    return table


def whole_file(file: File, action: str) -> Table:
    return written(file, Table(file.path, file.columns, action))


def episode_groups(file: File, prefix: str) -> dict[str, Table]:
    """A table for each group named `prefix` and a number, in numeric order."""
    groups: dict[str, NamedColumns] = {name: {} for name in numbered_groups(file, prefix)}
    if not groups:
        raise FormatError(f"{file.path}: is empty: it has no groups named {prefix}<number>")
    for key, column in file.columns.items():
        cut = key.find("/", len(prefix))
        if cut > 0 and key[:cut] in groups:
            groups[key[:cut]][key[cut + 1 :]] = column
    names = sorted(groups, key=lambda name: int(name[len(prefix) :]))
    return {n: written(file, Table(f"{file.path}, {n}", groups[n], "actions")) for n in names}


def numbered_groups(file: File, prefix: str) -> Iterator[str]:
    return filter(re.compile(re.escape(prefix) + r"\d{1,18}").fullmatch, file.groups)
