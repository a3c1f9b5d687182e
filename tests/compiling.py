"""Compile every kernel for a GPU that is not there: `python tests/compiling.py 90`.

Launches are replaced by compilations, and the twins do the work. So each kernel is compiled from
the arguments that the library really passes, specialised as a launch would be. Prints JSON.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import gpubuf.backend
from gpubuf import Buffer, Field, Image, Windows
from gpubuf_kernels import gpu, twin
from workload import Workload

compiled = defaultdict(dict)


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompilingKernels:
    def __getattr__(self, name):
        def call(*args):
            getattr(gpu, name)(*args)
            return getattr(twin, name)(*args)

        return call


def compile_instead(kernel, grid):
    def launch(*args, **options):
        binary = kernel.run(*args, grid=grid, warmup=True, **options)
        compiled[kernel.__name__][binary.hash] = binary

    return launch


def launched_in_source():
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    return set(re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE))


def variants():
    return sum(map(len, compiled.values()))


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.__getitem__ = compile_instead
    cpu = torch.device("cpu")
    gpubuf.backend.backend_for = lambda _: gpubuf.backend.DeviceBackend(cpu, CompilingKernels())

    buffer = Buffer({"obs": Image((64, 64, 3)), "reward": Field()}, 100)
    buffer.extend({"obs": torch.ones(70, 1, 64, 64, 3).byte(), "reward": torch.ones(70, 1)})
    Windows(buffer, 64).sample(16)
    (headline,) = compiled["_gather_kernel"].values()

    workload = Workload()
    workload.round(16)
    warm = variants()
    for rows in (1, 7, 32):
        workload.round(rows)
    report = {
        "uncompiled": sorted(launched_in_source() - compiled.keys()),
        "recompiled": variants() - warm,
        "binaries": all(b.asm["cubin"] for found in compiled.values() for b in found.values()),
        "accesses": sorted(
            set(re.findall(r"\b(?:ld|st)\.(?:global|shared)\S*", headline.asm["ptx"]))
        ),
        "asserts": sorted(
            name
            for name, found in compiled.items()
            if all("__assertfail" in binary.asm["ptx"] for binary in found.values())
        ),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
