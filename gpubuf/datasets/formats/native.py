"""gpubuf's own steps: episodes as `read_episodes` gives them, which come back unchanged."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gpubuf.datasets.align import FLAGS, Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats.table import TEXT, Table, plain_field, whole_file
from gpubuf.errors import FormatError
from gpubuf.fields import AnyField


def matches(file: File) -> bool:
    return file.columns.keys() >= {*FLAGS} and "is_terminal" not in file.columns


def describe(table: Table, declared: Mapping[str, AnyField] | None = None) -> Run:
    """Flags that are missing, or were sliced away with an episode's ends, are filled in."""
    terminated, truncated, first, last = (table.flags(key, required=False) for key in FLAGS)
    lengths = table.lengths(first=first, last=last)
    ends = lengths.cumsum() - 1
    flagged = terminated | truncated
    closed = last[ends] | (flagged[ends - 1] & (lengths > 1))
    truncated[ends] |= ~closed & ~terminated[ends]

    text = {key: TEXT for key, column in table.columns.items() if column.dtype.kind in "SU"}
    columns = {key: table.peek(key) for key in table.columns if key not in text}
    if not columns:
        raise FormatError(f"{table.where}: holds nothing but flags")
    outcomes = [*table.find("action", required=False), "reward", "discount"]
    results = {key: columns.pop(key) for key in outcomes if key in columns}
    if declared is None:  # only bytes with three axes can have been frames
        plain = {k: c for k, c in columns.items() if (c.dtype, len(c.shape)) != (np.uint8, 3)}
        declared = {key: plain_field(column) for key, column in plain.items()}
    return Run(
        table.where, lengths, columns, results, {}, terminated, truncated,
        final="verbatim", declared=declared, left_out=text,
    )  # fmt: skip


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        counted = "is_first" if "is_first" in file.columns else next(iter(file.columns), "action")
        yield describe(whole_file(file, counted))
