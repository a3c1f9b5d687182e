"""What the benchmark asks of a contender. Each task has a fresh process, in that one's Python."""

import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.loaders.base import Batch, Contender, Episode

TRIAL_SECONDS = 2


def share_cores(workers: int) -> None:
    """torch's own threads would only take the cores from the workers."""
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) - workers))


def write(contender: Contender, files: list[str]) -> None:
    contender.write(Episode(**np.load(file)) for file in files)


def steady_rate(batches: Iterator[Batch], workers: int) -> float:
    """Workers deliver together, so whole rounds of them are counted, after the first."""

    def one_round() -> int:
        return sum(1 for _ in islice(batches, max(1, workers)))

    one_round()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TRIAL_SECONDS:
        count += one_round()
    return count / seconds


def trials(contender: Contender, numbers: list[int], batch_file: str) -> dict[str, Any]:
    """Try each number of workers. Then save the batch of these clips, for checking."""
    contender.open()
    tried = []
    for workers in contender.worker_counts:
        share_cores(workers)
        start = time.perf_counter()
        next(batches := contender.endless(workers))
        wait = time.perf_counter() - start
        tried.append({"workers": workers, "wait_s": wait, "rate": steady_rate(batches, workers)})
        del batches  # which ends its workers
    np.savez(batch_file, **contender.at(numbers)._asdict())
    return {"trials": tried, "versions": {name: version(name) for name in contender.packages}}


def first_epoch(contender: Contender, workers: int) -> dict[str, Any]:
    """When each batch arrives, in seconds from before the dataset is opened."""
    share_cores(workers)
    contender.compile()
    start = time.perf_counter()
    contender.open()
    seen = [(time.perf_counter() - start, len(batch.frames)) for batch in contender.epoch(workers)]
    return {"arrivals": [seconds for seconds, _ in seen], "clips": sum(n for _, n in seen)}


def main(request_file: Path) -> None:
    """The answer replaces the request, since peers write to the standard output."""
    request = json.loads(request_file.read_text())
    module, name = request["contender"].split(".")
    kind = getattr(importlib.import_module(f"bench.loaders.{module}"), name)
    task = {"write": write, "trials": trials, "first_epoch": first_epoch}[request["task"]]
    answer = task(kind(Path(request["path"]), tuple(request["size"])), **request["options"])
    request_file.write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
