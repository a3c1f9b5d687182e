"""OGBench: flat arrays without rewards. The row flagged in `terminals` is a time limit's last."""

from collections.abc import Iterable, Iterator

from gpubuf.datasets.align import Run
from gpubuf.datasets.columns import File
from gpubuf.datasets.npz import Npz
from gpubuf.datasets.table import Table, lengths_from
from gpubuf.errors import FormatError


def matches(file: File) -> bool:
    return isinstance(file, Npz) and file.columns.keys() >= {"observations", "actions", "terminals"}


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        if added := sorted(file.columns.keys() & {"valids", "next_observations", "rewards"}):
            raise FormatError(
                f"{file.path}: has {added}, so it is not one of OGBench's own files, and its "
                "'terminals' may mean something else. If it has a row for each transition, "
                "pass format='d4rl'"
            )
        table = Table(file.path, file.columns, "actions")
        lengths = lengths_from(last=table.flags("terminals"))
        observations = {"obs": table.take("observations")}
        yield Run(table.where, lengths, observations, table.results("rewards"), table.columns)
