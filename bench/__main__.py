"""Check and time gpubuf beside its peers, and write the results as JSON, Markdown and a chart."""

import argparse
import datetime
import importlib
import os
import platform
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

import gpubuf
from bench import report
from bench.harness import Harness, reason

SUITES = "windows episodes priorities clips growth compression storage sb3 calls host".split()  # noqa: SIM905
# With these, glibc keeps the pages of freed batches, which makes the peers several times as fast.
KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
PACKAGES = "torch triton numba numpy torchrl sheeprl flashbax jax stable-baselines3 cpprb zstandard"


def describe(harness: Harness) -> report.Row:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    threads = torch.get_num_threads()
    hardware = f"{processor}, {threads} thread{'s' * (threads > 1)}"
    versions = [f"Python {platform.python_version()}", f"gpubuf {gpubuf.__version__}"]
    for package in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return {
        "date": datetime.date.today().isoformat(),
        "mode": "quick" if harness.quick else "full",
        "allocator": "keeps its pages" if KEEP_PAGES.items() <= os.environ.items() else "default",
        "hardware": f"{torch.cuda.get_device_name()}, {hardware}" if harness.cuda else hardware,
        "host memory in GB": round(psutil.virtual_memory().total / 1e9),
        "load average at the start": psutil.getloadavg()[0],
        "copy bandwidth in GB/s": harness.bandwidth / 1e3,
        "versions": ", ".join(versions),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="by default, a GPU if there is one"
    )
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument(
        "--default-allocator", action="store_true", help="leave glibc's malloc as it is"
    )
    args = parser.parse_args()
    if not (args.default_allocator or KEEP_PAGES.items() <= os.environ.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_PAGES)  # it reads them at start
    if unknown := [suite for suite in args.suites if suite not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the STORM front takes any GPU that it sees
    elif torch.cuda.is_available():
        args.device = "cuda"
    elif args.device is None:
        args.device = "cpu"
    else:
        parser.error("--device cuda needs a GPU, and torch finds none")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the GPU
    os.environ["JAX_PLATFORMS"] = "" if args.device == "cuda" else "cpu"

    harness, faults = Harness(torch.device(args.device), args.quick), []
    name = args.device + "-default-allocator" * args.default_allocator
    for suite in sorted(args.suites or SUITES, key=SUITES.index):  # the emulator must come last
        print(suite, flush=True)
        found, start = report.Report(describe(harness)), time.perf_counter()
        try:
            importlib.import_module(f"bench.suites.{suite}").run(harness, found)
        except Exception as error:
            found.faults.append(f"the {suite} suite stopped early ({reason(error)})")
        found.run["seconds"] = round(time.perf_counter() - start)
        report.save(args.out, name, suite, found, SUITES)
        print(f"\n{report.table(found.targets)}{found.run['seconds']} s\n", flush=True)
        faults += found.faults
    print(*faults, f"Results: {args.out / name}.md", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
