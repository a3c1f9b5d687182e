"""What only a GPU can show. `make test-gpu` runs these, and every backend test, on CUDA."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from builders import NUMBER, count_on, counting
from gpubuf import Buffer, Field, Image, Shuffled, Windows
from workload import Workload

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("store", ["device", "host"])
def test_a_warm_round_never_waits(device_backend, store):
    workload = Workload(store=store)
    on_host = {name: value.cpu() for name, value in workload.step.items()}
    workload.round(8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        workload.round(8)
        workload.buffer.add(on_host)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_what_cannot_be_captured_says_so(device_backend, tmp_path):
    buffer = counting(9, 9)
    on_disk = Windows(counting(9, 9, store=tmp_path), 2)
    shuffled = Windows(buffer, 2, select=Shuffled())
    for call in (
        lambda: on_disk.sample(2),
        lambda: shuffled.sample(2),
        lambda: count_on(buffer, 0, 1),
    ):
        call()
        with (
            pytest.raises(RuntimeError, match="captured"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            call()


def test_work_stays_ordered_across_streams(backend):
    buffer = Buffer({"step": NUMBER}, 1)
    sampler, writer, reader = Windows(buffer, 1), torch.cuda.Stream(), torch.cuda.Stream()
    for step in range(10):
        with torch.cuda.stream(writer):
            torch.cuda._sleep(20_000_000)
            buffer.add({"step": torch.full((1,), step, device="cuda")})
        with torch.cuda.stream(reader):
            assert sampler.sample(1)["step"].item() == step


def test_a_new_stream_does_not_wait_for_the_old_ones_other_work(device_backend):
    sampler, other = Windows(counting(9, 9), 2), torch.cuda.Stream()
    for stream in (other, torch.cuda.current_stream()):  # each stream's first allocation may wait
        with torch.cuda.stream(stream):
            sampler.sample(1)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    with torch.cuda.stream(other):
        sampler.sample(1)
    other.synchronize()
    assert not torch.cuda.current_stream().query()


def test_host_inputs_may_change_as_soon_as_add_returns(device_backend):
    buffer, value = Buffer({"step": NUMBER}, 50), torch.zeros(1, dtype=torch.int64).pin_memory()
    torch.cuda._sleep(200_000_000)
    for _ in range(50):
        buffer.add({"step": value})
        value += 1
    assert buffer.steps()["step"].tolist() == list(range(50))


def test_a_device_other_than_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    steps = Windows(counting(9, 9, device="cuda:1"), 9).sample(1)["step"]
    assert (steps.device.index, torch.cuda.current_device()) == (1, 0)
    assert steps.tolist() == [list(range(9))]


def test_an_output_past_two_to_the_31_elements(device_backend):
    buffer = Buffer({"obs": Image((64, 64, 3), layout="CHW"), "step": NUMBER}, 256)
    frames = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None, None], (256, 64, 64, 3))
    buffer.extend({"obs": frames, "step": np.arange(256)}, env=0)
    batch = Windows(buffer, 1, pixels=None).sample(180_000)
    for extreme in (torch.amin, torch.amax):
        assert torch.equal(extreme(batch["obs"].flatten(1), 1), batch["step"][:, 0].byte())


def test_device_tensors_are_judged_by_dtype():
    buffer = Buffer({"x": Field((), torch.int32)}, 5)
    buffer.add({"x": torch.ones(1, dtype=torch.int16, device="cuda")})
    with pytest.raises(TypeError, match="'x'"):
        buffer.add({"x": torch.ones(1, dtype=torch.int64, device="cuda")})


def test_sampling_allocates_little_beyond_its_output(device_backend):
    buffer = Buffer({"obs": Image((64, 64, 3))}, 100)
    buffer.extend({"obs": np.ones((100, 64, 64, 3), np.uint8)}, env=0)
    sampler = Windows(buffer, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    frames = sampler.sample(16)["obs"]
    assert torch.cuda.max_memory_allocated() - before < 1.05 * frames.nbytes


RUNS_DRY = """
import torch, gpubuf
buffer = gpubuf.Buffer({"is_last": gpubuf.Field((), torch.bool)}, 2)
buffer.add({"is_last": [True]})
sampler = gpubuf.Windows(buffer, 1, episodes="whole")
sampler.sample(1)
buffer.extend({"is_last": [False] * 2}, env=0)
print(sampler.sample(1))
"""


def test_running_out_of_starts_is_a_device_assertion():
    result = subprocess.run(
        [sys.executable, "-c", RUNS_DRY], capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert "nothing to draw" in result.stdout + result.stderr
