"""robomimic, and the files of LIBERO, robosuite and Isaac Lab: all have `data/demo_<i>` groups."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File, concatenate
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.formats.table import Table, episode_groups, numbered_groups
from gpubuf.datasets.refusals import MOST_LISTED, blaming
from gpubuf.errors import FormatError

PREFIX = "data/demo_"
LONGEST_NAME = 256


def masks_by_demo(file: File) -> dict[str, list[str]]:
    """For each group's name, the lists under `mask/` that name it."""
    splits: dict[str, list[str]] = {}
    for key, column in file.columns.items():
        names = column.is_text and not column.shape and column.row_bytes <= LONGEST_NAME
        if key.startswith("mask/") and names and 0 < len(column) <= MOST_LISTED:
            with blaming(f"{file.path}, {key!r}"):
                for name in file.read(key, 0, len(column)):
                    splits.setdefault(f"data/{name.decode()}", []).append(key.removeprefix("mask/"))
    return splits


def demos(file: File, describe: Callable[[Table], Run]) -> list[Run]:
    splits, tables = masks_by_demo(file), episode_groups(file, PREFIX)
    return [replace(describe(table), splits=splits.get(name, ())) for name, table in tables.items()]


def put_initial_states_first(table: Table) -> bool:
    """Isaac Lab records `states` after each action, and the one before them all apart."""
    initial = table.group("initial_state", required=False)
    states = table.find("states", required=False) if initial else {}
    for key in states:
        first = initial.get(key[len("states/") :])
        if first is None:
            raise FormatError(f"{table.where}: 'initial_state' has no value for {key!r}")
        first.check(table.where, f"initial {key}", 1)
        table.columns[key] = concatenate([first, table.peek(key)])
    return bool(states)


def robomimic_run(table: Table) -> Run:
    with_initial = put_initial_states_first(table)
    observations = table.group("obs", required=False)
    has_final_row = with_initial and not observations
    observations, timeouts = observations or table.group("states"), table.time_limits()
    terminated = table.flags("dones", required=False) & ~timeouts  # may mark every success
    if has_final_row:
        return table.run(np.array([table.rows + 1]), observations, terminated, timeouts)
    after = table.group("next_obs", required=False)
    return table.run(table.lengths(), observations, terminated, timeouts, after, final="beyond")


def unmark_time_limits(runs: list[Run]) -> None:
    """`dones` may also mark every demo's last row. Where rewards mark success, they tell which."""
    unpaid, paid = [], False
    for run in runs:
        reward = run.results.get("reward")
        if reward is None or reward.shape:
            return
        values = reward.read()
        if ((values != 0) & (values != 1)).any():
            return
        paid |= bool(values.any())
        unpaid += [] if values[-1] else [run]
    for run in unpaid if paid else ():
        run.terminated[-1] = False


def robomimic_runs(file: File) -> list[Run]:
    unmark_time_limits(runs := demos(file, robomimic_run))
    return runs


def is_libero(file: File) -> bool:
    """Its raw recordings have no `obs`, and one with `next_obs` has been through robomimic."""
    if not isinstance(file, Hdf5) or not any(numbered_groups(file, PREFIX)):
        return False
    inner = {name.rpartition("/")[2] for name in file.groups}
    with blaming(file.path):
        signed = "bddl_file_name" in file.handle["data"].attrs
    return signed and "obs" in inner and "next_obs" not in inner


def libero_runs(file: File) -> list[Run]:
    """Each row of `obs` is recorded after its action, and each row of `states` before it.

    No row holds the first observation, so the first action and reward belong to no step.
    """

    def describe(table: Table) -> Run:
        dones, late = table.flags("dones", False), ("action", "reward", "terminated", "states")
        return table.run(table.lengths(), table.group("obs"), dones, late=late)

    return demos(file, describe)
