"""stable-worldmodel: flat HDF5 arrays, with each episode's first row and length.

Its recorder stores the action taken from each row, but the reward and flags that led to it, and
fills the two gaps with NaN. Episodes converted from elsewhere have no NaN, and no final row.
"""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats.table import Table
from gpubuf.errors import FormatError

INDEX = ("ep_len", "ep_offset")
RECORDER_COLUMNS = re.compile(
    r"action(/.*)?|reward|terminated|truncated|step_idx|ep(isode)?_idx|id|seed|render_time"
)


def recorded(table: Table, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Bool `[episodes]`: whether each has one of the recorder's NaNs, and so a final row."""
    found = np.zeros(len(firsts), bool)
    for key, rows in (("reward", firsts), ("action", lasts)):
        if key in table.columns and not found.all():
            found |= np.isnan(table.peek(key).take(rows)).reshape(len(rows), -1).all(1)
    return found


def indexed_runs(file: File) -> Iterator[Run]:
    lengths, offsets = map(Table(file.path, file.columns, "ep_len").counts, INDEX)
    stops = offsets + lengths
    if lengths.min() < 1 or (offsets[1:] < stops[:-1]).any():
        raise FormatError(f"{file.path}: {INDEX} give episodes that are empty or overlap")
    rows, columns = int(stops[-1]), {k: c for k, c in file.columns.items() if k not in INDEX}
    table = Table(file.path, {k: c.cut(0, rows) for k, c in columns.items()}, "action")
    next(iter(table.find("action").values())).check(table.where, "action", rows)
    if any(len(column) > lengths.sum() for column in columns.values()):
        warnings.warn(f"{file.path}: leaving out rows that lie in no episode", stacklevel=1)
    extras = {key: table.columns.pop(key) for key in columns if not columns[key].is_numeric}

    kinds = recorded(table, offsets, stops - 1)
    observations = table.all_but(RECORDER_COLUMNS)
    flags = table.flags("terminated", required=False), table.time_limits()
    converted = table.run(lengths, observations, *flags, final="beyond")
    converted.extras |= extras
    as_recorded = replace(converted, final="row", late=("reward", "terminated", "truncated"))
    for low, high in pairwise([0, *np.flatnonzero(np.diff(kinds)) + 1, len(kinds)]):
        run = as_recorded if kinds[low] else converted
        yield replace(run, lengths=lengths[low:high], within=(offsets[low:high], rows))
