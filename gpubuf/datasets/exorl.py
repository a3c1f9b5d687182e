"""ExORL, URLB and DrQ-v2: one npz of time steps for each episode."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets import dreamer
from gpubuf.datasets.align import Run
from gpubuf.datasets.columns import File
from gpubuf.datasets.npz import Npz
from gpubuf.datasets.table import Table
from gpubuf.datasets.timesteps import timestep_run


def matches(file: File) -> bool:
    keys = file.columns.keys()
    return (
        isinstance(file, Npz)
        and keys >= {"observation", "action", "discount"}
        and not keys & {"is_first", "image"}
        and not dreamer.NAME.fullmatch(file.path.stem)
    )


def newest_frames(stacks: np.ndarray) -> np.ndarray:
    """`[N, 3k, H, W]`, oldest frame first, to `[N, 3, H, W]`."""
    if len(stacks) > 1 and not np.array_equal(stacks[0, 3:], stacks[1, :-3]):
        warnings.warn(
            "the channels of 'observation' are not a stack of consecutive RGB frames, "
            "yet only the last three are read",
            stacklevel=1,
        )
    return stacks[:, -3:]


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        table = Table(file.path, file.columns, "action")
        obs = table.take("observation")
        if len(obs.shape) == 3 and obs.shape[0] > 3 and obs.shape[0] % 3 == 0:
            obs = obs.converted(newest_frames, (3, *obs.shape[1:]), obs.dtype)
        observations = {"obs": obs}
        if "physics" in table.columns:
            observations["physics"] = table.take("physics")
        yield timestep_run(table, np.array([table.rows]), observations, layout="CHW")
