"""Long jobs: threads, and progress bars."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 8
QUIET_SECONDS = 2
_thread = threading.local()


def in_parallel(
    job: Callable[[Item], object], items: Sequence[Item], *, enabled: bool = True
) -> None:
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


def ahead(work: Callable[[Item], Result], jobs: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map` on threads. Unlike an executor's own, it holds only as many jobs as it has threads."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(work, job))
            del job
            if len(pending) == threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def progress(label: str, total: int, unit: str = "B") -> Any:
    """A tqdm bar that appears only on long work."""
    from tqdm import tqdm

    class Bar(tqdm):
        # tqdm's own lock is shared with forked processes, and one that is killed may keep it.
        _lock = threading.RLock()
        monitor_interval = 0

    return Bar(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=QUIET_SECONDS,
        leave=False,
        miniters=1,
    )
