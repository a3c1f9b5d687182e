"""The CUDA path's own decisions: streams, graphs, pinned memory, and doing without Triton."""

import gc
import mmap
import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench import standin
from builders import NUMBER, assert_same, count_on, counting, given
from gpubuf import Buffer, Field, Mix, Prioritized, Shuffled, Windows
from gpubuf._store import choice, memory
from gpubuf._store.device import CPU
from workload import Workload

triton = pytest.importorskip("triton")

from bench.counting import device_work  # noqa: E402


@pytest.fixture
def cuda(device_backend, monkeypatch):
    """The stand-in for torch.cuda, whose `log` holds the calls made on events and streams."""
    if device_backend == "cuda":
        pytest.skip("test_cuda.py does this on the real runtime")
    runtime = standin.StandIn.runtime
    for name, value in {
        "stream": standin.Stream(0),
        "capturing": False,
        "log": [],
        "busy": False,
    }.items():
        monkeypatch.setattr(runtime, name, value, raising=False)

    def record(event, stream):
        event.after = stream, len(runtime.log)

    monkeypatch.setattr(standin.Event, "record", record)
    monkeypatch.setattr(standin.Event, "query", lambda _: not runtime.busy)
    monkeypatch.setattr(
        standin.Stream, "wait_event", lambda s, event: runtime.log.append((s, event.after))
    )
    return runtime


def test_a_new_stream_waits_for_the_buffers_own_work_except_in_a_capture(cuda):
    sampler = Windows(counting(3, 5), 2)
    sampler.sample(1)
    for stream, cuda.capturing in [(1, False), (1, False), (2, True), (3, False)]:
        cuda.log.append("other work")
        cuda.stream = standin.Stream(stream)
        sampler.sample(1)
    assert [entry for entry in cuda.log if entry != "other work"] == [(1, (0, 0)), (3, (1, 3))]


def test_a_slot_is_reused_only_once_its_copy_is_done(cuda):
    buffer = Buffer({"step": NUMBER}, 9)
    for step, cuda.busy in enumerate([False, False, True, True, False, False]):
        buffer.add({"step": np.array([step])})
    assert [len(slots) for slots in buffer._device._slots.values()] == [3]
    assert buffer.steps()["step"].tolist() == list(range(6))


def test_only_a_captured_add_makes_later_calls_catch_up(cuda):
    buffer = counting(4, 4)
    sampler = Windows(buffer, 1, stride=2, select=Prioritized())
    step = given(buffer, {"step": [4], "env": [0]})
    buffer.add(step)
    sampler.sample(1)
    counts = []
    for captured in (lambda: sampler.sample(1), lambda: buffer.add(step)):
        cuda.capturing = True
        counts.append(len(device_work(captured)))
        cuda.capturing = False
        counts += [len(device_work(lambda: sampler.sample(1))) for _ in range(2)]
    assert counts == [5, 3, 3, 1, 5, 5]


def test_what_a_replay_could_not_repeat_is_refused(cuda, tmp_path):
    buffer = counting(3, 5)
    on_disk, shuffled = (
        Windows(counting(3, 5, store=tmp_path), 2),
        Windows(buffer, 2, select=Shuffled()),
    )
    cold, unweighed, mix = (
        Windows(buffer, 2),
        Windows(buffer, 2, select=Prioritized()),
        Mix(on_disk, interleave=True),
    )
    assert unweighed.ready()
    on_disk.sample(1), shuffled.sample(1)
    cuda.capturing = True
    for call, reason in (
        (lambda: count_on(buffer, 3, 4), "on the host"),
        (lambda: on_disk.sample(1), "on disk"),
        (lambda: shuffled.sample(1), "Shuffled"),
        (lambda: cold.sample(1), "once beforehand"),
        (lambda: unweighed.sample(1), "once beforehand"),
        (lambda: mix.sample(2), "once beforehand"),
    ):
        with pytest.raises(RuntimeError, match=f"cannot be captured.*{reason}"):
            call()
    assert len(buffer) == 3


@pytest.mark.parametrize("store", ["device", "host"])
def test_replays_equal_eager_calls(compiled, capture, store):
    captured, eager = Workload(store=store), Workload(store=store)
    for workload in (captured, eager):
        if compiled == "simgpu":  # it does not replay torch's operations, as in the callbacks
            del workload.samplers["hindsight"]
        workload.round(8)
    with capture() as graph:
        batches = captured.round(8)
    for turn in range(40 if compiled == "cuda" else 15):
        for workload in (captured, eager):
            workload.refill_step()
            workload.priorities.beta = workload.samplers["prioritized"].gamma = turn / 40
            workload.samplers["prioritized"].n_step = 1 + turn % 6
            if turn % 7 == 0:
                workload.round(3)
        graph.replay()
        for name, expected in eager.round(8).items():
            assert_same(batches[name], expected, skip=["id", "start_id"])


def test_pinning_takes_the_exact_size_and_gives_it_back():
    log = []
    cudart = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: log.append((address, size)) or 0,
        cudaHostUnregister=lambda address: log.append((address, "released")),
    )
    runtime = SimpleNamespace(
        cudart=lambda: cudart,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda _: log.append("synchronized"),
    )
    ring = memory._pinned((33, 2000), runtime, CPU)
    address = ring.data_ptr()
    assert address % mmap.PAGESIZE == 0
    if sys.platform == "linux":
        if not (child := os.fork()):
            spans = (
                line.split()[0].split("-")
                for line in Path("/proc/self/maps").read_text().splitlines()
            )
            os._exit(any(int(low, 16) <= address < int(high, 16) for low, high in spans))
        assert os.waitpid(child, 0)[1] == 0, "the child got a copy"
    del ring
    gc.collect()
    assert log == [(address, 66_000), "synchronized", (address, "released")]


@pytest.mark.parametrize("fault", ["missing", "old", "launching"])
def test_without_triton_the_host_does_the_work_and_the_user_is_told_once(fault, monkeypatch):
    class Kind(standin.StandIn):  # a class of its own has not been probed yet
        def run(self, *_):
            raise RuntimeError("no C compiler")

    if fault == "missing":
        monkeypatch.setitem(sys.modules, "triton", None)
    elif fault == "old":
        monkeypatch.setattr(triton, "__version__", "3.3.1")
    monkeypatch.setattr(choice, "device_for", lambda _: choice.gpu_for(CPU, Kind))
    cause = {"missing": "triton", "old": "Triton 3.3.1", "launching": "no C compiler"}[fault]
    with pytest.warns(UserWarning, match=f"{cause}.*install Triton 3.4"):
        sampler = Windows(counting(3, 3), 3)
    with warnings.catch_warnings(action="error"):
        mix = Mix(sampler, Windows(counting(4, 3), 3))
    batch = mix.sample(2, 0)
    assert mix.sample(1, 1, out=batch) is batch
    assert batch["step"].tolist() == [[0, 1, 2], [1, 2, 3]]


def test_a_cast_on_the_device_that_overflows_fails(device_backend):
    if device_backend == "cuda":
        pytest.skip("it would end the process")
    buffer = Buffer({"x": Field((), torch.float16)}, 4)
    buffer.add({"x": torch.tensor([torch.inf])})
    with pytest.raises(RuntimeError, match=r"'x'.*overflow"):
        buffer.add({"x": torch.tensor([1e9])})
    assert len(buffer) == 1
