"""V-D4RL: hdf5 shards of time steps, cut by row count, so an episode may span two of them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats import dreamer
from gpubuf.datasets.formats.table import Table, whole_file
from gpubuf.datasets.formats.timesteps import timestep_run
from gpubuf.errors import FormatError

FIRST_STEP, MIDDLE_STEP, LAST_STEP = range(3)
KEYS = ("observation", "action", "reward", "discount", "step_type")


def matches(file: File) -> bool:
    return file.columns.keys() >= {"step_type", "observation", "action"}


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


def scan(files: Iterable[File]) -> Iterator[Run]:
    shards: dict[Path, dict[Path, tuple[Table, np.ndarray]]] = {}
    for file in files:
        if isinstance(file, Npz) and not matches(file):  # the 64-pixel form
            yield from dreamer.scan([file])
        else:
            shards.setdefault(file.path.parent, {})[file.path] = read_shard(file)
    for folder in shards.values():
        chains: list[list[Path]] = []
        for path in sorted(folder, key=shard_numbers):
            if chains and folder[path][1][0] != FIRST_STEP and follows(path, chains[-1][-1]):
                chains[-1].append(path)
            else:
                chains.append([path])
        for chain in chains:
            table = Table.join([folder[path][0] for path in chain], KEYS.__contains__)
            kinds = np.concatenate([folder[path][1] for path in chain])
            lengths = table.lengths(first=kinds == FIRST_STEP, last=kinds == LAST_STEP)
            yield timestep_run(table, lengths, {"obs": table.take("observation")}, layout="CHW")
            for file in table.peek("step_type").files:
                file.close()  # reading the discounts opened it again
