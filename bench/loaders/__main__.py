"""Batches a second, and the time to the end of the first epoch, against other loaders.

    python -m bench.loaders pusht pusht_cchi_v7_replay.zarr --copies FOLDER \\
        --stable-worldmodel PYTHON --diffusion-policy PYTHON --lerobot PYTHON

Each PYTHON belongs to an environment that has that peer. docs/loader-benchmarks.md has the method.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import gpubuf
from bench.loaders.base import CLIPS, SPAN, Episode
from bench.loaders.compare import frame_error, summary, table
from bench.loaders.ours import Reading

ROOT = Path(__file__).parents[2]
SIZES = {"pusht": (96, 96), "camera": (96, 128)}
CAMERA_EPISODES = 12
# glibc would otherwise unmap each large batch and fault it in again, which slows the peers.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}


@dataclass
class Entrant:
    """A contender, as seen from outside its environment."""

    contender: str  # its module and class
    python: str
    path: Path
    size: tuple[int, int]
    lossy: bool = False

    def run(self, task: str, **options: Any) -> Any:
        request = vars(self) | {"task": task, "options": options}
        env = os.environ | MALLOC | {"HF_HUB_OFFLINE": "1"}
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text(json.dumps(request, default=str))
            command = [self.python, "-m", "bench.loaders.tasks", file.name]
            done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{self.contender} failed at {task}:\n{done.stderr}")
            return json.loads(Path(file.name).read_text())

    def write(self, episodes: list[Episode]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{number}.npz") for number in range(len(episodes))]
            for file, episode in zip(files, episodes, strict=True):
                np.savez(file, **episode._asdict())
            self.run("write", files=files)


def episodes_of(path: Path, **options: Any) -> list[Episode]:
    return [
        Episode(next(rows for rows in steps.values() if rows.ndim == 4), steps["action"])
        for steps in gpubuf.read_episodes(path, **options)
    ]


def entrants_for(args: argparse.Namespace) -> dict[str, Entrant]:
    """Each reads the source if it can, and otherwise a copy that its own writer makes first."""
    size, folder = SIZES[args.dataset], args.copies.absolute() / args.dataset
    folder.mkdir(parents=True, exist_ok=True)
    lerobot = Entrant("lerobot.Video", args.lerobot, folder / "lerobot", size, lossy=True)
    zarr = Entrant("diffusion_policy.InMemory", args.diffusion_policy, folder / "steps.zarr", size)
    hdf5 = Entrant("stable_worldmodel.Hdf5", args.stable_worldmodel, folder / "steps.h5", size)
    if args.dataset == "pusht":
        source = zarr.path = args.source.absolute()
    else:
        source = lerobot.path
        if not source.exists():
            lerobot.write(episodes_of(args.source, episodes=[args.episode]) * CAMERA_EPISODES)
    entrants = {
        "gpubuf": Entrant("ours.Reading", sys.executable, source, size),
        "gpubuf, converted": Entrant("ours.Converted", sys.executable, folder / "gpubuf", size),
        "Diffusion Policy": zarr,
        "stable-worldmodel, HDF5": hdf5,
        "stable-worldmodel, Lance": replace(
            hdf5, contender="stable_worldmodel.Lance", path=folder / "steps.lance", lossy=True
        ),
        "LeRobot": lerobot,
    }
    for entrant in entrants.values():
        if not entrant.path.exists():
            entrant.write(episodes_of(source, size=size))
    return entrants


def measure(entrants: dict[str, Entrant]) -> dict[str, dict[str, Any]]:
    reference = Reading(entrants["gpubuf"].path, entrants["gpubuf"].size)
    reference.open()
    clips = int((reference.clips.buffer.episodes()["length"] - SPAN + 1).clamp(min=0).sum())
    numbers = np.random.default_rng(0).integers(1, clips - 1, CLIPS)
    earlier, wanted, later = (reference.at(numbers + step) for step in (-1, 0, 1))
    results = {}
    for name, entrant in entrants.items():
        print(f"timing {name}", file=sys.stderr)
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            result = entrant.run("trials", numbers=numbers.tolist(), batch_file=file.name)
            error = frame_error(name, np.load(file.name), wanted, (earlier, later), entrant.lossy)
        # Starting workers takes time, so the best number for one epoch may be a lower one.
        best = min(result["trials"], key=lambda t: t["wait_s"] + clips / CLIPS / t["rate"])
        result |= entrant.run("first_epoch", workers=best["workers"])
        if result["clips"] != clips:
            raise RuntimeError(f"{name}: its epoch has {result['clips']} clips, not {clips}")
        results[name] = result | {"epoch_workers": best["workers"], "frame_error": error}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", choices=SIZES)
    parser.add_argument("source", type=Path, help="PushT's zarr, or 640x480 video from one camera")
    parser.add_argument("--episode", type=int, default=0, help="the camera's episode to repeat")
    parser.add_argument("--copies", type=Path, required=True, help="kept for later runs")
    parser.add_argument("--only-copy", action="store_true", help="stop before the timing")
    for peer in ("stable-worldmodel", "diffusion-policy", "lerobot"):
        parser.add_argument(f"--{peer}", metavar="PYTHON", required=True)
    parser.add_argument("--out", type=Path, default=ROOT / "bench/results")
    args = parser.parse_args()
    entrants = entrants_for(args)
    if args.only_copy:
        return
    rows = summary(measure(entrants))
    print(table(rows))
    machine = {"cores": len(os.sched_getaffinity(0)), "platform": platform.machine()}
    report = json.dumps({"machine": machine, "results": rows}, indent=1)
    (args.out / f"loaders-{args.dataset}-cpu.json").write_text(report + "\n")


if __name__ == "__main__":
    main()
