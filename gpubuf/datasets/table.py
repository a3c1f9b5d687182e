"""What format modules work with: a file's columns, claimed one by one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpubuf.datasets.columns import NUMERIC, Column, File, concatenate, slices
from gpubuf.errors import FormatError
from gpubuf.fields import squeezed

Columns = dict[str, Column]


def check_rows(where: str, key: str, column: Column, *allowed: int) -> None:
    if len(column) not in allowed:
        raise FormatError(
            f"{where}: ragged arrays: {key!r} has {len(column)} rows where {allowed[0]} are needed"
        )


def check_numeric(where: str, key: str, column: Column) -> None:
    if column.dtype.kind not in NUMERIC or column.dtype.itemsize > 8:
        held = "Python objects or uneven rows" if column.dtype.hasobject else column.dtype.name
        raise FormatError(f"{where}: {key!r} holds {held}, not an array of numbers")
    if 0 in column.shape:
        raise FormatError(f"{where}: {key!r} is empty: its rows have the shape {column.shape}")


class Table:
    """Columns whose length is set by the actions. Those that no one takes are the extras."""

    def __init__(self, where: object, columns: Columns, action: str) -> None:
        self.where, self.columns, self.action = str(where), dict(columns), action
        actions = self.find(action)
        self.rows = len(next(iter(actions.values())))
        if not self.rows:
            raise FormatError(f"{where}: is empty: {action!r} has no rows")

    def find(self, key: str, required: bool = True) -> Columns:
        """The array `key`, or the arrays nested in it, under their full names."""
        inside = key + "/"
        found = {k: c for k, c in self.columns.items() if k == key or k.startswith(inside)}
        if required and not found:
            raise FormatError(f"{self.where}: has no {key!r}; it holds {list(self.columns)}")
        return found

    def group(self, key: str, required: bool = True) -> Columns:
        """Take what `find` finds, named from inside `key`. A plain array is named ""."""
        return {name[len(key) + 1 :]: self.columns.pop(name) for name in self.find(key, required)}

    def peek(self, key: str) -> Column:
        """A column of numbers with a row for each action."""
        if key not in self.columns:
            raise FormatError(f"{self.where}: has no array {key!r}; it holds {list(self.columns)}")
        check_rows(self.where, key, self.columns[key], self.rows)
        check_numeric(self.where, key, self.columns[key])
        return self.columns[key]

    def take(self, key: str) -> Column:
        self.peek(key)
        return self.columns.pop(key)

    def values(self, key: str) -> np.ndarray:
        """Read a column of one number a row, as `[rows]`, and leave it in the table."""
        column = self.peek(key)
        if squeezed(column.shape):
            raise FormatError(f"{self.where}: {key!r} has rows of {column.shape}, not one value")
        return column.read().reshape(-1)

    def flags(self, key: str, required: bool = True) -> np.ndarray:
        """Take a column of 0 and 1, as bool `[rows]`. One that may be absent is then all False."""
        if not required and key not in self.columns:
            return np.zeros(self.rows, bool)
        values = self.values(key)
        del self.columns[key]
        values = values.view(np.uint8) if values.dtype == bool else values
        flags = values == 1
        if np.count_nonzero(flags) != np.count_nonzero(values):
            odd = values[~flags & (values != 0)][0]
            raise FormatError(f"{self.where}: {key!r} should hold only 0 and 1, but has {odd}")
        return flags

    def results(self, reward: str) -> Columns:
        """Take the action, and the reward if there is one, under gpubuf's names."""
        named = {f"action{key[len(self.action) :]}": key for key in self.find(self.action)}
        results = {name: self.take(key) for name, key in named.items()}
        if reward in self.columns:
            results["reward"] = as_float(self.take(reward))
        return results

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


def as_float(column: Column) -> Column:
    """As float32, with `(N, 1)` flattened."""
    return Column(column.pieces, column.shape if squeezed(column.shape) else (), np.dtype("f4"))


def episode_groups(file: File, prefix: str, action: str) -> Iterator[Table]:
    """A table for each group named `prefix` and a number, in numeric order."""
    pattern = re.compile(re.escape(prefix) + r"\d+")
    groups: dict[str, Columns] = {name: {} for name in file.groups if pattern.fullmatch(name)}
    if not groups:
        raise FormatError(f"{file.path}: is empty: it has no groups named {prefix}<number>")
    for key, column in file.columns.items():
        cut = key.find("/", len(prefix))
        if cut > 0 and key[:cut] in groups:
            groups[key[:cut]][key[cut + 1 :]] = column
    for name in sorted(groups, key=lambda name: int(name[len(prefix) :])):
        yield Table(f"{file.path}, {name}", groups[name], action)


def has_groups(file: File, prefix: str) -> bool:
    return any(name.startswith(prefix) and name[len(prefix) :].isdigit() for name in file.groups)


def lengths_from(
    *, first: np.ndarray | bool = False, last: np.ndarray | bool = False
) -> np.ndarray:
    """Rows of each episode, given bool `[rows]` marks. Both ends of the file are boundaries."""
    starts = np.zeros(max(np.size(first), np.size(last)) + 1, bool)
    starts[:-1] |= first
    starts[1:] |= last
    starts[[0, -1]] = True
    return np.diff(np.flatnonzero(starts))


def differs(ours: Column, theirs: Column) -> np.ndarray:
    """Bool `[rows]`: where two columns of equal length disagree."""
    dtype = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    out = np.zeros(len(ours), bool)
    for part in slices(len(ours), ours.row_bytes):
        a, b = (
            column.read(part.start, part.stop).astype(dtype, copy=False).reshape(-1)
            for column in (ours, theirs)
        )
        unequal = np.flatnonzero(a != b)
        unequal = unequal[~(np.isnan(a[unequal]) & np.isnan(b[unequal]))]
        out[part.start + unequal // math.prod(ours.shape)] = True
    return out
