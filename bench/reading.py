"""`gpubuf.read` against loading a dataset's raw arrays, and the host memory that it takes.

    python -m bench.reading

docs/loader-benchmarks.md has the method.
"""

import argparse
import io
import json
import multiprocessing
import os
import pickle
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import torch
import zarr
from PIL import Image

import gpubuf
from bench.reading_cases import CASES
from gpubuf.datasets.containers.video import use_threads
from gpubuf.fields import AnyField

SCALED = (96, 128)  # for the cases whose name says so


def raw_hdf5(group: h5py.Group) -> Any:
    arrays = [
        raw_hdf5(item) if isinstance(item, h5py.Group) else item[()] for item in group.values()
    ]
    return [
        np.stack([np.asarray(Image.open(io.BytesIO(frame))) for frame in array])
        if getattr(array, "dtype", None) == np.dtype(object)
        else array
        for array in arrays
    ]


def raw_file(path: Path) -> Any:
    match path.suffix:
        case ".npz":
            with np.load(path) as file:
                return dict(file)
        case ".zarr":
            return [array[:] for _, array in zarr.open_group(path, mode="r")["data"].arrays()]
        case ".hdf5" | ".h5":
            with h5py.File(path) as file:
                return raw_hdf5(file)
        case ".pkl":
            with path.open("rb") as file:
                return pickle.load(file)
        case ".arrow":
            return pyarrow.feather.read_table(path)
        case ".parquet":
            return pyarrow.parquet.ParquetFile(path).read()


def bare_decode(path: Path, size: tuple[int, int] | None, threaded: bool) -> None:
    scaling = {"height": size[0], "width": size[1], "interpolation": "AREA"} if size else {}
    scaler = av.video.reformatter.VideoReformatter()
    with av.open(str(path)) as file:
        file.streams.video[0].thread_count = 1
        if threaded:
            use_threads(file.streams.video[0])
        for frame in file.decode(video=0):
            scaler.reformat(frame, format="rgb24", **scaling).to_ndarray()


def load(folder: Path, size: tuple[int, int] | None, way: str) -> Any:
    videos = sorted(folder.glob("*.mp4"))
    if way == "read":
        return gpubuf.read(folder, device="cpu", size=size)
    if way == "thread for each file":
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(partial(bare_decode, size=size, threaded=False), videos))
    if videos:
        return [bare_decode(path, size, threaded=True) for path in videos]
    return [raw_file(path) for path in sorted(folder.rglob("*.*"))]


def resident(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def compile_kernels(fields: Mapping[str, AnyField]) -> None:
    step = {name: torch.zeros(1, *field.shape, dtype=field.dtype) for name, field in fields.items()}
    gpubuf.Buffer(fields, 1, device="cpu").extend(step, env=0)


def measure(
    folder: Path, size: tuple[int, int] | None, way: str, fields: Mapping[str, AnyField]
) -> dict[str, float]:
    if way == "read":
        compile_kernels(fields)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    kept = load(folder, size, way)
    seconds, nbytes = time.perf_counter() - start, kept.nbytes if way == "read" else 0
    return {"seconds": seconds, "buffer": nbytes, "beyond": resident("VmHWM") - before - nbytes}


def run_case(name: str, pool: Pool, repeats: int) -> dict[str, Any]:
    ways = ["read", "raw", *["thread for each file"] * ("video" in name)]
    size = SCALED if "scaled" in name else None
    with tempfile.TemporaryDirectory() as folder:
        CASES[name](Path(folder))
        fields = dict(gpubuf.read(folder, device="cpu", size=size, max_steps=1).fields)
        runs = [pool.apply(measure, (Path(folder), size, way, fields)) for way in ways * repeats]
    ours, *others = ([run["seconds"] for run in runs[i :: len(ways)]] for i in range(len(ways)))
    raw = min(others, key=statistics.median)
    return {
        "dataset": name,
        "buffer_mb": runs[0]["buffer"] / 1e6,
        "raw_s": statistics.median(raw),
        "read_s": statistics.median(ours),
        "speed": statistics.median(raw) / statistics.median(ours),
        "peak_beyond_buffer_mb": max(run["beyond"] for run in runs[:: len(ways)]) / 1e6,
        "raw_runs_s": raw,
        "read_runs_s": ours,
    }


def record(path: Path, rows: list[dict[str, Any]]) -> None:
    """Cases that were not run keep the figures that they have."""
    earlier = json.loads(path.read_text())["results"] if path.exists() else []
    latest = {row["dataset"]: row for row in earlier + rows}
    machine = {"cores": len(os.sched_getaffinity(0)), "platform": platform.machine()}
    machine |= {"python": platform.python_version()}
    machine |= {m.__name__: m.__version__ for m in (np, torch, h5py, pyarrow, zarr, av)}
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"machine": machine, "results": [*latest.values()]}, indent=1) + "\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases that this pattern finds")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"  # bars would break up the table
    os.environ["SVT_LOG"] = "1"  # and so would the AV1 encoder
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpubuf", "bench.reading_cases"])
    rows = []
    print("| Dataset | Buffer, MB | Raw, s | read, s | Speed | Peak beyond the buffer, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name in filter(re.compile(args.only).search, CASES):
            rows.append(run_case(name, pool, args.repeats))
            line = "| {} | {:.0f} | {:.2f} | {:.2f} | {:.0%} | {:.0f} |"
            print(line.format(*rows[-1].values()), flush=True)
    record(args.out / "reading-cpu.json", rows)


if __name__ == "__main__":
    main()
