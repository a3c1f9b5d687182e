"""robomimic, and the robosuite and Isaac Lab recordings that share its `data/demo_<i>` groups."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run, name_observations
from gpubuf.datasets.columns import File
from gpubuf.datasets.table import episode_groups, has_groups


def matches(file: File) -> bool:
    return has_groups(file, "data/demo_")


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        for table in episode_groups(file, "data/demo_", "actions"):
            observations = table.group("obs", required=False) or table.group("states")
            successors = name_observations(table.group("next_obs", required=False))
            yield Run(
                table.where,
                np.array([table.rows]),
                name_observations(observations),
                table.results("rewards"),
                table.columns,
                table.flags("dones", required=False),  # may mark every success: no boundary
                final="successor" if successors else "lost",
                successors=successors,
            )
