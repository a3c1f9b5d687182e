"""Where steps lie, and who may touch them at once."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_same
from gpubuf import Buffer, Field, Image, Prioritized, Windows
from gpubuf._store import memory
from workload import Workload


@pytest.mark.parametrize("store", ["host", "disk"])
def test_every_store_gives_the_batches_of_the_cpu(backend, store, use, tmp_path):
    placed = Workload(store=tmp_path if store == "disk" else store)
    use("cpu")
    plain = Workload(device="cpu")
    for _ in range(1 if backend == "interpreter" else 8):
        for got, expected in zip(placed.round(3).values(), plain.round(3).values(), strict=True):
            sums = expected.keys() & {"reward", "discount", "weight", "mc_return", "final_discount"}
            assert_same(got, expected, skip=["id", "start_id", *sums])
            for key in sums:
                torch.testing.assert_close(got[key].cpu(), expected[key])


def test_a_field_on_disk_has_a_file_while_its_buffer_lives(tmp_path):
    buffer = Buffer({"obs": Image((8, 8, 3), store=tmp_path / "new"), "x": Field()}, 100)
    buffer.add({"obs": np.full((1, 8, 8, 3), 7, np.uint8), "x": [1]})
    (ring,) = (tmp_path / "new").iterdir()
    assert ring.read_bytes() == bytes([7] * 192 + [0] * 192 * 99)
    with pytest.raises(ValueError, match="empty folder"):
        Buffer({"x": Field()}, 100, store=tmp_path / "new")
    buffer.save(tmp_path / "saved")
    del buffer
    gc.collect()
    assert not ring.exists()
    assert Buffer.load(tmp_path / "saved", store=tmp_path / "new").steps()[
        "obs"
    ].unique().tolist() == [7]


def test_the_rings_of_a_killed_process_are_reclaimed(tmp_path):
    code = (
        "import gpubuf, os, pathlib\n"
        "buffer = gpubuf.Buffer({'x': gpubuf.Field()}, 9, store=pathlib.Path())\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    (left,) = tmp_path.iterdir()
    buffer = Buffer({"x": Field()}, 9, store=tmp_path)
    assert not left.exists() and len(buffer) == 0


def test_a_disk_that_is_too_small_is_refused(tmp_path):
    with pytest.raises(MemoryError, match="obs"):
        Buffer({"obs": Image((1024, 1024, 3))}, 10**9, store=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_collectors_a_learner_and_a_saver_at_once(backend, tmp_path):
    fields = {"obs": Image((32, 32, 3)), "step": NUMBER, "is_last": FLAG}
    buffer, done = Buffer(fields, 2 * 50, num_envs=2), threading.Event()

    def assert_whole(steps, frames):
        assert (steps.diff() == 1).all()
        assert (frames.flatten(steps.ndim) == steps[..., None] % 256).all()

    def collect(env):
        step = 0
        while not done.is_set():
            values = {"obs": np.full((2, 32, 32, 3), step % 256, np.uint8), "step": [step] * 2}
            buffer.add(values | {"is_last": [step % 9 == 8] * 2}, mask=np.arange(2) == env)
            step += 1

    def learn():
        sampler = Windows(buffer, 5, episodes="within", pixels=None, select=Prioritized())
        drawn = 0
        while drawn < 100:
            if sampler.ready():
                batch = sampler.sample(16)
                assert_whole(batch["step"], batch["obs"])
                sampler.selector.update(batch["start_id"], batch["step"][:, 0])
                drawn += 1

    def save():
        for _ in range(8):
            buffer.save(tmp_path)
            for env in range(2):
                steps = Buffer.load(tmp_path).steps(env)
                assert_whole(steps["step"], steps["obs"])

    with ThreadPoolExecutor(4) as pool:
        collectors = [pool.submit(collect, env) for env in range(2)]
        try:
            for job in [pool.submit(learn), pool.submit(save)]:
                job.result()
        finally:
            done.set()
    for collector in collectors:
        collector.result()


def test_a_failed_allocation_gives_back_what_came_before_it(monkeypatch):
    allocate, rings = memory.allocate, []

    def only_once(*args):
        if rings:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more")
        rings.append(weakref.ref(ring := allocate(*args)))
        return ring

    monkeypatch.setattr(memory, "allocate", only_once)
    with pytest.raises(MemoryError, match=r"(?s)out of memory.*a: 36 bytes.*b: 36 bytes") as caught:
        Buffer({"a": Field(), "b": Field()}, 9)
    assert caught.value and rings[0]() is None
