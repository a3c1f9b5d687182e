"""Checkpoints beside the disk's own speed, and stores that are not on the device."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpubuf
from bench.checks import require
from bench.contenders import Contender
from bench.harness import SAMPLE, Harness, host_peak, note_faults, noting
from bench.probes import probe
from bench.report import Report, micros
from bench.suites.windows import DREAMER, IMAGINATION
from bench.work import fitting

CHUNK = 16 << 20
WRITE, READ = "disk: write and fsync", "disk: read, cold"
SAVE, AGAIN, LOAD = "gpubuf: save", "gpubuf: save after 1% new steps", "gpubuf: load"
Jobs = dict[str, tuple[Callable[[], Any], Callable[[], Any]]]  # an untimed step, then the job


def run(harness: Harness, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _checkpoints(harness, report, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        found = probe("outgrow", folder)
    report.add("A store on disk, in a process under RLIMIT_DATA", found)
    works = found["In memory"].startswith("refused") and found["On disk"].startswith("right")
    ratio = found["Store, MB"] / found["Limit, MB"]
    wanted = "> 1, where a store in memory fails"
    report.judge("A store on disk over its process's memory", ratio, wanted, works and ratio > 1)
    for work in (DREAMER, IMAGINATION) if harness.cuda else ():
        name = "gpubuf, host store"
        race = harness.race(report, work, [name])
        race.show(report)
        share = work.batch_bytes[0] / race.us(SAMPLE, name) / harness.upload_bandwidth
        note = f"of {harness.upload_bandwidth / 1e3:.1f} GB/s"
        report.at_least(f"{work.name}, host store: share of upload bandwidth", share, 0.7, note)


def _flush(folder: Path, evict: bool = False) -> None:
    """Put a folder's files on the disk, and with `evict` drop them from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()  # or the next job would pay for the last one's writes


def _loads(name: str, folder: Path, load: Callable[[], Any]) -> Jobs:
    return {
        f"{name}, cold": (partial(_flush, folder, evict=True), load),
        f"{name}, warm": (load, load),
    }


def _disk_jobs(folder: Path, size: int) -> Jobs:
    chunk = bytearray(np.random.default_rng(0).bytes(CHUNK))

    def write() -> None:
        folder.mkdir()
        with (folder / "bytes").open("wb", buffering=0) as file:
            for start in range(0, size, CHUNK):
                file.write(memoryview(chunk)[: size - start])
        _flush(folder)

    def read() -> None:
        with (folder / "bytes").open("rb", buffering=0) as file:
            while file.readinto(chunk):
                pass

    def keep() -> None:
        with (folder / "bytes").open("rb", buffering=0) as file:
            file.readinto(np.empty(size, np.uint8))

    jobs: Jobs = {WRITE: (partial(_empty, folder), write)}
    return (
        jobs
        | _loads("disk: read", folder, read)
        | _loads("disk: read into new memory", folder, keep)
    )


def _our_jobs(folder: Path, ours: Any) -> Jobs:
    save, news = partial(ours.buffer.save, folder), ours.block(0, ours.work.ring // 100)
    return {
        SAVE: (partial(_empty, folder), save),
        AGAIN: (partial(ours.extend, news), save),
    } | _loads(LOAD, folder, partial(gpubuf.Buffer.load, folder, device=ours.device))


def _torchrl_jobs(folder: Path, peer: Any) -> Jobs:
    """`dumps` does not sync. `loads` refills storage that exists, so it allocates nothing."""
    dumps = partial(peer.buffer.dumps, folder)
    return {
        "TorchRL: dumps, which does not sync": (partial(_empty, folder), dumps),
        "TorchRL: dumps, then fsync": (partial(_empty, folder), lambda: (dumps(), _flush(folder))),
    } | _loads("TorchRL: loads in place", folder, partial(peer.buffer.loads, folder))


def _checkpoints(harness: Harness, report: Report, folder: Path) -> None:
    work = replace(DREAMER, capacity=fitting(DREAMER, 0.5e9 if harness.quick else 1e9))
    size, absent = work.capacity * work.step_bytes, {}
    ours: Any = harness.enter("gpubuf", work)[0]
    jobs = _disk_jobs(folder / "disk", size) | _our_jobs(folder / "ours", ours)
    with noting(absent, "TorchRL"):
        peer: Contender = harness.enter("TorchRL", work)[0]
        jobs |= _torchrl_jobs(folder / "torchrl", peer)
    prepare, calls = ({name: job[i] for name, job in jobs.items()} for i in (0, 1))
    times = harness.time(calls, prepare=prepare) | absent
    note_faults(report, "checkpoints", times, only="gpubuf")
    for name, result in times.items():
        speed = None if name == AGAIN else size / micros(result)
        row = {"Job": name, "Time": result, "MB/s": speed}
        report.add(f"Checkpoints of {size / 1e6:,.0f} MB", row)

    loaded = gpubuf.Buffer.load(folder / "ours", device=harness.device).steps()
    for key, values in ours.buffer.steps().items():
        require(torch.equal(loaded.pop(key), values), f"the checkpoint changed {key}")
    us = {name: micros(result) for name, result in times.items()}
    report.at_least("Save: share of the disk's speed", us[WRITE] / us[SAVE], 0.8)
    report.at_least("Cold load: share of the disk's speed", us[READ] / us[f"{LOAD}, cold"], 0.8)
    report.at_most(
        "Save after 1% new steps: share of a full save's time", us[AGAIN] / us[SAVE], 0.05
    )
    extra = host_peak(partial(ours.buffer.save, folder / "host"))
    extra += harness.peak(partial(ours.buffer.save, folder / "device")) if harness.cuda else 0
    note = "this system does not report peaks" if math.isnan(extra) else ""
    report.at_most("Extra memory while saving, MB", extra / 1e6, 256, note)
