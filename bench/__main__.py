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

SUITES = [
    "windows",
    "episodes",
    "priorities",
    "growth",
    "compression",
    "storage",
    "calls",
    "clips",
    "host",
]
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
    args = parser.parse_args()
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
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if args.device == "cuda" else "cpu"

    harness, faults = Harness(torch.device(args.device), args.quick), []
    for suite in args.suites or SUITES:
        print(suite, flush=True)
        found, start = report.Report(describe(harness)), time.perf_counter()
        try:
            importlib.import_module(f"bench.suites.{suite}").run(harness, found)
        except Exception as error:
            found.faults.append(f"the {suite} suite stopped early ({reason(error)})")
        found.run["seconds"] = round(time.perf_counter() - start)
        report.save(args.out, args.device, suite, found, SUITES)
        print(f"\n{report.table(found.targets)}{found.run['seconds']} s\n", flush=True)
        faults += found.faults
    print(*faults, f"Results: {args.out / args.device}.md", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
