"""ExORL, URLB and DrQ-v2: one npz of time steps for each episode."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import Column, File
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats import dreamer
from gpubuf.datasets.formats.table import Table
from gpubuf.datasets.formats.timesteps import opens_with_filler, timestep_run
from gpubuf.datasets.frames import layout_of
from gpubuf.datasets.refusals import Refusal

EXORL_NAME = re.compile(r"[^_]+_\d+_\d+")
SKILLS = ("skill", "task", "z")  # URLB stores each with the action that it chose


def matches(file: File) -> bool:
    keys = file.columns.keys()
    return (
        isinstance(file, Npz)
        and keys >= {"observation", "action", "discount"}
        and not keys & {"is_first", "image"}
        and not dreamer.DREAMER_NAME.fullmatch(file.path.stem)
        and bool(EXORL_NAME.fullmatch(file.path.stem) or opens_with_filler(file))
    )


def slides(stacks: np.ndarray) -> bool:
    """Whether each of `[N, 3k, H, W]` is the one before it, moved on by one RGB frame."""
    return np.array_equal(stacks[:-1, 3:], stacks[1:, :-3])


def is_stacked(obs: Column) -> bool:
    """The shape alone cannot tell a stack from several cameras."""
    planar = len(obs.shape) == 3 and layout_of(obs.shape, "CHW") == "CHW"
    return planar and obs.shape[0] > 3 and obs.shape[0] % 3 == 0 and all(map(slides, obs.slices()))


def newest_frames(stacks: np.ndarray) -> np.ndarray:
    if not slides(stacks):
        raise Refusal("is no stack of consecutive frames, though it is in the first episode")
    return stacks[:, -3:]


def scan(files: Iterable[File]) -> Iterator[Run]:
    stacked = None
    for file in files:
        table = Table(file.path, file.columns, "action")
        obs = table.take("observation")
        stacked = is_stacked(obs) if stacked is None else stacked
        if stacked:
            obs = obs.map(newest_frames, (3, *obs.shape[1:]), obs.dtype)
        observations = {"obs": obs}
        if "physics" in table.columns:
            observations["physics"] = table.take("physics")
        yield timestep_run(table, table.lengths(), observations, layout="CHW", with_action=SKILLS)
