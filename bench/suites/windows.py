"""Windows that may cross episodes: frames for world models, and state vectors."""

import math
from dataclasses import replace

from bench.harness import ADD, LOOP, SAMPLE, Harness, Race
from bench.report import Report, Timing
from bench.work import FRAMES, STATES, Work

DREAMER = Work("16×64 windows of frames", FRAMES, 32_000, 16, 64)
IMAGINATION = replace(DREAMER, name="1024×8 windows of frames", batch=1024, length=8)
ONE_ENV = Work("256×4 windows of states, 1 env", STATES, 1_000_000, 256, 4)
MANY_ENVS = replace(ONE_ENV, name="256×4 windows of states, 16 envs", envs=16)
WORKS = DREAMER, IMAGINATION, ONE_ENV, MANY_ENVS

GRAPH, STORM, COMPILED = "gpubuf, CUDA graph", "STORM's method", "torch gather, compiled"
PEERS = ["TorchRL", "SheepRL", "Flashbax", "torch gather"]


def run(harness: Harness, report: Report) -> None:
    ours = ["gpubuf", "gpubuf, out="] + [GRAPH] * harness.cuda
    for work in WORKS:
        others = [STORM, COMPILED] if work.images else []
        race = harness.race(report, work, ours + PEERS + others, peaks=bool(work.images))
        floors = harness.floors(work)
        if work.images:
            _judge_frames(harness, report, race, floors[SAMPLE])
        else:
            race.demand(report, LOOP, 2)
            if not harness.cuda:
                race.demand(report, LOOP, 3, ["SheepRL"])
        if work is not IMAGINATION:  # its adds are the same as DREAMER's
            race.demand(report, ADD, 10, ["TorchRL"])
            if harness.cuda:
                race.demand(report, ADD, 2, ["TorchRL", "Flashbax"])
        race.rows["floor"] = {}
        for call, us in floors.items():
            race.times[call]["floor"] = Timing(us, us, us)
        race.show(report, headline=work is not ONE_ENV)


def _judge_frames(harness: Harness, report: Report, race: Race, floor: float) -> None:
    work, ours = race.work, race.us(SAMPLE)
    stored = race.stored.get("gpubuf", math.nan) / (work.capacity * work.step_bytes)
    report.at_most(f"{work.name}: storage over payload", stored, 1.01)
    peak = race.peaks.get("gpubuf", math.nan) / work.batch_bytes[1]
    report.at_most(f"{work.name}: peak memory of a draw over its output", peak, 1.1)
    if not harness.cuda:
        race.demand(report, LOOP, 2)
        race.demand(report, LOOP, 1, [COMPILED])
        return
    if work is IMAGINATION:
        report.at_least(f"{work.name}, sample: share of copy bandwidth", floor / ours, 0.9)
    else:
        report.at_most(f"{work.name}, sample: µs, eager", ours, 40)
        report.at_most(f"{work.name}, sample: µs, in a graph", race.us(SAMPLE, GRAPH), 26)
    for call in (LOOP, SAMPLE):
        (peer, note), ours, least = race.fastest(call), race.us(call), harness.floors(work)[call]
        name = f"{work.name}, {call}: speed over the fastest library"
        met, note = peer >= 2 * ours or ours <= 1.1 * least, f"{note}; {ours / least:.2f} floors"
        report.judge(name, peer / ours, "≥ 2, or within 10% of the floor", met, note)
        race.demand(report, call, 20, [STORM])
