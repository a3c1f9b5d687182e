"""Test set-up: which backends run, and where the real files are.

Without a GPU the CUDA path still runs, on CPU tensors: "interpreter" is the Triton kernels in
Triton's interpreter, and "torch" the twins that a GPU without Triton uses. `--gpu` runs the same
tests on CUDA instead.
"""

import importlib
import os
from pathlib import Path

import pytest
import torch

import gpubuf.backend
from gpubuf_kernels import twin


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on CUDA, and fail if there is none")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs CUDA, and runs only under --gpu")
    config.addinivalue_line("markers", "heavy: too much work for the interpreter")
    torch.set_num_threads(1)
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu was given, but torch finds no CUDA device")


def pytest_collection_modifyitems(config, items):
    """--gpu selects the tests that touch a device; without it, those that need one are skipped."""
    if config.getoption("--gpu"):
        on_device = {"backend", "device_backend", "kernel_device", "page"}
        items[:] = [
            i for i in items if i.get_closest_marker("gpu") or on_device & {*i.fixturenames}
        ]
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs CUDA: make test-gpu"))


def pytest_generate_tests(metafunc):
    gpu = metafunc.config.getoption("--gpu")
    if "backend" in metafunc.fixturenames:
        names = ["cuda", "cuda-twins"] if gpu else ["numpy", "torch", "interpreter"]
        if not gpu and metafunc.definition.get_closest_marker("heavy"):
            names.remove("interpreter")
        metafunc.parametrize("backend", names, indirect=True)


def use_backend(name, monkeypatch):
    """Make every new Buffer use this backend."""
    if name == "cuda-twins":
        monkeypatch.setattr(gpubuf.backend, "_cuda_kernels", lambda device: twin)
    elif name == "cuda":
        assert gpubuf.backend.backend_for("cuda").kernels is not twin, "Triton cannot launch"
    else:
        cpu = torch.device("cpu")
        if name == "interpreter":
            pytest.importorskip("triton")
        kernels = importlib.import_module("gpubuf_kernels.gpu") if name == "interpreter" else twin
        monkeypatch.setattr(
            gpubuf.backend,
            "backend_for",
            lambda device: (
                gpubuf.backend.Backend(cpu)
                if name == "numpy"
                else gpubuf.backend.DeviceBackend(cpu, kernels)
            ),
        )
    return name


@pytest.fixture
def backend(request, monkeypatch):
    """Each backend in turn."""
    return use_backend(request.param, monkeypatch)


@pytest.fixture
def device_backend(request, monkeypatch):
    """The backend with the Triton kernels."""
    return use_backend("cuda" if request.config.getoption("--gpu") else "interpreter", monkeypatch)


@pytest.fixture
def kernel_device(request):
    """Where the Triton kernels run."""
    pytest.importorskip("triton")
    return torch.device("cuda" if request.config.getoption("--gpu") else "cpu")


@pytest.fixture
def switch_backend(monkeypatch):
    def switch(name):
        monkeypatch.undo()
        use_backend(name, monkeypatch)

    return switch


@pytest.fixture
def real_data():
    if "GPUBUF_DATA" not in os.environ:
        pytest.skip("set GPUBUF_DATA to a folder of real datasets")
    return Path(os.environ["GPUBUF_DATA"])
