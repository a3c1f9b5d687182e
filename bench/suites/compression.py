"""Compressed frames: how many fit in a budget, and what they cost to add and to draw."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import gpubuf
from bench import frames
from bench.checks import require
from bench.harness import ADD, SAMPLE, Harness, noting
from bench.report import Report
from bench.suites.windows import DREAMER

DESIGN, HELD_OUT, CONTROL = "Atari, design", "Atari, held out", "DeepMind Control"
SOURCES = {
    DESIGN: {game: partial(frames.atari, game) for game in frames.ATARI_DESIGN},
    HELD_OUT: {game: partial(frames.atari, game) for game in frames.ATARI_HELD_OUT},
    CONTROL: {task: partial(frames.control, task) for task in frames.CONTROL},
    "Crafter": {"Crafter": frames.crafter},
}
CLASSIC = "cartpole-swingup", "cheetah-run", "walker-walk"
LIVE = 16_384  # enough frames that a ring's fixed costs do not set its ratio
TIMED = "Pong", "walker-walk"
OURS, PEER = "gpubuf, compressed", "TorchRL, compressed"


def run(harness: Harness, report: Report) -> None:
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    footage = {}
    for group, name, source in _sources(report):
        ratios[group][name] = _ratio(harness, report, group, name, source)
        if name in TIMED:
            footage[name] = source

    def median(group: str, names: tuple[str, ...] = ()) -> float:
        values = [ratios[group].get(name, math.nan) for name in names or SOURCES[group]]
        return math.nan if any(map(math.isnan, values)) else statistics.median(values)

    report.at_least("Median ratio on Atari, design games", median(DESIGN), 10)
    report.at_least("Median ratio on Atari, held-out games", median(HELD_OUT), 10)
    report.at_least("Median ratio on DeepMind Control, all domains", median(CONTROL), 3.5)
    report.at_least("Median ratio on cartpole, cheetah and walker", median(CONTROL, CLASSIC), 3.5)
    noise = torch.randint(256, (1024, 64, 64, 3), dtype=torch.uint8)
    kept = _ratio(harness, report, "Noise", "uniform bytes", noise)
    report.at_least("Frames of noise kept, over those that raw storage keeps", kept, 0.8)
    for name in TIMED:
        _time(harness, report, name, footage.get(name))


def _sources(report: Report) -> Iterator[tuple[str, str, torch.Tensor]]:
    for group, loaders in SOURCES.items():
        for name, load in loaders.items():
            row, source = {"Group": group, "Source": name}, None
            with noting(row, "Ratio"):
                source = torch.from_numpy(np.ascontiguousarray(load()))
            if source is None:
                report.add("Ratios", row)
            else:
                yield group, name, source


def _ratio(harness: Harness, report: Report, group: str, name: str, source: torch.Tensor) -> float:
    """Live frames times frame bytes over `max_bytes`, once the bytes have run out.

    A first pass finds the budget that holds about LIVE frames. The capacity is a quarter more, as
    a user who wants the bytes to be the limit would set it. The source plays in a loop.
    """
    print(f"  {name}", flush=True)
    source, frame, capacity = source.to(harness.device), source[0].nbytes, LIVE * 5 // 4

    def filled(budget: int, passes: int) -> gpubuf.Buffer:
        image = gpubuf.Image(tuple(source.shape[1:]), max_bytes=budget)
        buffer = gpubuf.Buffer({"obs": image}, capacity, device=harness.device)
        for _ in range(passes):
            buffer.extend({"obs": source}, env=0)
        return buffer

    budget = int(LIVE * frame / filled(2 * capacity * frame, 1).compression_ratio("obs"))
    buffer = filled(budget, capacity // len(source) + 1)
    count = len(buffer)
    require(count < capacity, f"{name}: the capacity ran out before the bytes did")
    newest = source[torch.arange(-count, 0) % len(source)]
    require(torch.equal(buffer.steps()["obs"], newest), f"{name}: frames came back changed")
    ratio = count * frame / budget
    row = {"Group": group, "Source": name, "Ratio": ratio, "Live frames": count}
    report.add("Ratios", row | {"Ratio over all of nbytes": count * frame / buffer.nbytes})
    return ratio


def _time(harness: Harness, report: Report, name: str, footage: torch.Tensor | None) -> None:
    title, slowdown, lead, note = f"16×64 windows of {name}", math.nan, math.nan, "no frames"
    adding = math.nan
    if footage is not None:
        work = replace(DREAMER, name=title, capacity=16_000, footage=footage)
        race = harness.race(report, work, ["gpubuf", OURS, PEER], (ADD, SAMPLE))
        ours, (peer, note) = race.us(SAMPLE, OURS), race.fastest(SAMPLE, [PEER])
        adding = race.us(ADD, OURS) / race.us(ADD)
        slowdown, lead = ours / race.us(SAMPLE), peer / ours
        for contender, row in race.rows.items():
            row.pop("Storage over payload", None)  # the budget here is roomy on purpose
            row["Sample over compressed gpubuf's"] = race.us(SAMPLE, contender) / ours
        race.show(report)
    report.at_most(f"{title}, sample: time over raw storage's", slowdown, 1.5)
    report.at_most(f"{title}, add: time over raw storage's", adding, 5)
    if harness.cuda:
        report.at_least(f"{title}, sample: speed over TorchRL's compressed storage", lead, 10, note)
