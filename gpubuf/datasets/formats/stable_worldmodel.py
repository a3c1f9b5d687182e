"""stable-worldmodel: flat HDF5 arrays, with each episode's first row and length.

Its recorder stores the action taken from each row, but the reward and flags that led to it, and
fills the two gaps with NaN. Episodes converted from elsewhere have no NaN, and no final row.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats.table import Table, check_rows, is_numeric
from gpubuf.errors import FormatError

INDEX = ("ep_len", "ep_offset")
RECORDER_COLUMNS = re.compile(
    r"action(/.*)?|reward|terminated|truncated|step_idx|ep(isode)?_idx|id|seed|render_time"
)


def matches(file: File) -> bool:
    return file.columns.keys() >= {*INDEX}


def recorded(table: Table, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Bool `[episodes]`: whether each has one of the recorder's NaNs, and so a final row."""
    found = np.zeros(len(firsts), bool)
    for key, rows in (("reward", firsts), ("action", lasts)):
        if key in table.columns and not found.all():
            found |= np.isnan(table.peek(key).take(rows)).reshape(len(rows), -1).all(1)
    return found


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        lengths, offsets = map(Table(file.path, file.columns, "ep_len").counts, INDEX)
        stops = offsets + lengths
        if lengths.min() < 1 or (offsets[1:] < stops[:-1]).any():
            raise FormatError(f"{file.path}: {INDEX} give episodes that are empty or overlap")
        rows, columns = int(stops[-1]), {k: c for k, c in file.columns.items() if k not in INDEX}
        table = Table(file.path, {k: c.cut(0, rows) for k, c in columns.items()}, "action")
        check_rows(table.where, "action", next(iter(table.find("action").values())), rows)
        if any(len(column) > lengths.sum() for column in columns.values()):
            warnings.warn(f"{file.path}: leaving out rows that lie in no episode", stacklevel=1)
        extras = {key: table.columns.pop(key) for key in columns if not is_numeric(columns[key])}

        kinds = recorded(table, offsets, stops - 1)
        observations, results = table.observations_but(RECORDER_COLUMNS), table.results("reward")
        terminated, truncated = table.flags("terminated", required=False), table.time_limits()
        extras |= table.columns
        for low, high in pairwise([0, *np.flatnonzero(np.diff(kinds)) + 1, len(kinds)]):
            yield Run(
                table.where, lengths[low:high], observations, results, extras,
                terminated, truncated,
                final="row" if kinds[low] else "lost",
                late=("reward", "terminated", "truncated") if kinds[low] else (),
                within=(offsets[low:high], rows),
            )  # fmt: skip
