"""Whether gpubuf's training loop slows down as the buffer grows."""

from dataclasses import replace

from bench.harness import Harness, note_faults
from bench.report import Report, micros
from bench.suites import episodes, priorities, windows
from bench.work import Work, fitting

SMALL, LARGE = 10_000, 10_000_000


def run(harness: Harness, report: Report) -> None:
    with_episodes = [work for work, *_ in episodes.CASES if work is not episodes.SCALED]
    for work in (*windows.WORKS, *with_episodes, *priorities.WORKS):
        print(f"  {work.name}", flush=True)
        _compare(harness, report, work, min(LARGE, fitting(work, 2e9 if harness.quick else 4e9)))


def _compare(harness: Harness, report: Report, work: Work, large: int) -> None:
    sizes = {"Small": SMALL, "Large": large}
    loops = {
        k: harness.enter("gpubuf", replace(work, capacity=n))[0].loop for k, n in sizes.items()
    }
    times = harness.time(loops)
    note_faults(report, work.name, times)
    report.add(
        f"The training loop at {SMALL:,} steps and in a large buffer",
        {"Work": work.name, "Large buffer's steps": f"{large:,}"} | times,
    )
    name = f"{work.name}: time at {large:,} steps over that at {SMALL:,}"
    report.at_most(name, micros(times["Large"]) / micros(times["Small"]), 2)
