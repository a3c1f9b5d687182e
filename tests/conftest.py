"""Test set-up: where the kernels run, and where the real files are.

A test with the `backend` fixture runs on the CPU and on the CUDA path. That path takes Triton's
interpreter by default, an emulator of compiled kernels with `--simgpu`, and a GPU with `--gpu`.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from bench import standin
from gpubuf._store import choice
from gpubuf._store.cuda import Cuda
from gpubuf._store.device import CPU, Device, Uploading

ON_DEVICE = {"backend", "device_backend", "compiled"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on CUDA, and fail if there is none")
    parser.addoption(
        "--simgpu",
        nargs="?",
        const="random",
        choices=["random", "forward", "reverse"],
        help="run the compiled kernels under the simgpu emulator, with threads in this order",
    )


def driver(config):
    return "cuda" if config.option.gpu else "simgpu" if config.option.simgpu else "interpreter"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs CUDA, and runs only under --gpu")
    config.addinivalue_line("markers", "heavy: too much work for the interpreter and the emulator")
    config.addinivalue_line(
        "markers", "varied: compiles more kernels than the emulator has time for"
    )
    torch.set_num_threads(1)
    if driver(config) == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu was given, but torch finds no CUDA device")
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if driver(config) == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"
        if find_spec("triton"):
            quicken_interpreter()
    else:
        import simgpu

        simgpu.install()


def quicken_interpreter():
    """It spends most of its time patching Triton's language again at each device function, and on
    checks for overflow that gpubuf's compiled kernels leave out too."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def pytest_collection_modifyitems(config, items):
    """--gpu and --simgpu select the tests that touch a device."""
    if driver(config) == "cuda":
        wanted = {*ON_DEVICE, "page"}
        items[:] = [i for i in items if i.get_closest_marker("gpu") or wanted & {*i.fixturenames}]
        return
    if driver(config) == "simgpu":
        items[:] = [i for i in items if ON_DEVICE & {*i.fixturenames}]
        items[:] = [i for i in items if not any(map(i.get_closest_marker, ("gpu", "heavy")))]
        if not config.option.markexpr and not config.option.keyword:
            items[:] = [i for i in items if not i.get_closest_marker("varied")]
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs CUDA: make test-gpu"))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        name = driver(metafunc.config)
        names = {"cuda": [name, "uploading"], "simgpu": [name], "interpreter": ["cpu", name]}[name]
        if name == "interpreter" and metafunc.definition.get_closest_marker("heavy"):
            names = ["cpu"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not (order := item.config.option.simgpu):
        return (yield)
    import simgpu

    simgpu.order(order, seed=len(item.nodeid))
    try:
        return (yield)
    except simgpu.Unsupported as error:
        pytest.skip(f"simgpu: {error}")


@pytest.fixture
def use(request, monkeypatch):
    """A function that makes every new Buffer use "cpu", "uploading" or the Triton kernels."""
    real, on_gpu = choice.device_for, driver(request.config) == "cuda"
    monkeypatch.setattr(choice, "device_for", real)  # which puts it back afterwards

    def switch(name):
        if name == "cpu":
            choice.device_for = lambda _: Device()
        elif name == "uploading":
            target, kind = (torch.device("cuda", 0), Cuda) if on_gpu else (CPU, standin.StandIn)
            choice.device_for = lambda _: Uploading(target, kind.runtime)
        else:
            pytest.importorskip("triton")
            choice.device_for = real
            if not on_gpu:
                standin.install()
            assert isinstance(choice.device_for(None), Cuda), "Triton cannot launch"
        return name

    return switch


@pytest.fixture
def backend(request, use):
    """Each backend in turn."""
    return use(request.param)


@pytest.fixture
def device_backend(request, use):
    """The backend with the Triton kernels."""
    return use(driver(request.config))


@pytest.fixture
def compiled(request, use):
    """The same, for tests that need them compiled."""
    if driver(request.config) == "interpreter":
        pytest.skip("needs compiled kernels: make test-gpu, or make test-simgpu")
    return use(driver(request.config))


@pytest.fixture
def capture(compiled):
    """A context that captures the calls inside it, and gives the graph."""

    @contextmanager
    def on_cuda():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph

    return on_cuda if compiled == "cuda" else sys.modules["simgpu"].capture


@pytest.fixture
def root(request):
    return request.config.rootpath


@pytest.fixture
def script(root):
    """A function that runs Python code in a fresh process, and returns what it printed."""

    def run(code, *arguments, **environment):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=root, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def real_data():
    if "GPUBUF_DATA" not in os.environ:
        pytest.skip("set GPUBUF_DATA to a folder of real datasets")
    return Path(os.environ["GPUBUF_DATA"])
