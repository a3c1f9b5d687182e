"""Rows that are dm_env time steps, as ExORL, V-D4RL and Dreamer store them.

Each row has the action, reward and discount that led into its observation, so an episode's first
row has fillers for them.
"""

from typing import Literal

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.table import Columns, Table, as_float


def timestep_run(
    table: Table,
    lengths: np.ndarray,
    observations: Columns,
    *,
    layout: Literal["CHW"] | None = None,
    late_action: bool = True,
) -> Run:
    results = table.results("reward")
    terminated = None
    if "discount" in table.columns:
        discount = table.values("discount")
        terminated = discount == 0
        plain = terminated | (discount == 1)
        plain[lengths.cumsum() - lengths] = True  # fillers
        column = as_float(table.take("discount"))
        (table.columns if plain.all() else results)["discount"] = column
    if "is_terminal" in table.columns:
        terminated = table.flags("is_terminal")
    late = ("reward", "discount", "terminated", *(results if late_action else ()))
    return Run(
        table.where, lengths, observations, results, table.columns, terminated,
        late=late, layout=layout,
    )  # fmt: skip
