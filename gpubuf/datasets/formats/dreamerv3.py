"""DreamerV3's replay: npz chunks of one env's steps, linked by the ids in their names.

The reward and flags arrive with an observation, but the action is the one taken from it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats import dreamer
from gpubuf.datasets.formats.table import Table, check_rows
from gpubuf.errors import FormatError

DREAMERV3_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(?P<id>\w+)-(?P<next>\w+)-(?P<rows>\d+)")


class Chunk(NamedTuple):
    table: Table
    successor: str | None


def matches(file: File) -> bool:
    keys = file.columns.keys()
    signed = (
        DREAMERV3_NAME.fullmatch(file.path.stem)
        or "stepid" in keys
        or keys >= {"reset", "is_first", "id"}
    )
    return isinstance(file, Npz) and bool(signed)


def needed(key: str) -> bool:
    return not re.fullmatch(dreamer.BOOKKEEPING, key)


def read_chunk(file: File) -> tuple[str, Chunk]:
    table = Table(file.path, file.columns, "action")
    table.peek("is_first")
    name = DREAMERV3_NAME.fullmatch(file.path.stem)
    if name is None:
        return str(file.path), Chunk(table, None)
    # Chunks from 2023 are saved whole, with uninitialised memory after the rows in the name.
    rows = int(name["rows"])
    if rows > table.rows:
        raise FormatError(f"{file.path}: cut off: has {table.rows} rows, and its name says {rows}")
    for key in filter(needed, table.columns):
        check_rows(table.where, key, table.columns[key], table.rows)
    columns = {key: c.cut(0, rows) for key, c in table.columns.items() if len(c) == table.rows}
    folder = file.path.parent
    successor = f"{folder}/{name['next']}" if name["next"].strip("0") else None
    return f"{folder}/{name['id']}", Chunk(Table(file.path, columns, "action"), successor)


def scan(files: Iterable[File]) -> Iterator[Run]:
    chunks: dict[str, Chunk] = {}
    for key, chunk in map(read_chunk, files):
        # Each checkpoint saved an unfinished chunk again: the fullest copy contains the others.
        copies = [chunks.get(key, chunk), chunk]
        chunks[key] = max(copies, key=lambda c: (c.table.rows, c.successor is not None))
    continued = {chunk.successor for chunk in chunks.values()}
    link: str | None
    for link in [key for key in chunks if key not in continued]:
        chain = []
        while link in chunks:
            table, link = chunks.pop(link)
            chain.append(table)
        yield dreamer.dreamer_run(Table.join(chain, needed), late_action=False)
    for chunk in chunks.values():
        raise FormatError(f"{chunk.table.where}: the links in the chunks' names form a loop")
