"""Long jobs: threads that run ahead, and progress bars."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def ahead(work: Callable[[Job], Result], jobs: Iterable[Job], threads: int) -> Iterator[Result]:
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


def progress_bar(label: str, total: int, unit: str = "B") -> Any:
    """A tqdm bar that appears only once the work has taken two seconds."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=2, leave=False)
