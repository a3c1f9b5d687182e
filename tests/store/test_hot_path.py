"""What can be checked of the CUDA path without a GPU: it compiles, and it never waits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gpubuf.backend
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gpubuf_kernels import twin
from workload import Workload

WAITING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "equal",
    "is_nonzero",
}
WAITING_FUNCTIONS = {
    "tolist",
    "numpy",
    "cpu",
    "item",
    "tensor",
    "as_tensor",
    "from_numpy",
    "__bool__",
}


class Waits:
    """Records the calls that would wait on a GPU. The interpreter's own do not count."""

    def __init__(self, monkeypatch):
        self.found, self.launches, self.interpreting = [], 0, False
        executor = pytest.importorskip("triton.runtime.interpreter").GridExecutor
        launch = executor.__call__

        def interpreted(*args, **kwargs):
            self.interpreting, self.launches = True, self.launches + 1
            try:
                return launch(*args, **kwargs)
            finally:
                self.interpreting = False

        monkeypatch.setattr(executor, "__call__", interpreted)

    def during(self, call):
        waits = self

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.__name__.split(".")[0]
                indices = args[1] if name in ("index", "index_put_", "index_put") else ()
                masked = any(getattr(index, "dtype", None) is torch.bool for index in indices)
                if (name in WAITING_OPERATORS or masked) and not waits.interpreting:
                    waits.found.append(name)
                return func(*args, **kwargs or {})

        class Functions(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func.__name__ in WAITING_FUNCTIONS and not waits.interpreting:
                    waits.found.append(func.__name__)
                return func(*args, **kwargs or {})

        self.found, self.launches = [], 0
        with Operators(), Functions():
            call()
        return self.found


@pytest.fixture
def waits(monkeypatch, use):
    use("interpreter")
    # Take CPU tensors for device tensors, as on a GPU.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    return Waits(monkeypatch)


def test_a_warm_round_never_waits(waits):
    workload = Workload()
    workload.round(3)
    assert waits.during(lambda: workload.round(4)) == []
    assert waits.during(lambda: len(workload.buffer))
    assert waits.during(workload.samplers["plain"].ready)


def test_plain_windows_take_two_launches(waits):
    sampler = Workload().samplers["plain"]
    sampler.sample(2)
    waits.during(lambda: sampler.sample(2))
    assert waits.launches == 2


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_every_kernel_compiles_once(capability):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compiling.py")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, script, str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["uncompiled"] == []
    assert report["binaries"]
    assert report["recompiled"] == 0
    assert report["asserts"] == ["_draw_kernel", "_uniform_kernel"]
    # Frames move four bytes to a load and sixteen to a store, and skip shared memory.
    assert "st.global.v4.b32" in report["accesses"]
    assert not [name for name in report["accesses"] if name.endswith("8") or "shared" in name]


def test_without_triton_the_twins_run_and_the_user_is_told_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpubuf_kernels.gpu", None)
    find = gpubuf.backend.cache(gpubuf.backend._cuda_kernels.__wrapped__)
    with pytest.warns(UserWarning, match="Triton cannot launch") as told:
        assert [find(torch.device("cuda", 0)) for _ in range(2)] == [twin, twin]
    assert len(told) == 1


def test_importing_needs_no_extras():
    extras = "{'triton', 'gymnasium', 'h5py', 'PIL', 'pyarrow', 'safetensors', 'kernels'}"
    code = f"import sys, gpubuf, gpubuf.storm; assert not {extras} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
