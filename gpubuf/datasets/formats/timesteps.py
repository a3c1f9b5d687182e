"""Rows that are dm_env time steps, as ExORL, V-D4RL and Dreamer store them.

Each row has the action, reward and discount that led into its observation, so an episode's first
row has fillers for them.
"""

from collections.abc import Collection

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File, Layout, NamedColumns
from gpubuf.datasets.formats.table import Table, as_float


def opens_with_filler(file: File) -> bool:
    """Whether the first action and reward are zeros, and the last are not.

    Steps that are aligned already can have the same keys, so without a telling name this decides.
    """
    columns = [file.columns[key] for key in ("action", "reward") if key in file.columns]
    if not all(len(c) and c.is_numeric for c in columns) or columns[0].dtype.kind != "f":
        return False  # a discrete action of 0 is no sign
    if any(column.take(np.array([0])).any() for column in columns):
        return False
    return len(columns[0]) == 1 or any(c.take(np.array([len(c) - 1])).any() for c in columns)


def timestep_run(
    table: Table,
    lengths: np.ndarray,
    observations: NamedColumns,
    late: Collection[str],
    layout: Layout = "HWC",
) -> Run:
    """`late` names what arrives with an observation, besides the reward, discount and flag."""
    terminated, telling = None, False
    if "discount" in table.columns:
        discount = table.values("discount")
        terminated = discount == 0
        plain = terminated | (discount == 1)
        plain[lengths.cumsum() - lengths] = True  # fillers
        table.columns["discount"], telling = as_float(table.peek("discount")), not plain.all()
    if "is_terminal" in table.columns:
        terminated = table.flags("is_terminal")
    late = (*late, "reward", "discount", "terminated")
    run = table.run(lengths, observations, terminated, late=late, layout=layout)
    if telling:  # otherwise it says no more than `terminated`, and is an extra
        run.results["discount"] = run.extras.pop("discount")
    return run
