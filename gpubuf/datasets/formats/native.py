"""gpubuf's own steps: saved episodes, buffers and iterables, which come back unchanged."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gpubuf.datasets.align import STEP_FLAGS, Run
from gpubuf.datasets.containers.buffers import Stored
from gpubuf.datasets.containers.column import File, NamedColumns
from gpubuf.datasets.containers.spool import Spool
from gpubuf.datasets.fitting import field_like
from gpubuf.datasets.formats.table import Table, whole_file
from gpubuf.errors import FormatError
from gpubuf.fields import AnyField


def is_native(file: File) -> bool:
    keys = file.columns.keys()
    return isinstance(file, Stored | Spool) or (keys >= {*STEP_FLAGS} and "is_terminal" not in keys)


def native_run(table: Table, stored: Stored | None = None) -> Run:
    """Flags that are missing, or were sliced away with an episode's ends, are filled in."""
    terminated, truncated, first, last = (table.flags(key, required=False) for key in STEP_FLAGS)
    lengths = table.lengths(first=first, last=last) if stored is None else stored.lengths
    ends = lengths.cumsum() - 1
    closed = last[ends] if stored is None else stored.closed
    closed = closed | ((terminated | truncated)[ends - 1] & (lengths > 1))
    truncated[ends] |= ~closed & ~terminated[ends]

    text = {key: column for key, column in table.columns.items() if column.is_text}
    columns = {key: table.peek(key) for key in table.columns if key not in text}
    if not columns:
        raise FormatError(f"{table.where}: holds nothing but flags")
    outcomes = [*table.find("action", required=False), "reward", "discount"]
    results = {key: columns.pop(key) for key in outcomes if key in columns}
    # Only bytes with three axes can have been frames.
    plain = {k: c for k, c in columns.items() if (c.dtype, len(c.shape)) != (np.uint8, 3)}
    declared: dict[str, AnyField] = {key: column.field for key, column in plain.items()}
    return Run(
        table.where,
        lengths,
        columns | text,
        results,
        {},
        terminated,
        truncated,
        final="verbatim",
        declared=declared,
    )


def from_buffer(stored: Stored) -> Run:
    """Its fields stay as they are declared, but not where they are stored."""
    fields, extra = stored.fields, stored.buffers[0].extra
    run = native_run(Table(stored.path, stored.columns, next(iter(fields))), stored)
    run.declared = {name: replace(field_like(field), store=None) for name, field in fields.items()}
    run.tasks = extra.get("tasks") if isinstance(extra, Mapping) else None
    return run


def step_column(columns: NamedColumns) -> str:
    """The column whose rows count the steps."""
    return "is_first" if "is_first" in columns else next(iter(columns), "action")


def native_runs(file: File) -> Iterator[Run]:
    if isinstance(file, Stored):
        yield from_buffer(file)
    elif isinstance(file, Spool):
        for number, episode in enumerate(file.episodes):
            columns = file.add(number, episode)
            yield native_run(Table(f"episode {number}", columns, step_column(columns)))
    else:
        yield native_run(whole_file(file, step_column(file.columns)))
