"""robomimic, and the robosuite and Isaac Lab recordings that share its `data/demo_<i>` groups."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File, concatenate
from gpubuf.datasets.formats.table import Table, check_rows, episode_groups, numbered_groups
from gpubuf.datasets.refusals import MOST_LISTED, blaming
from gpubuf.errors import FormatError

PREFIX = "data/demo_"
LONGEST_NAME = 256


def matches(file: File) -> bool:
    return any(numbered_groups(file, PREFIX))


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
    splits, runs = masks_by_demo(file), []
    for name, table in episode_groups(file, PREFIX, "actions").items():
        runs.append(describe(table))
        runs[-1].splits = splits.get(name, ())
    return runs


def put_initial_states_first(table: Table) -> bool:
    """Isaac Lab records `states` after each action, and the one before them all apart."""
    initial = table.group("initial_state", required=False)
    states = table.find("states", required=False) if initial else {}
    for key in states:
        first = initial.get(key[len("states/") :])
        if first is None:
            raise FormatError(f"{table.where}: 'initial_state' has no value for {key!r}")
        check_rows(table.where, f"initial {key}", first, 1)
        table.columns[key] = concatenate([first, table.peek(key)])
    return bool(states)


def robomimic_run(table: Table) -> Run:
    with_initial = put_initial_states_first(table)
    observations = table.group("obs", required=False)
    has_final_row = with_initial and not observations
    after = table.group("next_obs", required=False)
    timeouts = table.time_limits()
    return Run(
        table.where,
        np.array([table.rows + has_final_row]),
        table.observations(observations or table.group("states")),
        table.results("rewards"),
        table.columns,
        table.flags("dones", required=False) & ~timeouts,  # may mark every success: no boundary
        timeouts,
        final="row" if has_final_row else "successor" if after else "lost",
        successors=after and table.observations(after),
    )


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
        assert run.terminated is not None
        run.terminated[-1] = False


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        runs = demos(file, robomimic_run)
        unmark_time_limits(runs)
        yield from runs
