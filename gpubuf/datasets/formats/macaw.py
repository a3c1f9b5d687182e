"""MACAW: the raw ring of a replay buffer, in which each episode is stored last step first."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import Column, File, concatenate
from gpubuf.datasets.formats.table import Table, differs, whole_file
from gpubuf.errors import FormatError


def matches(file: File) -> bool:
    return file.columns.keys() >= {"mc_rewards", "terminal_discounts"}


def rotated(column: Column, first: int) -> Column:
    return concatenate([column.cut(first, len(column)), column.cut(0, first)])


def discount_factor(file: File) -> np.float32:
    column = (file.constants | file.columns).get("discount_factor")
    if column is None or len(column) * column.row_bytes > 8 or column.dtype.kind not in "if":
        raise FormatError(f"{file.path}: has no number 'discount_factor'")
    return np.float32(column.read().flat[0])


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        table = whole_file(file, "actions")
        obs, after = table.peek("obs"), table.peek("next_obs")
        # Time limits set no flag. A stored episode starts at its last step, where one step's
        # discount remains, or wherever a row does not lead into the row before it.
        gamma = discount_factor(file)
        whole = table.values("terminal_discounts").astype(np.float32) == gamma
        starts = differs(after, rotated(obs, table.rows - 1))
        if 0 < gamma < 1:
            starts |= whole
        else:
            starts |= differs(
                *(rotated(table.peek("terminal_obs"), n) for n in (0, table.rows - 1))
            )
        # The oldest episode is the one whose last steps were overwritten, if there is one.
        # Starting the ring at any episode also rejoins the one that wraps around.
        remnants = np.flatnonzero(starts & ~whole)
        first = int(remnants[0] if len(remnants) == 1 else starts.argmax())
        key = "dones" if "dones" in table.columns else "terminals"
        terminated = np.roll(table.flags(key), -first)
        columns = {k: rotated(c, first) for k, c in table.columns.items() if len(c) == table.rows}
        table.peek("rewards")
        table = Table(file.path, columns, "actions")
        yield Run(
            table.where,
            table.lengths(first=np.roll(starts, -first)),
            {"obs": table.take("obs")},
            table.results("rewards"),
            table.columns,
            terminated,
            final="successor",
            successors={"obs": table.take("next_obs")},
            backwards=True,
        )
