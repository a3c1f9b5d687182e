"""OGBench: flat arrays in which `terminals` marks time limits, as published or as loaded.

In a published file the flagged row is the final observation. OGBench's loader either flags the row
before it too and adds `valids`, or drops it and adds `next_observations`. For a single task it also
adds `rewards`, and `masks`, which are 0 where the task is solved.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats import d4rl
from gpubuf.datasets.formats.table import whole_file


def matches(file: File) -> bool:
    """With rewards but none of the loader's keys, `terminals` could mean either kind of ending."""
    keys = file.columns.keys()
    signed = "rewards" not in keys or bool(keys & {"masks", "valids"})
    return isinstance(file, Npz) and keys >= {"observations", "actions", "terminals"} and signed


def ogbench_run(file: File) -> Run:
    table = whole_file(file, "actions")
    last = table.flags("terminals")
    solved = ~table.flags("masks") if "masks" in table.columns else np.zeros_like(last)
    if "next_observations" in table.columns:
        return d4rl.transitions_run(table, last, solved, last & ~solved)
    lengths = table.lengths(last=~table.flags("valids") if "valids" in table.columns else last)
    observations, results = {"obs": table.take("observations")}, table.results("rewards")
    return Run(table.where, lengths, observations, results, table.columns, solved)


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        yield replace(
            ogbench_run(file), splits=["val" if file.path.stem.endswith("-val") else "train"]
        )
