"""Minari: `episode_<i>` groups in hdf5, or an Arrow or Parquet file for each episode.

There is one more observation than actions; the tables pad the other columns to match.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpubuf.datasets.align import Run, Unopened
from gpubuf.datasets.containers.arrow import Arrow
from gpubuf.datasets.containers.column import Column, File, Shape
from gpubuf.datasets.containers.pictures import decoded, first_picture
from gpubuf.datasets.formats.table import Table, episode_groups, numbered_groups
from gpubuf.datasets.refusals import MOST_LISTED, Refusal, blaming
from gpubuf.errors import FormatError

TUPLE_MEMBER = re.compile(r"(?<=/)_index_(?=\d+(/|$))")  # hdf5's "_index_0" is Arrow's "0"


def is_minari(file: File) -> bool:
    if isinstance(file, Arrow):
        return file.columns.keys() >= {"rewards", "terminations", "truncations"}
    return any(numbered_groups(file, "episode_"))


def space_shapes(key: str, space: dict[str, Any]) -> dict[str, Shape]:
    """The shape of every array in a serialised Gymnasium space."""
    if "subspaces" in space:
        inner = space["subspaces"]
        members = inner.items() if isinstance(inner, dict) else enumerate(inner)
        return {k: v for name, s in members for k, v in space_shapes(f"{key}/{name}", s).items()}
    if space["type"] == "MultiDiscrete":
        return {key: np.shape(space["nvec"])}
    shape = space["n"] if space["type"] == "MultiBinary" else space.get("shape", ())
    return {key: tuple(int(size) for size in np.atleast_1d(shape))}


class Metadata:
    """What `metadata.json` says. An hdf5 file can be read without it."""

    def __init__(self, path: Path, required: bool) -> None:
        self.path = path
        self.shapes: dict[str, Shape] = {}
        self.episodes = 0
        if not path.exists():
            if required:
                raise FormatError(f"{path}: is missing, and with it the shapes of the arrays")
            return
        with blaming(path):
            content = json.loads(path.read_bytes())
            self.episodes = int(content.get("total_episodes", 0))
            if self.episodes > MOST_LISTED:
                raise Refusal(f"counts over {MOST_LISTED:,} episodes")
            for key in ("observation", "action"):
                if f"{key}_space" in content:
                    self.shapes |= space_shapes(f"{key}s", json.loads(content[f"{key}_space"]))


def restored(column: Column, shape: Shape | None, flattened: bool, where: str) -> Column:
    """A column in its space's shape: unflattened, or decoded from JPEG."""
    if column.shape == shape or not len(column) or column.is_text:
        return column
    if flattened and shape is not None and math.prod(shape) == math.prod(column.shape):
        return replace(column, shape=shape)
    # Frames that all encode to the same size are stored as plain rows of bytes.
    encoded = column.dtype.hasobject or (column.dtype == np.uint8 and len(column.shape) == 1)
    if encoded and shape is None:
        first = first_picture(column, where)
        shape = None if first is None else first.shape
    if shape is None:
        return column
    if encoded and len(shape) >= 2:
        return decoded(column, shape)
    if math.prod(shape) != math.prod(column.shape):
        raise FormatError(f"{where}: has rows of {column.shape}, but its space says {shape}")
    return column


def minari_run(table: Table, metadata: Metadata, padded: bool) -> Run:
    table.columns = {TUPLE_MEMBER.sub("", key): column for key, column in table.columns.items()}
    for key, column in (table.find("observations") | table.find("actions")).items():
        where = f"{table.where}, {key!r}"
        table.columns[key] = restored(column, metadata.shapes.get(key), padded, where)
    table.peek("rewards")
    terminated, truncated = table.flags("terminations"), table.flags("truncations")
    if padded and (terminated[-1] or truncated[-1]):
        raise FormatError(f"{table.where}: the last row is not padding; rows are lost or shuffled")
    lengths = np.array([table.rows + (not padded)])
    run = table.run(lengths, table.group("observations"), terminated, truncated)
    # The spaces are declared, so what is not bytes is meant not to be.
    typed = (run.extras | run.observations).items()
    run.declared = {key: c.field for key, c in typed if c.is_numeric and c.dtype != np.uint8}
    return run


def scan_hdf5(file: File) -> list[Run]:
    metadata = Metadata(file.path.parent / "metadata.json", required=False)
    tables = episode_groups(file, "episode_").values()
    if len(tables) < metadata.episodes:
        raise FormatError(
            f"{file.path}: cut off: has {len(tables)} episodes, "
            f"but {metadata.path.name} counts {metadata.episodes}"
        )
    return [minari_run(table, metadata, padded=False) for table in tables]


def refuse_parts(folder: Path, name: str, count: int) -> Run:
    raise FormatError(f"{folder / name}: has {count} data files, not one")


def in_order(folder: Path, metadata: Metadata, runs: dict[str, Run]) -> Iterator[Run | Unopened]:
    """Each episode that the metadata counts must have exactly one file, if it is chosen."""
    parts = Counter(path.parent.name for path in folder.glob("*/part-*"))
    for name in map(str, range(metadata.episodes)):
        run = runs.pop(name, None)
        if parts[name] != 1:
            yield Unopened(partial(refuse_parts, folder, name, parts[name]))
        elif run is not None:
            yield run
    yield from runs.values()


def minari_episodes(files: Iterable[File]) -> Iterator[Run | Unopened]:
    datasets: dict[Path, tuple[Metadata, dict[str, Run]]] = {}
    for file in files:
        if not isinstance(file, Arrow):
            yield from scan_hdf5(file)
            continue
        folder, name = file.path.parents[1], file.path.parent.name
        if folder not in datasets:
            datasets[folder] = Metadata(folder / "metadata.json", required=True), {}
        metadata, runs = datasets[folder]
        if name in runs:
            refuse_parts(folder, name, 2)
        runs[name] = minari_run(Table(file.path, file.columns, "actions"), metadata, padded=True)
    for folder, (metadata, runs) in datasets.items():
        yield from in_order(folder, metadata, runs)
