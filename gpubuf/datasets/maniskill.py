"""ManiSkill: a `traj_<i>` group for each episode, with one more observation than actions."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run, name_observations
from gpubuf.datasets.columns import File
from gpubuf.datasets.table import episode_groups, has_groups


def matches(file: File) -> bool:
    return has_groups(file, "traj_")


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        for table in episode_groups(file, "traj_", "actions"):
            # Trajectories that have not been replayed hold only the simulator's states.
            observations = table.group("obs", required=False) or table.group("env_states")
            yield Run(
                table.where,
                np.array([table.rows + 1]),
                name_observations(observations),
                table.results("rewards"),
                table.columns,
                table.flags("terminated"),
                table.flags("truncated"),
            )
