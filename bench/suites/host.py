"""What the calls of a training loop cost the host on the CUDA path.

On a GPU they run for real, but are not waited for. Without one, they run through Triton's own
launcher into the driver of the simgpu emulator, which returns at once.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from bench import standin
from bench.harness import Harness
from bench.hot_calls import HotCall, hot_calls
from bench.report import Report

CALLS = 100  # in a turn: few enough that a GPU's queue never fills


@contextmanager
def _cuda_path(harness: Harness) -> Iterator[Callable[[], AbstractContextManager[Any]]]:
    """Gives the context in which calls are timed."""
    if harness.cuda:
        yield nullcontext
        return
    import simgpu

    simgpu.install()
    standin.install()
    try:
        yield simgpu.dry
    finally:
        standin.uninstall()


def _trivial_launch(device: torch.device) -> Callable[[], Any]:
    from bench.trivial import store_one

    cell = torch.zeros(1, device=device)
    return lambda: store_one[(1,)](cell)


def _turn(
    harness: Harness, call: Callable[[], Any], gain: Callable[[], Any] | None = None
) -> float:
    """The median microseconds of a call, after `gain`."""
    times = []
    for _ in range(CALLS):
        if gain:
            gain()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    if harness.cuda:
        torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def run(harness: Harness, report: Report) -> None:
    try:
        with _cuda_path(harness) as timed:
            trivial = _trivial_launch(harness.device)
            trivial()
            # Frames are small, so that allocating a batch costs here what it does on a GPU.
            for hot in hot_calls(side=8, rows=256):
                _measure(harness, report, hot, trivial, timed)
    except ModuleNotFoundError as error:
        report.judge(
            "Host time", float("nan"), "see each call", False, f"needs a GPU or {error.name}"
        )


def _measure(
    harness: Harness, report: Report, hot: HotCall, trivial: Callable[[], Any], timed: Any
) -> None:
    from bench.counting import device_work

    print(f"  {hot.name}", flush=True)
    hot.call()
    with timed():
        turns = [
            (_turn(harness, trivial), _turn(harness, hot.call, hot.gain))
            for _ in range(2 * harness.rounds)
        ]
        if hot.gain:
            hot.gain()
        work = len(device_work(hot.call))
    unit, us = map(statistics.median, zip(*turns, strict=True))
    row = {"Call": hot.name, "Device work": work, "At most": hot.work, "Host, µs": us}
    report.add("The CUDA path's cost to the host", row | {"A trivial launch, µs": unit})
    report.at_most(f"{hot.name}: host time in trivial launches", us / unit, hot.time)
