"""STORM's demonstrations: a pickled dict whose rows hold the action that led to each frame.

No row holds an episode's first frame, so its first action and reward belong to no step.
"""

from collections.abc import Iterator
from dataclasses import replace

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.pickles import Pickle
from gpubuf.datasets.formats.table import Table


def is_storm(file: File) -> bool:
    return isinstance(file, Pickle) and file.columns.keys() >= {"obs", "action", "reward", "done"}


def storm_runs(file: File) -> Iterator[Run]:
    table = Table(file.path, file.columns, "action")
    table.peek("reward")
    done, timeouts = table.flags("done"), table.time_limits()  # "done" is either kind of ending
    lengths, observations = table.lengths(last=done | timeouts), {"obs": table.take("obs")}
    late = ("action", "reward", "terminated", "truncated", "life_loss")
    yield table.run(lengths, observations, done & ~timeouts, timeouts, late=late)


def is_aligned(file: File) -> bool:
    """Only a next observation shows it. Other such pickles must be named with format=."""
    return is_storm(file) and "next_obs" in file.columns


def aligned_runs(file: File) -> Iterator[Run]:
    """The same keys, in rows that hold the action taken from each frame, and so stay put."""
    (run,) = storm_runs(file)
    ends = run.lengths.cumsum() - 1
    run.truncated[ends] = ~run.terminated[ends]  # no row is a final observation
    yield replace(run, final="verbatim", late=())
