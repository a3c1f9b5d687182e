"""ManiSkill: a `traj_<i>` group for each episode, with one more observation than actions."""

from collections.abc import Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats.table import episode_groups


def maniskill_runs(file: File) -> Iterator[Run]:
    for table in episode_groups(file, "traj_").values():
        # Trajectories that have not been replayed hold only the simulator's states.
        observations = table.group("obs", required=False) or table.group("env_states")
        if "terminated" not in table.columns:  # in ManiSkill2, only success ends an episode
            table.columns["terminated"] = table.peek("success")
        flags = table.flags("terminated"), table.time_limits()
        yield table.run(np.array([table.rows + 1]), observations, *flags)
