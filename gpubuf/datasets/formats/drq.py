"""The time steps of DrQ-v2 and its descendants.

ExORL, URLB and DrQ-v2 write an npz for each episode. V-D4RL writes hdf5 shards that are cut by row
count, so an episode may span two of them.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import Column, File
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats import dreamer
from gpubuf.datasets.formats.table import Table, whole_file
from gpubuf.datasets.formats.timesteps import opens_with_filler, timestep_run
from gpubuf.datasets.frames import layout_of
from gpubuf.datasets.refusals import Refusal
from gpubuf.errors import FormatError

EXORL_NAME = re.compile(r"[^_]+_\d+_\d+")
SKILLS = ("skill", "task", "z")  # URLB stores each with the action that it chose
FIRST_STEP, MIDDLE_STEP, LAST_STEP = range(3)
SHARD_KEYS = ("observation", "action", "reward", "discount", "step_type")


def is_exorl(file: File) -> bool:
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


def exorl_runs(files: Iterable[File]) -> Iterator[Run]:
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
        yield timestep_run(table, table.lengths(), observations, ("action", *SKILLS), "CHW")


def shard_numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.stem)]


def follows(path: Path, earlier: Path) -> bool:
    """Whether no shard is missing in between. Joining across a gap would invent a transition."""
    pairs = zip(shard_numbers(path), shard_numbers(earlier), strict=False)
    steps = (a - b for a, b in pairs if a != b)
    return path.parent == earlier.parent and next(steps, 1) == 1


def read_shard(file: File) -> tuple[Table, np.ndarray]:
    table = whole_file(file, "action")
    kinds = table.values("step_type")
    if not np.isin(kinds, (FIRST_STEP, MIDDLE_STEP, LAST_STEP)).all():
        raise FormatError(f"{file.path}: 'step_type' should hold only 0, 1 and 2")
    return table, kinds.astype(np.int8)


def vd4rl_runs(files: Iterable[File]) -> Iterator[Run]:
    shards: dict[Path, tuple[Table, np.ndarray]] = {}
    for file in files:
        if isinstance(file, Npz) and "step_type" not in file.columns:  # the 64-pixel form
            yield from dreamer.dreamer_runs(file)
        else:
            shards[file.path] = read_shard(file)
    folders = list(dict.fromkeys(path.parent for path in shards))
    chains: list[list[Path]] = []
    for path in sorted(shards, key=lambda path: (folders.index(path.parent), shard_numbers(path))):
        if chains and shards[path][1][0] != FIRST_STEP and follows(path, chains[-1][-1]):
            chains[-1].append(path)
        else:
            chains.append([path])
    for chain in chains:
        tables, parts = zip(*(shards[path] for path in chain), strict=True)
        table, kinds = Table.join(tables, SHARD_KEYS.__contains__), np.concatenate(parts)
        lengths = table.lengths(first=kinds == FIRST_STEP, last=kinds == LAST_STEP)
        yield timestep_run(table, lengths, table.group("observation"), ["action"], "CHW")
        table.peek("step_type").segments[-1].file.close()  # reading the discounts opened it again
