"""Minari: `episode_<i>` groups in hdf5, or an Arrow or Parquet file for each episode.

There is one more observation than actions; the tables pad the other columns to match.
"""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpubuf.datasets.align import Run, name_observations
from gpubuf.datasets.arrow import Arrow
from gpubuf.datasets.columns import Column, File, Shape, blaming, require
from gpubuf.datasets.table import Table, episode_groups, has_groups
from gpubuf.errors import FormatError
from gpubuf.work import in_parallel

TUPLE_MEMBER = re.compile(r"(?<=/)_index_(?=\d+(/|$))")  # hdf5's "_index_0" is Arrow's "0"


def matches(file: File) -> bool:
    if isinstance(file, Arrow):
        return file.columns.keys() >= {"rewards", "terminations", "truncations"}
    return has_groups(file, "episode_")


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
            for key in ("observation", "action"):
                if f"{key}_space" in content:
                    self.shapes |= space_shapes(f"{key}s", json.loads(content[f"{key}_space"]))


def decode_jpeg(data: Any) -> np.ndarray:
    image = require("PIL.Image", "pillow", "Reading JPEG frames")
    return np.asarray(image.open(io.BytesIO(data), formats=["JPEG"]))


def decode_jpegs(shape: Shape, encoded: np.ndarray) -> np.ndarray:
    frames = np.empty((len(encoded), *shape), np.uint8)

    def decode(row: int) -> None:
        frame = decode_jpeg(encoded[row])
        if frame.shape != shape:
            raise ValueError(f"a JPEG frame has shape {frame.shape}, not {shape}")
        frames[row] = frame

    in_parallel(decode, range(len(frames)))
    return frames


def restored(column: Column, shape: Shape | None, flattened: bool, where: str) -> Column:
    """A column in its space's shape: unflattened, or decoded from JPEG."""
    if column.shape == shape or not len(column) or column.dtype.kind in "SU":
        return column
    if flattened and shape is not None and math.prod(shape) == math.prod(column.shape):
        return Column(column.pieces, shape, column.dtype)
    # Frames that all encode to the same size are stored as plain rows of bytes.
    encoded = column.dtype.hasobject or (column.dtype == np.uint8 and len(column.shape) == 1)
    if encoded and shape is None:
        first = column.read(0, 1)[0]
        with blaming(where):
            shape = decode_jpeg(first).shape if bytes(first[:3]) == b"\xff\xd8\xff" else None
    if shape is None:
        return column
    if encoded and len(shape) >= 2:
        return column.converted(partial(decode_jpegs, shape), shape, np.uint8)
    if math.prod(shape) != math.prod(column.shape):
        raise FormatError(f"{where}: has rows of {column.shape}, but its space says {shape}")
    return column


def describe(table: Table, metadata: Metadata, padded: bool) -> Run:
    table.columns = {TUPLE_MEMBER.sub("", key): column for key, column in table.columns.items()}
    for key, column in (table.find("observations") | table.find("actions")).items():
        where = f"{table.where}, {key!r}"
        table.columns[key] = restored(column, metadata.shapes.get(key), padded, where)
    table.peek("rewards")
    terminated, truncated = table.flags("terminations"), table.flags("truncations")
    if padded and (terminated[-1] or truncated[-1]):
        raise FormatError(f"{table.where}: the last row is not padding; rows are lost or shuffled")
    return Run(
        table.where,
        np.array([table.rows + (not padded)]),
        name_observations(table.group("observations")),
        table.results("rewards"),
        table.columns,
        terminated,
        truncated,
        typed=True,
    )


def scan(files: Iterable[File]) -> Iterator[Run]:
    datasets: dict[Path, Metadata] = {}
    for file in files:
        padded = isinstance(file, Arrow)
        folder = file.path.absolute().parents[1 if padded else 0]
        if folder not in datasets:
            datasets[folder] = Metadata(folder / "metadata.json", required=padded)
            if padded:
                check_parts(folder, datasets[folder])
        metadata = datasets[folder]
        if padded:
            yield describe(Table(file.path, file.columns, "actions"), metadata, padded)
            continue
        tables = list(episode_groups(file, "episode_", "actions"))
        if len(tables) < metadata.episodes:
            raise FormatError(
                f"{file.path}: cut off: has {len(tables)} episodes, "
                f"but {metadata.path.name} counts {metadata.episodes}"
            )
        yield from (describe(table, metadata, padded) for table in tables)


def check_parts(folder: Path, metadata: Metadata) -> None:
    """Each episode that the metadata counts must have exactly one file."""
    parts = Counter(path.parent.name for path in folder.glob("*/part-*"))
    for episode in map(str, range(metadata.episodes)):
        if parts[episode] != 1:
            raise FormatError(f"{folder / episode}: has {parts[episode]} data files, not one")
