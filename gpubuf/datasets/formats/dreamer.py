"""Dreamer's npz files of time steps: episodes until DreamerV2, and chunks from DreamerV3 on.

dreamerv3-torch and 64-pixel V-D4RL write episodes too. A chunk holds one env's steps, and links
to the next by the ids in its name. Its action is the one taken from the row's observation.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats.table import Table
from gpubuf.datasets.formats.timesteps import opens_with_filler, timestep_run
from gpubuf.errors import FormatError

DREAMER_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]+-\d+")
DREAMERV3_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(?P<id>\w+)-(?P<next>\w+)-(?P<rows>\d+)")
DREAMER_FLAGS = {"is_first", "is_last", "is_terminal"}
DREAMER_RESULTS = r"action(/.*)?|reward|discount|is_first|is_last|is_terminal"
BOOKKEEPING = r"log[_/].*|logprob|(dyn|enc|dec|infos?)/.*|deter|stoch|logit|stepid|consec|reset|id"
DREAMER_UNOBSERVED = re.compile(f"{DREAMER_RESULTS}|{BOOKKEEPING}")
VD4RL_ROWS = 501


def is_dreamer(file: File) -> bool:
    keys = file.columns.keys()
    if not isinstance(file, Npz) or not keys >= {"action", "reward"}:
        return False
    named = DREAMER_NAME.fullmatch(file.path.stem)
    return bool(named or (keys & {"is_terminal", "discount"} and opens_with_filler(file)))


def dreamer_run(table: Table, *late: str) -> Run:
    observations = table.all_but(DREAMER_UNOBSERVED)
    first, last = (table.flags(key, required=False) for key in ("is_first", "is_last"))
    return timestep_run(table, table.lengths(first=first, last=last), observations, late)


def dreamer_runs(file: File) -> Iterator[Run]:
    if is_dreamerv3(file):  # the two share their keys but not their alignment
        raise FormatError(f"{file.path}: is a DreamerV3 chunk; its format is 'dreamerv3'")
    table = Table(file.path, file.columns, "action")
    # V-D4RL's converter writes a whole episode's flags even for a last episode that is short.
    for key in DREAMER_FLAGS & table.columns.keys():
        if table.rows < len(table.columns[key]) == VD4RL_ROWS:
            table.columns[key] = table.columns[key].cut(0, table.rows)
    yield dreamer_run(table, "action", "logprob")


class Chunk(NamedTuple):
    table: Table
    successor: str | None


def is_dreamerv3(file: File) -> bool:
    keys = file.columns.keys()
    signed = (
        DREAMERV3_NAME.fullmatch(file.path.stem)
        or "stepid" in keys
        or keys >= {"reset", "is_first", "id"}
    )
    return isinstance(file, Npz) and bool(signed)


def needed(key: str) -> bool:
    return not re.fullmatch(BOOKKEEPING, key)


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
        table.peek(key)
    columns = {key: c.cut(0, rows) for key, c in table.columns.items() if len(c) == table.rows}
    folder = file.path.parent
    successor = f"{folder}/{name['next']}" if name["next"].strip("0") else None
    return f"{folder}/{name['id']}", Chunk(Table(file.path, columns, "action"), successor)


def dreamerv3_runs(files: Iterable[File]) -> Iterator[Run]:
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
        yield dreamer_run(Table.join(chain, needed))
    for chunk in chunks.values():
        raise FormatError(f"{chunk.table.where}: the links in the chunks' names form a loop")
