"""D4RL, OGBench and MACAW: flat arrays with a row for each action, and episodes end to end."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import Column, File, common_type, concatenate, slices
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats.table import TIME_LIMITS, Table, whole_file
from gpubuf.errors import FormatError

# Of observations that stay in memory once they have been searched for jumps, and are then not
# unpacked twice. This holds those of a million steps of D4RL's locomotion tasks, other than ant.
HELD_BYTES = 72 << 20


def differs(ours: Column, theirs: Column) -> np.ndarray:
    """Bool `[rows]`: where two columns of equal length disagree."""
    common_type([ours, theirs])
    dtype = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    out = np.zeros(len(ours), bool)
    for part in slices(len(ours), max(ours.row_bytes, 8)):
        rows = np.arange(part.start, part.stop)
        with np.errstate(over="ignore"):
            a, b = (c.take(rows).astype(dtype, copy=False).ravel() for c in (ours, theirs))
        unequal = np.flatnonzero(a != b)
        unequal = unequal[~(np.isnan(a[unequal]) & np.isnan(b[unequal]))]
        out[part][unequal // (len(a) // len(rows))] = True
    return out


def transitions_run(
    table: Table, last: np.ndarray, terminated: np.ndarray, timeouts: np.ndarray, hold: bool = False
) -> Run:
    """D4RL's layout, given bool `[rows]` for where episodes end, and how."""
    last = last.copy()
    for key, obs in table.find("observations").items():
        if f"next_{key}" in table.columns and obs.is_numeric:
            # Where files were joined or a time limit has no flag, the observations jump.
            obs, after = table.peek(key), table.peek(f"next_{key}")
            last[:-1] |= differs(after.cut(0, table.rows - 1), obs.cut(1, table.rows))
    observations, successors = table.group("observations"), table.group("next_observations", False)
    lengths = table.lengths(last=last)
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
    for file in files:
        if "episode_terminals" in file.columns:
            raise FormatError(f"{file.path}: is a d3rlpy file, not D4RL, and cannot be read")
        table = whole_file(file, "actions")
        terminals, timeouts = table.flags("terminals"), table.time_limits()
        last = timeouts if marks_goals(terminals, timeouts) else terminals | timeouts
        yield transitions_run(table, last, terminals, timeouts)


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


def rotated(column: Column, first: int) -> Column:
    return concatenate([column.cut(first, len(column)), column.cut(0, first)])


def discount_factor(file: File) -> np.float32:
    column = (file.constants | file.columns).get("discount_factor")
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
    starts = differs(after, rotated(obs, table.rows - 1))
    if 0 < gamma < 1:
        starts |= whole
    else:
        finals = table.peek("terminal_obs")
        starts |= differs(finals, rotated(finals, table.rows - 1))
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
