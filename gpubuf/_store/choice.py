"""Choosing how to run on the device that the user named."""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch

from gpubuf._store.cuda import Cuda
from gpubuf._store.device import Device, Uploading
from gpubuf._store.draw import Draw, Target
from gpubuf._store.starts import Starts
from gpubuf._store.storage import Storage
from gpubuf.fields import Field
from gpubuf_kernels.ledger.queue import Rule
from gpubuf_kernels.plan.plan import View

OLDEST_TRITON = 3, 4


def device_for(name: torch.device | str | int | None) -> Device:
    available = torch.cuda.is_available
    target = torch.device(("cuda" if available() else "cpu") if name is None else name)
    if target.type == "cpu":
        return Device()
    if target.type != "cuda" or not available():
        raise ValueError(f"device must be the CPU or an available CUDA device, not '{target}'")
    index = torch.cuda.current_device() if target.index is None else target.index
    return gpu_for(torch.device("cuda", index), Cuda)


def gpu_for(target: torch.device, kind: Any) -> Device:
    return kind(target) if _triton_works(target, kind) else Uploading(target, kind.runtime)


@cache
def _triton_works(target: torch.device, kind: Any) -> bool:
    """Triton may import and still lack a compiler or a driver, so only real work settles it."""
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
            raise ImportError(f"this is Triton {triton.__version__}")
        _add_and_draw(kind(target))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        warnings.warn(
            f"gpubuf cannot run its kernels on {target} ({cause}). Steps stay in host memory and "
            "batches are uploaded: they are the same, but slower. For the fast path, install "
            "Triton 3.4 or later (torch 2.8 brings it on Linux), a C compiler and Python headers.",
            stacklevel=5,
        )
        return False
    return True


def _add_and_draw(device: Device) -> None:
    storage = Storage({"x": Field((), torch.int64)}, 1, 1, "device", device)
    storage.append({"x": np.array([7])})
    with device.lock, device:
        draw = Draw(Starts(storage, Rule(crosses=True)), device.state(3))
        draw.fetch("x", "x", View())
        drawn = device.state(1)
        draw.fill(Target(["x"]), (1, 1, 0, 0), [drawn])
        if drawn.item() != 7:
            raise RuntimeError("a trial draw gave a wrong value")
