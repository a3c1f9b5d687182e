"""D4RL: flat arrays, a row for each action, with episodes end to end."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.formats.table import TIME_LIMITS, Table, whole_file
from gpubuf.errors import FormatError


def matches(file: File) -> bool:
    """In an npz, `terminals` may be OGBench's time limits, unless those have their own array."""
    keys = file.columns.keys()
    return keys >= {"actions", "terminals"} and (isinstance(file, Hdf5) or bool(keys & TIME_LIMITS))


def marks_goals(terminals: np.ndarray, timeouts: np.ndarray) -> bool:
    """Whether `terminals` is set on every row near a goal, with no reset, as in antmaze.

    Such flags mostly follow one another, and time limits alone end the episodes.
    """
    repeats = np.count_nonzero(terminals[1:] & terminals[:-1])
    return bool(timeouts.any() and 2 * repeats > np.count_nonzero(terminals))


def transitions_run(
    table: Table, last: np.ndarray, terminated: np.ndarray, timeouts: np.ndarray
) -> Run:
    """Transitions, with bool `[rows]` for where episodes end, and how."""
    # Where files were joined or a time limit has no flag, the observations jump.
    last = last | table.jumps("observations", "next_observations")
    after = table.group("next_observations", required=False)
    return Run(
        table.where,
        table.lengths(last=last),
        table.observations(table.group("observations")),
        table.results("rewards"),
        table.columns,
        terminated,
        timeouts,
        final="successor" if after else "lost",
        successors=after and table.observations(after),
    )


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        if "episode_terminals" in file.columns:
            raise FormatError(f"{file.path}: is a d3rlpy file, not D4RL, and cannot be read")
        table = whole_file(file, "actions")
        terminals, timeouts = table.flags("terminals"), table.time_limits()
        last = timeouts if marks_goals(terminals, timeouts) else terminals | timeouts
        yield transitions_run(table, last, terminals, timeouts)
