"""Pickles with STORM's keys whose rows hold the action taken from each frame, and stay put."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpubuf.datasets.align import Run, flags_at
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats import storm_pickle


def matches(file: File) -> bool:
    """Only a next observation shows it. Other such pickles must be named with format=."""
    return storm_pickle.matches(file) and "next_obs" in file.columns


def scan(files: Iterable[File]) -> Iterator[Run]:
    for run in map(storm_pickle.storm_run, files):
        ends = run.lengths.cumsum() - 1
        assert run.truncated is not None
        run.truncated[ends] = ~flags_at(run.terminated, ends)  # no row is a final observation
        yield replace(run, final="verbatim", late=())
