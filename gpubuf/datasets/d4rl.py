"""D4RL: flat arrays, a row for each action, with episodes end to end."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run, name_observations
from gpubuf.datasets.columns import File, common_type
from gpubuf.datasets.hdf5 import Hdf5
from gpubuf.datasets.table import Table, differs, lengths_from
from gpubuf.errors import FormatError


def matches(file: File) -> bool:
    return isinstance(file, Hdf5) and file.columns.keys() >= {"actions", "terminals"}


def marks_goals(terminals: np.ndarray, timeouts: np.ndarray) -> bool:
    """Whether `terminals` is set on every row near a goal, with no reset, as in antmaze.

    Such flags mostly follow one another, and time limits alone end the episodes.
    """
    repeats = np.count_nonzero(terminals[1:] & terminals[:-1])
    return bool(timeouts.any() and 2 * repeats > np.count_nonzero(terminals))


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        if "episode_terminals" in file.columns:
            raise FormatError(f"{file.path}: is a d3rlpy file, not D4RL, and cannot be read")
        table = Table(file.path, file.columns, "actions")
        timed = "timeouts" in table.columns
        terminals, timeouts = table.flags("terminals"), table.flags("timeouts", required=False)
        last = timeouts.copy() if marks_goals(terminals, timeouts) else terminals | timeouts
        if not timed and "next_observations" in table.columns:
            # Time limits have no flag here, but show as a jump in the observations.
            obs, after = table.peek("observations"), table.peek("next_observations")
            common_type([obs, after])
            last[:-1] |= differs(after.cut(0, table.rows - 1), obs.cut(1, table.rows))
        successors = name_observations(table.group("next_observations", required=False))
        yield Run(
            table.where,
            lengths_from(last=last),
            name_observations(table.group("observations")),
            table.results("rewards"),
            table.columns,
            terminals,
            timeouts,
            final="successor" if successors else "lost",
            successors=successors,
        )
