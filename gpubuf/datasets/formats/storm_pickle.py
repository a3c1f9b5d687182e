"""STORM's demonstrations: a pickled dict whose rows hold the action that led to each frame.

No row holds an episode's first frame, so its first action and reward belong to no step.
"""

from collections.abc import Iterable, Iterator

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.pickles import Pickle
from gpubuf.datasets.formats.table import Table


def matches(file: File) -> bool:
    return isinstance(file, Pickle) and file.columns.keys() >= {"obs", "action", "reward", "done"}


def storm_run(file: File) -> Run:
    table = Table(file.path, file.columns, "action")
    table.peek("reward")
    done, timeouts = table.flags("done"), table.time_limits()
    observations, results = {"obs": table.take("obs")}, table.results("reward")
    return Run(
        table.where,
        table.lengths(last=done | timeouts),
        observations,
        results,
        table.columns,
        done & ~timeouts,  # "done" is either kind of ending
        timeouts,
        late=(*results, "terminated", "truncated", "life_loss"),
    )


def scan(files: Iterable[File]) -> Iterator[Run]:
    return map(storm_run, files)
