"""Dreamer, DreamerV2, dreamerv3-torch and 64-pixel V-D4RL: one npz of time steps an episode."""

import re
from collections.abc import Iterable, Iterator

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File, NamedColumns
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.formats.table import Table
from gpubuf.datasets.formats.timesteps import opens_with_filler, timestep_run

DREAMER_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]+-\d+")
DREAMER_FLAGS = {"is_first", "is_last", "is_terminal"}
DREAMER_RESULTS = r"action(/.*)?|reward|discount|is_first|is_last|is_terminal"
BOOKKEEPING = r"log[_/].*|logprob|(dyn|enc|dec|infos?)/.*|deter|stoch|logit|stepid|consec|reset|id"
DREAMER_UNOBSERVED = re.compile(f"{DREAMER_RESULTS}|{BOOKKEEPING}")
VD4RL_ROWS = 501


def matches(file: File) -> bool:
    keys = file.columns.keys()
    if not isinstance(file, Npz) or not keys >= {"action", "reward"}:
        return False
    named = DREAMER_NAME.fullmatch(file.path.stem)
    return bool(named or (keys & {"is_terminal", "discount"} and opens_with_filler(file)))


def dreamer_run(table: Table, *, late_action: bool) -> Run:
    observations = table.observations_but(DREAMER_UNOBSERVED)
    first, last = (table.flags(key, required=False) for key in ("is_first", "is_last"))
    lengths = table.lengths(first=first, last=last)
    return timestep_run(
        table, lengths, observations, late_action=late_action, with_action=["logprob"]
    )


def trim_marks(columns: NamedColumns) -> NamedColumns:
    """V-D4RL's converter writes a whole episode's flags even for a last episode that is short."""
    marks = DREAMER_FLAGS & columns.keys()
    rows = len(columns["action"]) if "action" in columns else VD4RL_ROWS
    if rows < VD4RL_ROWS and all(len(columns[key]) == VD4RL_ROWS for key in marks):
        return columns | {key: columns[key].cut(0, rows) for key in marks}
    return columns


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        yield dreamer_run(Table(file.path, trim_marks(file.columns), "action"), late_action=True)
