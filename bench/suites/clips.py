"""Shifts, clips, subsets, epochs and many sources, against plain draws and the floor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import torch
import torch.nn.functional as F

import gpubuf
from bench.checks import require
from bench.harness import SAMPLE, Call, Harness, note_faults, noting
from bench.report import Report, micros
from bench.suites.episodes import SB3, SCALED, STACKED, WITHIN
from bench.work import GAMMA, Work, nbytes
from gpubuf import Clips, Pixels, Transitions, Windows

SHIFT = 4
ROBOT = Work("96×96×3", {"obs": (96, 96, 3)}, 25_000, 256, kind="transitions", episode=125)


def run(harness: Harness, report: Report) -> None:
    for work in (STACKED, SCALED):
        _shifts(harness, report, work)
    _clips(harness, report)
    _subsets(harness, report)
    _sources(harness, report)


def _times(
    harness: Harness, report: Report, table: str, calls: dict[str, Call]
) -> dict[str, float]:
    print(f"  {table}", flush=True)
    times = harness.time(calls)
    note_faults(report, table, times, only="gpubuf")
    for name, time in times.items():
        report.add(table, {"Draw": name, "Time": time})
    return {name: micros(time) for name, time in times.items()}


def _corners(frames: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.arange(len(frames), device=frames.device), *torch.randint(
        2 * SHIFT + 1, (2, len(frames)), device=frames.device
    )


def _by_unfold(frames: torch.Tensor) -> torch.Tensor:
    rows, top, left = _corners(frames)
    padded = F.pad(frames, (SHIFT,) * 4, mode="replicate")
    return padded.unfold(2, frames.shape[2], 1).unfold(3, frames.shape[3], 1)[rows, :, top, left]


def _by_gather(frames: torch.Tensor) -> torch.Tensor:
    (_, top, left), (_, channels, height, width) = _corners(frames), frames.shape
    y, x = (
        (torch.arange(n, device=frames.device) + at[:, None] - SHIFT).clamp(0, n - 1)
        for n, at in ((height, top), (width, left))
    )
    index = (y[:, :, None] * width + x[:, None]).flatten(1)[:, None].expand(-1, channels, -1)
    return frames.flatten(2).gather(2, index).view(frames.shape)


def _shifts(harness: Harness, report: Report, work: Work) -> None:
    ours: Any = harness.enter("gpubuf", work)[0]
    sampler = partial(
        Transitions, ours.buffer, gamma=GAMMA, n_step=work.n_step, keys=["obs", "action"]
    )
    plain = Pixels(work.pixels, stack=work.stack)
    forms = {
        "plain": plain,
        "shift": replace(plain, shift=SHIFT),
        "crop": replace(plain, crop=(76, 76)),
    }
    calls = {
        f"gpubuf, {name}": partial(sampler(pixels=form).sample, work.batch)
        for name, form in forms.items()
    }
    ways: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "unfold": _by_unfold,
        "gather": _by_gather,
    }
    ways["compiled gather"] = torch.compile(_by_gather, dynamic=False)
    absent: dict[str, str] = {}
    for name in ("TorchRL", SB3):
        with noting(absent, name):
            # A peer shifts its bytes, which is quickest, and scales them afterwards.
            peer = harness.enter(name, replace(work, pixels=torch.uint8))[0]
            calls |= {
                f"{name}, then {way}": partial(_shifted, peer, shift, work.pixels)
                for way, shift in ways.items()
            }
    us = _times(harness, report, f"{work.name}, with a shift", calls)
    for name in ("shift", "crop"):
        report.at_most(
            f"{work.name}: time with a {name} over plain",
            us[f"gpubuf, {name}"] / us["gpubuf, plain"],
            1.15,
        )
    peers = {name: time for name, time in us.items() if "gpubuf" not in name and time == time}
    best = min(peers, key=peers.__getitem__, default="")
    lead = peers.get(best, float("nan")) / us["gpubuf, shift"]
    report.at_least(
        f"{work.name}, shifted: speed over the fastest library and shift",
        lead,
        4,
        "; ".join([best, *absent]),
    )
    if harness.cuda:
        share = harness.floors(work)[SAMPLE] / us["gpubuf, shift"]
        report.at_least(f"{work.name}, shifted: share of copy bandwidth", share, 0.85)


def _shifted(
    peer: Any, shift: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor]:
    batch = peer.unpack(peer.sample())
    frames = [shift(batch[key]) for key in ("obs", "next_obs")]
    return frames if dtype is torch.uint8 else [each.to(dtype).div_(255) for each in frames]


def _clips(harness: Harness, report: Report) -> None:
    buffer = harness.enter("gpubuf", ROBOT)[0].buffer  # type: ignore[attr-defined]
    samplers = {
        "2 frames and 16 actions": Clips(
            buffer, {"obs": [-1, 0], "action": range(-1, 15)}, keys=[]
        ),
        "4 frames at skip 5": Clips(
            buffer,
            {"obs": range(0, 20, 5), "action": torch.arange(20).view(4, 5)},
            pad=None,
            keys=[],
        ),
    }
    calls = {
        f"gpubuf, {name}": partial(sampler.sample, ROBOT.batch)
        for name, sampler in samplers.items()
    }
    for name, us in _times(harness, report, "256 clips of 96×96×3 frames", calls).items():
        batch = calls[name]()
        floor = harness.floor(nbytes(batch) + batch["obs"].numel() + batch["action"].nbytes)
        report.at_most(
            f"256 clips of {name.removeprefix('gpubuf, ')}: time over the floor", us / floor, 1.3
        )


def _subsets(harness: Harness, report: Report) -> None:
    for work in (
        WITHIN,
        replace(ROBOT, name="64×4 windows of frames", kind="within", batch=64, length=4),
    ):
        buffer = harness.enter("gpubuf", work)[0].buffer  # type: ignore[attr-defined]
        windows = partial(Windows, buffer, work.length, episodes="within")
        plain, part = windows(), windows(subset=buffer.episodes()["id"][::2])
        # Shuffling is timed too, spread over the epoch's batches.
        epochs = chain.from_iterable(plain.epoch(work.batch, drop_last=True) for _ in count())
        calls: dict[str, Call] = {
            "gpubuf": partial(plain.sample, work.batch),
            "gpubuf, a subset": partial(part.sample, work.batch),
        }
        us = _times(
            harness,
            report,
            f"{work.name}, from a subset and in epochs",
            calls | {"gpubuf, an epoch": epochs.__next__},
        )
        for name in ("a subset", "an epoch"):
            report.at_most(
                f"{work.name}, {name}: time over plain draws",
                us[f"gpubuf, {name}"] / us["gpubuf"],
                1.1,
                "1.1 allows for noise",
            )


def _sources(harness: Harness, report: Report) -> None:
    tasks, work = 200, replace(WITHIN, capacity=1000, episode=100)
    buffers = [harness.enter("gpubuf", work)[0].buffer for _ in range(tasks)]  # type: ignore[attr-defined]
    windows = partial(Windows, length=work.length, episodes="within")
    joined = gpubuf.Buffer(
        buffers[0].fields, tasks * work.capacity, num_envs=tasks, device=harness.device
    )
    for task, buffer in enumerate(buffers):
        joined.extend(buffer.steps(), env=task)
    mix, counts = gpubuf.Mix(*map(windows, buffers)), [1, 2] * (tasks // 2)
    calls = {
        "gpubuf, one source": partial(windows(buffers[0]).sample, sum(counts)),
        "gpubuf, Mix": partial(mix.sample, *counts),
        "gpubuf, one buffer with an env for each task": partial(
            windows(joined, select=gpubuf.ByEpisode()).sample, sum(counts)
        ),
    }
    require(
        len({call()["obs"].shape for call in calls.values()}) == 1, "the batches differ in shape"
    )
    one, mixed, recipe = _times(
        harness, report, "300×4 windows of states from 200 tasks", calls
    ).values()
    note = (
        f"a Mix takes {mixed / one:.0f} times as long, and the one-buffer recipe {recipe / one:.1f}"
    )
    report.at_most(
        "200 tasks, the faster way: time over one source", min(mixed, recipe) / one, 10, note
    )
