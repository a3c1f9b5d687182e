"""Prioritized replay. Here the training loop is add, draw, and update the batch's priorities."""

from bench.harness import LOOP, Harness
from bench.report import Report
from bench.work import STATES, Work

TRANSITIONS = Work(
    "256 prioritized transitions, with update",
    STATES,
    1_000_000,
    256,
    kind="transitions",
    episode=500,
    prioritized=True,
)
WINDOWS = Work(
    "16×64 prioritized windows, with update", STATES, 1_000_000, 16, 64, prioritized=True
)
WORKS = TRANSITIONS, WINDOWS


def run(harness: Harness, report: Report) -> None:
    for work in WORKS:
        peers = ["TorchRL", "Flashbax"] + ["cpprb"] * (not work.windows)
        race = harness.race(report, work, ["gpubuf", *peers])
        for name in peers:
            race.rows[name]["Loop over gpubuf's"] = race.us(LOOP, name) / race.us(LOOP)
        race.show(report, headline=work is TRANSITIONS)
        race.demand(report, LOOP, 3 if work is TRANSITIONS else 2)
