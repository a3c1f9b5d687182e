"""The contenders by name. Each is imported when it is built, so any may be missing."""

import importlib
from typing import NamedTuple

import torch

from bench.contenders.base import Contender
from bench.work import Work


class Entry(NamedTuple):
    module: str
    attribute: str
    library: bool = False  # a peer that users can install


ENTRIES = {
    "gpubuf": Entry("ours", "Fresh"),
    "gpubuf, out=": Entry("ours", "Refilled"),
    "gpubuf, CUDA graph": Entry("ours", "Graphed"),
    "gpubuf, host store": Entry("ours", "Hosted"),
    "gpubuf, compressed": Entry("ours", "Compressed"),
    "TorchRL": Entry("torchrl", "TorchRL", True),
    "TorchRL, compressed": Entry("torchrl", "Compressed", True),
    "SheepRL": Entry("sheeprl", "SheepRL", True),
    "Flashbax": Entry("flashbax", "Flashbax", True),
    "Stable-Baselines3": Entry("sb3", "StableBaselines", True),
    "cpprb": Entry("cpprb", "Cpprb", True),
    "STORM's method": Entry("plain", "Slices"),
    "torch gather": Entry("plain", "Gather"),
    "torch gather, compiled": Entry("plain", "CompiledGather"),
}


def build(name: str, work: Work, device: torch.device) -> Contender:
    module = importlib.import_module(f"{__name__}.{ENTRIES[name].module}")
    return getattr(module, ENTRIES[name].attribute)(work, device)
