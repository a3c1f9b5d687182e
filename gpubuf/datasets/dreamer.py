"""Dreamer, DreamerV2, dreamerv3-torch and 64-pixel V-D4RL: one npz of time steps an episode."""

import re
from collections.abc import Iterable, Iterator

from gpubuf.datasets.align import Run, name_observations
from gpubuf.datasets.columns import File
from gpubuf.datasets.npz import Npz
from gpubuf.datasets.table import Columns, Table, lengths_from
from gpubuf.datasets.timesteps import timestep_run

NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]+-\d+")
MARKS = {"is_first", "is_last", "is_terminal"}
RESULTS = re.compile(r"action(/.*)?|reward|discount|is_first|is_last|is_terminal")
BOOKKEEPING = re.compile(r"log[_/].*|logprob|(dyn|enc|dec|infos?)/.*|stepid|consec|reset|id")
VD4RL_ROWS = 501


def matches(file: File) -> bool:
    keys = file.columns.keys()
    signed = NAME.fullmatch(file.path.stem) or keys & {*MARKS, "discount"}
    return isinstance(file, Npz) and keys >= {"action", "reward"} and bool(signed)


def describe(table: Table, *, late_action: bool) -> Run:
    """Every key that has no other meaning is an observation."""
    keys = [k for k in table.columns if not RESULTS.fullmatch(k) and not BOOKKEEPING.fullmatch(k)]
    observations = name_observations({key: table.columns.pop(key) for key in keys})
    first, last = (table.flags(key, required=False) for key in ("is_first", "is_last"))
    lengths = lengths_from(first=first, last=last)
    return timestep_run(table, lengths, observations, late_action=late_action)


def trim_marks(columns: Columns) -> Columns:
    """V-D4RL's converter writes a whole episode's flags even for a last episode that is short."""
    marks = MARKS & columns.keys()
    rows = len(columns["action"]) if "action" in columns else VD4RL_ROWS
    if rows < VD4RL_ROWS and all(len(columns[key]) == VD4RL_ROWS for key in marks):
        return columns | {key: columns[key].cut(0, rows) for key in marks}
    return columns


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        yield describe(Table(file.path, trim_marks(file.columns), "action"), late_action=True)
