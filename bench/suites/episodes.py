"""Draws that respect episodes: windows within them, transitions and hindsight goals."""

import math
from dataclasses import replace

import torch

from bench.harness import LOOP, Harness, Race
from bench.report import Report
from bench.work import GOALS, STATES, Work

SB3 = "Stable-Baselines3"
WITHIN = Work("256×4 windows within episodes", STATES, 1_000_000, 256, 4, "within", episode=500)
STACKED = Work(
    "256 3-step transitions of stacked frames, uint8",
    {"obs": (84, 84, 3)},
    10_000,
    256,
    kind="transitions",
    episode=100,
    n_step=3,
    stack=3,
    pixels=torch.uint8,
)
SCALED = replace(STACKED, name=STACKED.name.replace("uint8", "float32"), pixels=torch.float32)
HINDSIGHT = Work("256 hindsight transitions", GOALS, 1_000_000, 256, 1, "hindsight", 16, 50)
MASSIVE = Work(
    "32,768 transitions", STATES, 1_000_000, 32_768, 1, "transitions", 4096, 50, tensors=True
)

# Each work, the peers that its target names, the factor, and further peers.
CASES = [
    (WITHIN, ["TorchRL"], 15, []),
    (STACKED, ["TorchRL", SB3], 2, []),
    (SCALED, ["TorchRL", SB3], 2, []),
    (HINDSIGHT, [SB3], 10, []),
    (MASSIVE, ["TorchRL"], 3, [SB3]),
]


def run(harness: Harness, report: Report) -> None:
    for work, rivals, factor, others in CASES:
        race = harness.race(report, work, ["gpubuf", *rivals, *others])
        race.show(report, headline=work in (STACKED, HINDSIGHT))
        race.demand(report, LOOP, factor, rivals)
        if work is STACKED:
            _judge_memory(report, race, rivals)


def _judge_memory(report: Report, race: Race, rivals: list[str]) -> None:
    work, ours = race.work, race.stored.get("gpubuf", math.nan)
    leanest = min((race.stored[name] for name in rivals if name in race.stored), default=math.nan)
    once = ours / (work.capacity * work.stack * work.example["obs"].nbytes)
    note = f"the peers store next stacks too; {once:.4f} of one stack a step"
    report.at_most(f"{work.name}: memory over the leaner peer's", ours / leanest, 1 / 3, note)
