"""Threads and progress bars."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

MOST_THREADS = 8
QUIET_SECONDS = 2
_thread = threading.local()


def in_parallel(job: Callable[[T], object], items: Sequence[T], *, enabled: bool = True) -> None:
    """Call `job` on every item. Threads suffice, as zlib and Pillow release the GIL.

    A call made from inside a job runs inline, so the outermost loop with several items gets the
    cores. No pool outlives the call, which keeps forking safe.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, MOST_THREADS, len(items))
    queue = iter(items)

    def work() -> None:
        _thread.busy = True
        for item in queue:
            job(item)

    if threads < 2 or not enabled or getattr(_thread, "busy", False):
        for item in queue:
            job(item)
        return
    with ThreadPoolExecutor(threads) as pool:
        for worker in [pool.submit(work) for _ in range(threads)]:
            worker.result()


def progress(label: str, total: int, unit: str) -> Any:
    """A tqdm bar that appears only once the work has proved long."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, unit=unit, delay=QUIET_SECONDS, leave=False)
