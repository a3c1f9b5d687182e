"""D4RL, OGBench and MACAW: flat arrays with a row for each action, and episodes end to end."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import Column, File, as_index, common_type, concatenate
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats.table import TIME_LIMITS, Table, whole_file
from gpubuf.errors import FormatError

# A dataset's first file keeps this many bytes of observations once they have been searched for
# jumps, and need not unpack them twice. A million steps of halfcheetah or walker2d fit.
HELD_BYTES = 72 << 20


class Held(File):
    """A column's values in memory: all of them, or those of `rows`, the only ones it can give."""

    def __init__(self, like: Column, values: np.ndarray, rows: np.ndarray | None = None) -> None:
        super().__init__(like.segments[0].file.path)
        self.values, self.rows = values, rows
        self.column = self.declare(like.key, (len(like), *like.shape), like.dtype)

    def take(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self.values[as_index(rows) if self.rows is None else self.rows.searchsorted(rows)]


def rotated(column: Column, first: int) -> Column:
    return concatenate([column.cut(first, len(column)), column.cut(0, first)])


def compared(ours: Column, theirs: Column) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each slice of two columns: its rows, our values, and bool `[rows]` where they differ."""
    common_type([ours, theirs])
    dtype, part = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize), slice(0, 0)
    for values in ours.slices():
        part = slice(part.stop, part.stop + len(values))
        others = theirs.take(np.arange(part.start, part.stop))
        with np.errstate(over="ignore"):
            a, b = (rows.astype(dtype, copy=False).ravel() for rows in (values, others))
        places = np.flatnonzero(a != b)
        places = places[~(np.isnan(a[places]) & np.isnan(b[places]))]
        yield part, values, np.bincount(places // values[0].size, minlength=len(values)) > 0


def mark_jumps(table: Table, key: str, last: np.ndarray, hold: bool) -> None:
    """Set `last` on the rows whose next observation is not the observation of the next row.

    Args:
        hold: keep the observations and the final ones in memory, if they fit in `HELD_BYTES`.
    """
    obs, after, finals = table.peek(key), table.peek(f"next_{key}"), []
    if hold := hold and table.rows * obs.row_bytes <= HELD_BYTES:
        obs = table.columns[key] = Held(obs, obs.take(np.arange(table.rows))).column
    for part, values, jumps in compared(after, rotated(obs, 1)):
        last[part] |= jumps
        finals += [values[last[part]]] if hold else []
    if hold:
        table.columns[f"next_{key}"] = Held(after, np.concatenate(finals), last.nonzero()[0]).column


def transitions_run(
    table: Table, last: np.ndarray, terminated: np.ndarray, timeouts: np.ndarray, hold: bool = False
) -> Run:
    """D4RL's layout, given bool `[rows]` for where episodes end, and how."""
    last, found = np.append(last[:-1], True), table.find("observations")
    for key, obs in found.items():  # they jump where files were joined or a time limit has no flag
        if f"next_{key}" in table.columns and obs.is_numeric:
            mark_jumps(table, key, last, hold and len(found) == 1)
    lengths = table.lengths(last=last)
    observations = table.group("observations")
    successors = table.group("next_observations", required=False)
    return table.run(lengths, observations, terminated, timeouts, successors, final="beyond")


def is_d4rl(file: File) -> bool:
    """In an npz, `terminals` may be OGBench's time limits, unless those have their own array."""
    keys = file.columns.keys()
    return keys >= {"actions", "terminals"} and (isinstance(file, Hdf5) or bool(keys & TIME_LIMITS))


def marks_goals(terminals: np.ndarray, timeouts: np.ndarray) -> bool:
    """Whether `terminals` is set on every row near a goal, with no reset, as in antmaze.

    Such flags mostly follow one another, and time limits alone end the episodes.
    """
    repeats = np.count_nonzero(terminals[1:] & terminals[:-1])
    return bool(timeouts.any() and 2 * repeats > np.count_nonzero(terminals))


def d4rl_runs(files: Iterable[File]) -> Iterator[Run]:
    for number, file in enumerate(files):
        if "episode_terminals" in file.columns:
            raise FormatError(f"{file.path}: is a d3rlpy file, not D4RL, and cannot be read")
        table = whole_file(file, "actions")
        terminals, timeouts = table.flags("terminals"), table.time_limits()
        last = timeouts if marks_goals(terminals, timeouts) else terminals | timeouts
        yield transitions_run(table, last, terminals, timeouts, hold=number == 0)


def is_ogbench(file: File) -> bool:
    """With rewards but none of the loader's keys, `terminals` could mean either kind of ending."""
    keys = file.columns.keys()
    signed = "rewards" not in keys or bool(keys & {"masks", "valids"})
    return isinstance(file, Npz) and keys >= {"observations", "actions", "terminals"} and signed


def ogbench_runs(file: File) -> Iterator[Run]:
    """`terminals` marks time limits. In a published file the flagged row is the final observation.

    OGBench's loader either flags the row before it too and adds `valids`, or drops it and adds
    `next_observations`. For a single task it adds `rewards`, and `masks` that are 0 once solved.
    """
    table = whole_file(file, "actions")
    last = table.flags("terminals")
    solved = ~table.flags("masks") if "masks" in table.columns else np.zeros_like(last)
    if "next_observations" in table.columns:
        run = transitions_run(table, last, solved, last & ~solved)
    else:
        lengths = table.lengths(last=~table.flags("valids") if "valids" in table.columns else last)
        run = table.run(lengths, {"obs": table.take("observations")}, solved)
    yield replace(run, splits=["val" if file.path.stem.endswith("-val") else "train"])


def breaks(ours: Column, theirs: Column) -> np.ndarray:
    """Bool `[rows]`: where a row of `ours` is not the row before it in the ring `theirs`."""
    return np.concatenate([found for *_, found in compared(ours, rotated(theirs, len(ours) - 1))])


def discount_factor(file: File) -> np.float32:
    column = file.listed.get("discount_factor")
    if column is None or len(column) * column.row_bytes > 8 or column.dtype.kind not in "if":
        raise FormatError(f"{file.path}: has no number 'discount_factor'")
    return np.float32(column.read().flat[0])


def macaw_runs(file: File) -> Iterator[Run]:
    """The raw ring of a replay buffer, in which each episode is stored last step first."""
    table = whole_file(file, "actions")
    obs, after, gamma = table.peek("obs"), table.peek("next_obs"), discount_factor(file)
    # Time limits set no flag. A stored episode starts at its last step, where one step's
    # discount remains, or wherever a row does not lead into the row before it.
    whole = table.values("terminal_discounts").astype(np.float32) == gamma
    starts = breaks(after, obs)
    if 0 < gamma < 1:
        starts |= whole
    else:
        starts |= breaks(table.peek("terminal_obs"), table.peek("terminal_obs"))
    # The oldest episode is the one whose last steps were overwritten, if there is one.
    # Starting the ring at any episode also rejoins the one that wraps around.
    remnants = np.flatnonzero(starts & ~whole)
    first = int(remnants[0] if len(remnants) == 1 else starts.argmax())
    terminated = np.roll(table.flags("dones" if "dones" in table.columns else "terminals"), -first)
    table.peek("rewards")
    table.columns = {k: rotated(c, first) for k, c in table.columns.items() if len(c) == table.rows}
    yield table.run(
        table.lengths(first=np.roll(starts, -first)),
        table.group("obs"),
        terminated,
        successors=table.group("next_obs"),
        final="beyond",
        backwards=True,
    )
