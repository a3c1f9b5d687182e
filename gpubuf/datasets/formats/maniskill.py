"""ManiSkill: a `traj_<i>` group for each episode, with one more observation than actions."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats.table import episode_groups, numbered_groups


def matches(file: File) -> bool:
    return any(numbered_groups(file, "traj_"))


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        for table in episode_groups(file, "traj_", "actions").values():
            # Trajectories that have not been replayed hold only the simulator's states.
            observations = table.group("obs", required=False) or table.group("env_states")
            if "terminated" not in table.columns:  # in ManiSkill2, only success ends an episode
                table.columns["terminated"] = table.peek("success")
            yield Run(
                table.where,
                np.array([table.rows + 1]),
                table.observations(observations),
                table.results("rewards"),
                table.columns,
                table.flags("terminated"),
                table.time_limits(),
            )
