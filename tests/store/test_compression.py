"""Compressed frames behind the same interface. kernels/test_codec.py checks the bytes."""

import numpy as np
import pytest
import torch

from gpubuf import Buffer, Field, Image, NotReady, Pixels, Windows
from gpubuf_kernels.codec.archive import budget_for
from scenario import CompressedScenario, scenes


@pytest.mark.parametrize("seed", range(25))
def test_random_calls(seed):
    CompressedScenario(seed, rows=8, device="cpu").run(150)


@pytest.mark.varied
@pytest.mark.parametrize("store", ["device", "disk"])
def test_random_calls_on_each_backend(backend, store, tmp_path):
    options = {"store": tmp_path} if store == "disk" else {}
    scenario = CompressedScenario(3 if options else 9, rows=4, **options)
    scenario.run(16 if backend == "interpreter" else 150)


@pytest.mark.parametrize(
    "pixels", [Pixels(), Pixels(torch.uint8, stack=2), Pixels(layout="HWC"), None]
)
def test_batches_equal_those_of_raw_storage(backend, pixels):
    steps = {"obs": scenes(9, (32, 48, 3)), "is_last": np.arange(9) % 4 == 3}
    batches = []
    for budget in (None, 400_000):
        fields = {"obs": Image((32, 48, 3), max_bytes=budget), "is_last": Field((), torch.bool)}
        buffer = Buffer(fields, 20)
        buffer.extend(steps, env=0)
        batches.append(Windows(buffer, 3, episodes="pad", pixels=pixels, seed=0).sample(4))
    assert not batches[0]["mask"].all()
    assert torch.equal(batches[0]["obs"], batches[1]["obs"])


def test_a_budget_holds_many_times_the_frames_and_reports_it():
    frames, budget = scenes(3000), 100 * 64 * 64 * 3
    fields = {"obs": Image((64, 64, 3), max_bytes=budget), "step": Field((), torch.int64)}
    buffer = Buffer(fields, 10_000)
    assert buffer.nbytes <= budget + 8 * 10_000 + 100
    buffer.extend({"obs": frames, "step": np.arange(3000)}, env=0)
    kept = buffer.steps()
    assert 1000 < len(buffer) < 3000
    assert kept["step"].tolist() == list(range(3000 - len(buffer), 3000))
    assert np.array_equal(kept["obs"].cpu(), frames[-len(buffer) :])
    assert len(buffer) / 100 <= buffer.compression_ratio("obs") <= 1.2 * len(buffer) / 100
    assert "compressed" in repr(buffer)


@pytest.mark.parametrize(("envs", "steps"), [(1, 3000), (4, 500), (2, 3)])
def test_the_advised_budget_keeps_every_step(envs, steps):
    frames = np.stack([scenes(steps, (32, 32, 3), seed) for seed in range(envs)], 1)

    def holding(budget):
        buffer = Buffer({"obs": Image((32, 32, 3), max_bytes=budget)}, envs * steps, num_envs=envs)
        buffer.extend({"obs": frames})
        return buffer

    budget = budget_for((3, 32, 32), envs, envs * steps, holding(10**9).compression_ratio("obs"))
    assert len(holding(budget)) == envs * steps and budget < 1.1 * frames.nbytes


def test_two_compressed_fields_leave_together():
    rng = np.random.default_rng(0)
    calm, noise = scenes(300, (16, 16, 3)), rng.integers(0, 256, (300, 16, 16, 3), np.uint8)
    buffer = Buffer(dict.fromkeys(("noise", "calm"), Image((16, 16, 3), max_bytes=50 * 768)), 1000)
    for start, stop in ((0, 200), *((t, t + 1) for t in range(200, 300))):
        buffer.extend({"calm": calm[start:stop], "noise": noise[start:stop]}, env=0)
        kept = buffer.steps()
        assert 40 <= len(buffer) <= 50
        assert np.array_equal(kept["calm"].cpu(), calm[stop - len(buffer) : stop])
        assert np.array_equal(kept["noise"].cpu(), noise[stop - len(buffer) : stop])


def test_a_sampler_sees_its_starts_leave():
    buffer = Buffer({"obs": Image((16, 16, 3), max_bytes=30 * 768)}, 1000, device="cpu")
    buffer.extend({"obs": np.zeros((100, 16, 16, 3), np.uint8)}, env=0)
    windows = Windows(buffer, 50)
    windows.sample(1)
    buffer.extend(
        {"obs": np.random.default_rng(0).integers(0, 256, (60, 16, 16, 3), np.uint8)}, env=0
    )
    with pytest.raises(NotReady):
        windows.sample(1)


def test_refusals():
    with pytest.raises(ValueError, match=r"'obs'.*too small for 64 envs"):
        Buffer({"obs": Image((64, 64, 3), max_bytes=100_000)}, 10_000, num_envs=64)
    buffer = Buffer({"obs": Image((8, 8, 3), max_bytes=10_000), "raw": Image((8, 8, 3))}, 10)
    with pytest.raises(ValueError, match=r"'obs'.*compressed"):
        buffer.update([0], {"obs": np.zeros((1, 8, 8, 3), np.uint8)})
    with pytest.raises(ValueError, match="'raw'"):
        buffer.compression_ratio("raw")
