"""STORM's demonstrations: a pickled dict that does not say how it is aligned, so rows stay put."""

from collections.abc import Iterable, Iterator

from gpubuf.datasets.align import Run
from gpubuf.datasets.columns import File
from gpubuf.datasets.pickles import Pickle
from gpubuf.datasets.table import Table, lengths_from


def matches(file: File) -> bool:
    return isinstance(file, Pickle)


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        table = Table(file.path, file.columns, "action")
        table.peek("reward")
        done = table.flags("done")
        yield Run(
            table.where,
            lengths_from(last=done),
            {"obs": table.take("obs")},
            table.results("reward"),
            table.columns,
            terminated=done,
            final="verbatim",
        )
