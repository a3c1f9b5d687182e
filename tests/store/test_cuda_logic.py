"""The CUDA backend's own decisions, against a stand-in for torch.cuda."""

import contextlib
import gc
import importlib
import mmap
from types import SimpleNamespace

import gpubuf.backend
import pytest
import torch

from builders import count_on, counting
from gpubuf import Mix, Prioritized, Shuffled, Windows, memory


@pytest.fixture
def cuda(monkeypatch):
    """Streams are names, and `log` holds the calls made on them and on the runtime."""
    pytest.importorskip("triton")
    fake = SimpleNamespace(stream="default", capturing=False, log=[])

    class Stream(str):
        def wait_stream(self, other):
            fake.log.append((self, "waits for", other))

    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: fake.log.append((address, size)) or 0,
        cudaHostUnregister=lambda address: fake.log.append((address, "released")),
    )
    for name, stand_in in {
        "current_stream": lambda device=None: Stream(fake.stream),
        "is_current_stream_capturing": lambda: fake.capturing,
        "device": lambda index: contextlib.nullcontext(),
        "synchronize": lambda device: fake.log.append("synchronized"),
        "cudart": lambda: runtime,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None, raising=False)
    kernels = importlib.import_module("gpubuf_kernels.gpu")
    monkeypatch.setattr(gpubuf.backend, "_cuda_kernels", lambda device: kernels)
    cpu = torch.device("cpu")
    monkeypatch.setattr(gpubuf.backend, "backend_for", lambda _: gpubuf.backend.CudaBackend(cpu))
    return fake


def test_a_new_stream_waits_for_the_last_one_except_in_a_capture(cuda):
    sampler = Windows(counting(3, 5), 2)
    for cuda.stream, cuda.capturing in [("a", False), ("a", False), ("b", True), ("c", False)]:
        sampler.sample(1)
    assert cuda.log == [("a", "waits for", "default"), ("c", "waits for", "a")]


def test_after_a_capture_samplers_see_steps_that_python_did_not(cuda):
    buffer = counting(2, 2)
    mix = Mix(Windows(buffer, 1, stride=2), interleave=True)
    mix.sample(1)
    cuda.capturing = True
    mix.sample(1)
    cuda.capturing = False
    version = buffer.ledger.version
    count_on(buffer, 2, 4)
    buffer.ledger.version = version  # as a replay would leave it
    assert mix.sample(3)["id"].unique().tolist() == buffer.steps(keys=["id"])["id"][:1].tolist()


def test_what_a_replay_could_not_repeat_is_refused(cuda, tmp_path):
    buffer = counting(3, 5)
    on_disk, shuffled = (
        Windows(counting(3, 5, store=tmp_path), 2),
        Windows(buffer, 2, select=Shuffled()),
    )
    cold, unweighed = Windows(buffer, 2), Windows(buffer, 2, select=Prioritized())
    assert unweighed.ready()
    on_disk.sample(1), shuffled.sample(1)
    cuda.capturing = True
    for call, reason in (
        (lambda: count_on(buffer, 3, 4), "on the host"),
        (lambda: on_disk.sample(1), "on disk"),
        (lambda: shuffled.sample(1), "Shuffled"),
        (lambda: cold.sample(1), "once beforehand"),
        (lambda: unweighed.sample(1), "once beforehand"),
    ):
        with pytest.raises(RuntimeError, match=f"cannot be captured.*{reason}"):
            call()
    assert len(buffer) == 3


def test_pinning_takes_the_exact_size_and_gives_it_back(cuda):
    ring = memory._pinned((33, 1000), torch.bfloat16, torch.device("cpu"))
    address = ring.data_ptr()
    assert address % mmap.PAGESIZE == 0
    del ring
    gc.collect()
    assert cuda.log == [(address, 66_000), "synchronized", (address, "released")]
