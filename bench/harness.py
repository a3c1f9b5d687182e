"""Builds contenders, checks their batches, and times them in turn."""

import ctypes
import gc
import math
import re
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from bench import checks
from bench.contenders import ENTRIES, Contender, build
from bench.report import Report, Result, Row, Timing, micros
from bench.work import Work

Call = Callable[[], Any]
LOOP, ADD, SAMPLE = "add, then sample", "add", "sample"


def reason(error: Exception) -> str:
    """One line about a failure, without the paths of this machine."""
    if isinstance(error, ModuleNotFoundError):
        return f"not installed: {error.name}"
    traceback.print_exception(error, limit=-3)
    text = re.sub(r"(?<![\w.])/[\w.@+-]+/\S*", "…", str(error).partition("\n")[0])
    return f"failed: {type(error).__name__}: {text[:160]}"


@contextmanager
def noting(problems: dict[str, Any], name: str) -> Iterator[None]:
    """Record a failure under a name, and go on."""
    try:
        yield
    except Exception as error:
        problems[name] = reason(error)


def process_bytes(key: str) -> int:
    """A size from the kernel's account of this process, such as "VmRSS"."""
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10


def host_peak(call: Call) -> float:
    """The most resident bytes that a call adds, where the system can tell."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # memory that was freed but kept would hide the call's
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return math.nan
    before = process_bytes("VmRSS")
    call()
    return max(0, process_bytes("VmHWM") - before)


@dataclass
class Race:
    """The times of several contenders on one work, by call and then by contender."""

    work: Work
    times: dict[str, dict[str, Result]] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)
    stored: dict[str, float] = field(default_factory=dict)  # bytes
    peaks: dict[str, float] = field(default_factory=dict)  # bytes that a draw allocates

    def us(self, call: str, name: str = "gpubuf") -> float:
        return micros(self.times[call][name])

    def fastest(self, call: str, names: Iterable[str] | None = None) -> tuple[float, str]:
        """The best time among some peers, by default the libraries, and a note on whose it is."""
        if names is None:
            names = [name for name in self.rows if ENTRIES[name].library]
        times = {name: self.us(call, name) for name in names}
        absent = [name for name, us in times.items() if math.isnan(us)]
        us, best = min(((times[n], n) for n in times if n not in absent), default=(math.nan, ""))
        return us, "; ".join(filter(None, [best, *(f"{name} did not run" for name in absent)]))

    def demand(
        self, report: Report, call: str, factor: float, peers: list[str] | None = None
    ) -> None:
        """The target that gpubuf is `factor` times as fast as the fastest of the peers."""
        us, note = self.fastest(call, peers)
        rival = "the fastest library" if peers is None else " and ".join(peers)
        name = f"{self.work.name}, {call}: speed over {rival}"
        report.at_least(name, us / self.us(call), factor, note)

    def show(self, report: Report, headline: bool = False) -> None:
        work = self.work
        title = f"{work.name} ({work.capacity:,} steps, {work.envs:,} env{'s' * (work.envs > 1)})"
        for name, row in self.rows.items():
            times = {call.capitalize(): times[name] for call, times in self.times.items()}
            report.add(title, {"Contender": name} | times | row)
        if headline:
            report.headlines[work.name] = self.times[LOOP]


class Harness:
    def __init__(self, device: torch.device, quick: bool) -> None:
        self.device, self.quick, self.cuda = device, quick, device.type == "cuda"
        self.rounds, self.turn = (3, 0.02) if quick else (9, 0.05)

    def _clock(self, call: Call, count: int, settle: Call | None) -> float:
        """Seconds a call, until the device has finished."""
        start = time.perf_counter()
        for _ in range(count):
            call()
        if settle:
            settle()
        if self.cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    def time(
        self,
        calls: Mapping[str, Call],
        settle: Mapping[str, Call] | None = None,
        prepare: Mapping[str, Call] | None = None,
    ) -> dict[str, Result]:
        """Warm each call up, then give each a turn in every round.

        Args:
            settle: waits for work that a call left running outside torch.
            prepare: untimed steps before calls. With it, calls are long jobs that run once a turn,
                after one round that warms up.
        """
        results: dict[str, Result] = {}
        clocks = {n: partial(self._clock, calls[n], settle=(settle or {}).get(n)) for n in calls}
        counts, turns = dict.fromkeys(calls, 1), {name: [] for name in calls}
        for name in () if prepare else calls:
            with noting(results, name):
                clocks[name](2)  # JAX may compile again for the state that a call returns
                while (each := clocks[name](counts[name])) * counts[name] < self.turn / 4:
                    counts[name] *= 4
                counts[name] = math.ceil(self.turn / each)
        for _ in range(self.rounds + bool(prepare)):
            for name in [name for name in calls if name not in results]:
                with noting(results, name):
                    if prepare and name in prepare:
                        prepare[name]()
                    elif counts[name] > 1:
                        clocks[name](1)  # the last contender's turn has cooled the caches
                    turns[name].append(clocks[name](counts[name]) * 1e6)
        turns = {name: us[1:] if prepare else us for name, us in turns.items()}
        return {
            name: results.get(name) or Timing(statistics.median(us), min(us), max(us))
            for name, us in turns.items()
        }

    def copy_time(self, size: int, source: str | torch.device) -> float:
        """Microseconds to copy so many random bytes to the device."""
        origin = torch.rand(size // 4, device=source)
        origin = origin.pin_memory() if self.cuda and origin.is_cpu else origin
        copy = partial(torch.empty_like(origin, device=self.device).copy_, origin, True)
        return micros(self.time({"copy": copy})["copy"])

    @cached_property
    def bandwidth(self) -> float:
        """Bytes read plus bytes written in a microsecond, by a large copy on the device."""
        size = 1 << (30 if self.cuda else 28)
        return 2 * size / self.copy_time(size, self.device)

    @cached_property
    def upload_bandwidth(self) -> float:
        """Bytes in a microsecond from pinned host memory to a GPU."""
        return (1 << 28) / self.copy_time(1 << 28, "cpu")

    @cached_property
    def _least(self) -> float:
        return self.copy_time(64, self.device)

    def floor(self, moved: float, uploaded: float = 0) -> float:
        """Microseconds to move so many bytes, and no less than the smallest copy takes."""
        bus = uploaded / self.upload_bandwidth if self.cuda and uploaded else 0
        return max(moved / self.bandwidth, bus, self._least)

    def floors(self, work: Work) -> dict[str, float]:
        step = work.step_bytes * work.envs
        add = self.floor(2 * step, 0 if work.tensors else step)
        sample = self.floor(sum(work.batch_bytes))
        return {LOOP: add + sample, ADD: add, SAMPLE: sample}

    def peak(self, call: Call) -> float:
        """The most bytes that a call adds on the device."""
        if not self.cuda:
            return host_peak(call)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def enter(self, name: str, work: Work) -> tuple[Contender, str]:
        """A contender whose ring has wrapped and whose batch is right, and that batch's form."""
        contender = build(name, work, self.device)
        added = contender.fill()
        batch = contender.unpack(contender.sample())
        return contender, checks.check_batch(work, batch, self.device, added)

    def race(
        self,
        report: Report,
        work: Work,
        names: Iterable[str],
        calls: Iterable[str] = (LOOP, ADD, SAMPLE),
        peaks: bool = False,
    ) -> Race:
        print(f"  {work.name}", flush=True)
        gc.collect()
        race, ready, problems = Race(work, rows={name: {} for name in names}), {}, {}
        for name, row in race.rows.items():
            with noting(problems, name):
                ready[name], row["Batch"] = self.enter(name, work)
                race.stored[name] = ready[name].nbytes
                row["Storage over payload"] = race.stored[name] / work.capacity / work.step_bytes
                if peaks and not (self.cuda and ready[name].own_allocator):
                    held = [ready[name].sample() for _ in range(2)]  # so that none is recycled
                    race.peaks[name] = self.peak(ready[name].sample)
                    del held
                    row["Peak of a draw over its output"] = race.peaks[name] / work.batch_bytes[1]
        settle = {name: contender.settle for name, contender in ready.items()}
        for call in calls:
            method = {LOOP: "loop", ADD: "add_next", SAMPLE: "sample"}[call]
            race.times[call] = self.time({n: getattr(c, method) for n, c in ready.items()}, settle)
        for name, contender in ready.items() if work.prioritized else ():
            with noting(problems, name):
                favoured = contender.sample()
                contender.update(favoured, contender.place(torch.full((work.batch,), 1e14)))
                checks.check_favoured(*map(contender.unpack, (favoured, contender.sample())))
        for call, times in race.times.items():
            times.update(problems)
            note_faults(report, f"{work.name}, {call}", times, only="gpubuf")
        return race


def note_faults(report: Report, what: str, times: Mapping[str, Result], only: str = "") -> None:
    """Fail the run for each failed call whose name begins with `only`."""
    for name, result in times.items():
        if isinstance(result, str) and name.startswith(only):
            report.faults.append(f"{what}, {name}: {result}")
