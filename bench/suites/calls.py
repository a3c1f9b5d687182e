"""Every public call on shapes that nothing was tuned to, ranked by its gap to the floor."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import gpubuf
from bench.harness import ADD, SAMPLE, Call, Harness, note_faults
from bench.probes import probe
from bench.report import Report, Result, Row, micros
from bench.suites import fronts
from bench.work import ALPHA, BETA, GAMMA, GOALS, Work, goal_reward, nbytes

CAMERAS = {"front": (96, 128, 3), "wrist": (96, 96, 3), "joints": (14,)}
SMALL = {f"sensor{i}": (1 + i % 7,) for i in range(20)}
SHAPES = [
    Work("84×84×1, 8 envs, 32×20", {"obs": (84, 84, 1)}, 24_000, 32, 20, envs=8),
    Work("224×224×3, 2 envs, 8×10", {"obs": (224, 224, 3)}, 1500, 8, 10, envs=2),
    Work("two cameras, 4 envs, tensors, 12×16", CAMERAS, 3000, 12, 16, envs=4, tensors=True),
    Work("72×96×3 to bfloat16, 24×33", {"obs": (72, 96, 3)}, 9000, 24, 33, pixels=torch.bfloat16),
    Work("20 small fields, 3 envs, 100×7", SMALL, 300_000, 100, 7, envs=3),
    Work("20 small fields, 3 envs, tensors, 100×7", SMALL, 300_000, 100, 7, envs=3, tensors=True),
    Work("11 floats, 1 env, 1×2", {"obs": (11,)}, 100_000, 1, 2),
    Work("48 floats, 8,192 envs, 4,096×5", {"obs": (48,)}, 819_200, 4096, 5, envs=8192),
    Work("376 floats, 100 transitions", {"obs": (376,)}, 100_000, 100, 1, "transitions", 5, 70),
]
SHAPES.append(replace(SHAPES[7], name="48 floats, 8,192 envs, tensors, 4,096×5", tensors=True))
OPTIONS = [
    Work("states, 12 envs, 200×10", GOALS, 240_000, 200, 10, "transitions", 12, 70),
    Work(
        "frames, 6 envs, 20×10", GOALS | {"obs": (84, 84, 1)}, 24_000, 20, 10, "transitions", 6, 70
    ),
]


def run(harness: Harness, report: Report) -> None:
    every = 2 if harness.quick else 1  # on a GPU, each shape compiles kernels of its own
    rows = [row for work in SHAPES[::every] for row in _shape_rows(harness, report, work)]
    rows += [row for work in OPTIONS[::every] for row in _option_rows(harness, report, work)]
    for row in sorted(rows, key=lambda row: -row["Over the floor"]):
        report.add("Calls, by their gap to the floor", row)
    rivalled = [row for row in rows if not math.isnan(row.get("Over the peer", math.nan))]
    for row in sorted(rivalled, key=lambda row: -row["Over the peer"])[:10]:
        report.add("The ten widest gaps to a peer", row)
    fronts.run(harness, report)
    _start(harness, report)


def _row(work: Work, call: str, result: Result, floor: float) -> Row:
    gap = micros(result) / floor if not isinstance(result, str) else math.inf
    row = {"Shape": work.name, "Call": call, "gpubuf": result}
    return row | {"Floor, µs": floor, "Over the floor": gap}


def _shape_rows(harness: Harness, report: Report, work: Work) -> Iterator[Row]:
    peers = ["TorchRL", *(["SheepRL", "torch gather"] if work.windows else ["Stable-Baselines3"])]
    if not harness.quick:
        peers.append("Flashbax")  # it compiles anew for every shape
    race = harness.race(report, work, ["gpubuf", *peers], (ADD, SAMPLE))
    for call, times in race.times.items():
        us, note = race.fastest(call, peers)
        rival = {"Best peer": note, "Its µs": us, "Over the peer": race.us(call) / us}
        yield _row(work, call, times["gpubuf"], harness.floors(work)[call]) | rival
        for name in peers:
            if isinstance(times[name], str) and call == ADD:
                report.add("Peers that did not run", {"Shape": work.name, name: times[name]})


def _option_rows(harness: Harness, report: Report, work: Work) -> Iterator[Row]:
    """Calls that no peer has in the same form. Draws come with an add, to keep their index busy."""
    print(f"  {work.name}", flush=True)
    ours: Any = harness.enter("gpubuf", replace(work, length=1))[0]
    for group in (_draws, _others):
        # Some of these calls change the buffer under the others, so each is timed on its own.
        for name, call, moved in group(ours, work):
            times = harness.time({name: call})
            note_faults(report, work.name, times)
            yield _row(work, name, times[name], harness.floor(moved))


def _draws(ours: Any, work: Work) -> Iterator[tuple[str, Call, float]]:
    buffer, size = ours.buffer, work.batch
    windows = partial(gpubuf.Windows, buffer, work.length)
    transitions = partial(gpubuf.Transitions, buffer, gamma=GAMMA)
    makers = {f"Windows, {m}": partial(windows, episodes=m) for m in ("within", "pad", "whole")}
    makers |= {
        "Windows": windows,
        "Windows, lag": partial(windows, lag=("action", "reward")),
        "Windows, first_only": partial(windows, first_only=("obs",)),
        "Windows, time_major": partial(windows, time_major=True),
        "Windows, stride": partial(windows, stride=3),
        "Transitions": transitions,
        "Transitions, 5 steps": partial(transitions, n_step=5),
        "Transitions, lookahead": partial(transitions, lookahead=8),
        "Transitions, returns": partial(transitions, returns=True),
    }
    for strategy in ("future", "final", "episode", "random"):
        hindsight = partial(gpubuf.Hindsight, buffer, goal_reward, gamma=GAMMA, strategy=strategy)
        makers[f"Hindsight, {strategy}"] = hindsight
    selectors = gpubuf.Prioritized(), gpubuf.Recent(1000), gpubuf.OnlineFirst(), gpubuf.Shuffled()
    for selector in (*selectors, gpubuf.ByEpisode()):
        makers[f"Windows, {type(selector).__name__}"] = partial(windows, select=selector)
    if work.images:
        for name, pixels in {
            "stack=4": gpubuf.Pixels(stack=4),
            "HWC float16": gpubuf.Pixels(torch.float16, layout="HWC"),
            "channels_last": gpubuf.Pixels(layout="channels_last"),
            "as added": None,
        }.items():
            makers[f"Windows, pixels {name}"] = partial(windows, pixels=pixels)

    def entry(name: str, draw: Call) -> tuple[str, Call, float]:
        batch = draw()
        frames = sum(v.numel() for key, v in batch.items() if work.images and key.endswith("obs"))
        small = sum(v.nbytes for key, v in batch.items() if not (frames and key.endswith("obs")))
        return (
            f"add, then {name}",
            lambda: (ours.add_next(), draw()),
            nbytes(batch) + frames + small,
        )

    for name, make in makers.items():
        yield entry(name, partial(make().sample, size))
    for interleave in (False, True):
        mix = gpubuf.Mix(windows(), windows(), interleave=interleave)
        yield entry("Mix" + ", interleaved" * interleave, partial(mix.sample, size - 7, 7))


def _others(ours: Any, work: Work) -> Iterator[tuple[str, Call, float]]:
    buffer, step_bytes = ours.buffer, 2 * work.step_bytes
    selector = gpubuf.Prioritized(ALPHA, BETA)
    sampler = gpubuf.Windows(buffer, work.length, select=selector)
    batch = sampler.sample(work.batch)
    starts, news = batch["start_id"], {"action": batch["action"]}
    priorities = torch.rand(work.batch, device=buffer.device)
    # These come before any add, which would overwrite the steps that they name.
    yield "at", partial(sampler.at, starts), nbytes(batch) + batch["id"].numel() * work.step_bytes
    yield "update", partial(buffer.update, batch["id"], news), 2 * nbytes(news)
    yield "Prioritized.update", partial(selector.update, starts, priorities), 2 * priorities.nbytes
    yield "ready", sampler.ready, 0
    yield "len", buffer.__len__, 0
    yield "state_dict, prioritized", sampler.state_dict, 2 * work.capacity * priorities.itemsize
    yield "stats", partial(buffer.stats, "action"), work.capacity * work.example["action"].nbytes
    yield "steps", buffer.steps, work.ring * step_bytes
    del sampler, selector

    step, mask = ours.step(work.episode - 1), (torch.arange(work.envs) % 3 > 0).numpy()
    final, moved = {key: step[key] for key in work.observations}, step_bytes * work.envs
    yield "add", partial(buffer.add, step), moved
    yield "add, masked", partial(buffer.add, step, mask=mask), step_bytes * int(mask.sum())
    yield "add, final", partial(buffer.add, step, final=final), moved + step_bytes
    block = ours.block(0, 100)
    yield "extend by 100", partial(buffer.extend, block), 100 * moved
    one = {key: values[:, 0].copy() for key, values in block.items()}
    yield "extend one env by 100", partial(buffer.extend, one, env=1), 100 * step_bytes
    yield "end_episode", buffer.end_episode, 0
    yield "clear", buffer.clear, 0


def _start(harness: Harness, report: Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (
            probe("start", harness.device.type, TRITON_CACHE_DIR=cache, NUMBA_CACHE_DIR=cache)
            for _ in range(2)
        )
    for name, found in {"empty": cold, "filled": warm}.items():
        report.add("A fresh process, after importing torch", {"Kernel cache": name} | found)
    report.at_most("Import and first batch beyond importing torch, s", warm["Total, s"], 1)
    if not harness.cuda:
        report.at_most("The same with an empty kernel cache, s", cold["Total, s"], 5)
    if harness.cuda:
        later = cold["Compiled later"] if cold["Kernels in the cache"] else math.nan
        report.at_most("Kernels compiled as the cursor moves and the batch size changes", later, 0)
