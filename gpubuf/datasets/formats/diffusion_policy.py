"""Diffusion Policy: a zarr group of flat arrays, with no flags and no final observations."""

import re
from collections.abc import Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats.table import Table
from gpubuf.datasets.frames import image_for, looks_like_colour
from gpubuf.errors import FormatError

ENDS = "meta/episode_ends"
ACTION_OR_REWARD = re.compile(r"action(/.*)?|reward")


def zarr_runs(file: File) -> Iterator[Run]:
    ends = Table(file.path, file.columns, ENDS).counts(ENDS)
    data = {k.removeprefix("data/"): c for k, c in file.columns.items() if k.startswith("data/")}
    table, lengths = Table(file.path, data, "action"), np.diff(ends, prepend=0)
    if lengths.min() < 1 or ends[-1] != table.rows:
        raise FormatError(
            f"{file.path}: {ENDS!r} must rise to the {table.rows} rows of the arrays, "
            f"but is {np.array2string(ends, threshold=8)}"
        )
    run = table.run(lengths, table.all_but(ACTION_OR_REWARD), final="beyond")
    # PushT holds its bytes as float32. A value that is no byte is refused as it is read.
    colour = {key: c for key, c in run.observations.items() if looks_like_colour(key, c)}
    run.declared = {key: image_for(column.shape) for key, column in colour.items()}
    yield run
