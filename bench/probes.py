"""Measurements that need a process of their own. Imports are late, since one probe times them."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def probe(name: str, *arguments: str, **environment: str) -> dict[str, Any]:
    """Run one of the functions below in a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, "-m", "bench.probes", name, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
    )
    if done.returncode:
        raise RuntimeError(f"the {name} probe ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def start(device: str) -> dict[str, Any]:
    """Seconds from importing torch to a first batch, and the kernels that later calls compile."""
    import torch

    marks = [time.perf_counter()]
    step = {"obs": torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8).to(device)}
    step["reward"] = torch.rand(4).to(device)
    marks.append(time.perf_counter())
    import gpubuf

    marks.append(time.perf_counter())
    fields = {"obs": gpubuf.Image((64, 64, 3)), "reward": gpubuf.Field()}
    buffer = gpubuf.Buffer(fields, 400, num_envs=4, device=device)
    windows = gpubuf.Windows(buffer, 8)
    for _ in range(8):
        buffer.add(step)
    windows.sample(16)["reward"].cpu()
    marks.append(time.perf_counter())

    cache = Path(os.environ["TRITON_CACHE_DIR"])
    kernels = "*.cubin" if device == "cuda" else "*.nbc"
    compiled = set(cache.rglob(kernels))
    for size in range(1, 130):
        buffer.add(step)
        windows.sample(size)
    return {
        "Starting the device, s": marks[1] - marks[0],
        "Import, s": marks[2] - marks[1],
        "First batch, s": marks[3] - marks[2],
        "Total, s": marks[3] - marks[0],
        "Kernels in the cache": len(compiled),
        "Compiled later": len(set(cache.rglob(kernels)) - compiled),
    }


def outgrow(folder: str) -> dict[str, Any]:
    """Fill and sample a store that is larger than all the private memory this process may have."""
    import torch

    from bench.checks import check_batch
    from bench.contenders.ours import Fresh
    from bench.harness import process_bytes
    from bench.work import FRAMES, Work

    cpu, work = torch.device("cpu"), Work("", FRAMES, 1000, 16, 16)
    warm = Fresh(work, cpu)  # threads have stacks, so they start before the limit is chosen
    warm.fill()
    warm.sample()
    limit = process_bytes("VmData") + (384 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    work = Work("", FRAMES, limit * 3 // 2 // work.step_bytes, 16, 16)
    found: dict[str, Any] = {
        "Limit, MB": limit / 1e6,
        "Store, MB": work.capacity * work.step_bytes / 1e6,
    }
    for name, store in {"In memory": "device", "On disk": Path(folder)}.items():
        try:
            contender = type("Placed", (Fresh,), {"store": store})(work, cpu)
            added = contender.fill()
        except MemoryError:
            found[name] = "refused with MemoryError"
        else:
            found[name] = f"right batch: {check_batch(work, contender.sample(), cpu, added)}"
    return found


if __name__ == "__main__":
    print(json.dumps({"start": start, "outgrow": outgrow}[sys.argv[1]](*sys.argv[2:])))
