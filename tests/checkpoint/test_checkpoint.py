"""Saving and loading: exact, incremental, atomic, and loud about damage."""

import copy
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from builders import FLAG, NUMBER, assert_same, count_on, counting, episodes, starts
from gpubuf import Buffer, Field, FormatError, Image, Windows
from gpubuf.cli import main
from scenario import CompressedScenario, Scenario

FIXTURES = Path(__file__).parent / "fixtures"


def assert_same_steps(got, expected):
    assert (got.capacity, got.num_envs, got.fields) == (
        expected.capacity,
        expected.num_envs,
        expected.fields,
    )
    for env in range(got.num_envs):
        keys = [*got.fields, "id"]
        assert_same(got.steps(env, keys), expected.steps(env, keys))


def chunk_bytes(folder):
    return {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("gpubuf.checkpoint.tracks.CHUNK_BYTES", 1 << 10)


@pytest.mark.filterwarnings("ignore:.*does not continue")  # after a copy that drops steps
@pytest.mark.parametrize("kind", [Scenario, CompressedScenario])
@pytest.mark.parametrize("seed", range(200, 208))
def test_random_calls_between_incremental_saves(kind, seed, tmp_path, small_chunks):
    class Saving(kind):
        WEIGHTS = (*kind.WEIGHTS, ("resume", 5), ("save", 5), ("update", 10))

        def save(self):
            self.buffer.save(tmp_path)
            assert_same_steps(Buffer.load(tmp_path, mmap=True), self.buffer)

        def reopen(self):
            self.buffer.save(tmp_path)
            return Buffer.load(tmp_path)

    Saving(seed, rows=6).run(100)


@pytest.mark.parametrize("steps", [0, 3, 5, 7, 10])
def test_a_wrapped_ring_goes_on(backend, steps, tmp_path):
    counting(steps, 5).save(tmp_path)
    loaded = Buffer.load(tmp_path)
    count_on(loaded, steps, steps + 1)
    assert loaded.steps()["step"].tolist() == list(range(max(0, steps - 4), steps + 1))


def test_a_checkpoint_moves_between_the_cpu_and_a_device(device_backend, use, tmp_path):
    scenario = Scenario(104, rows=2)
    scenario.run(12)
    scenario.buffer.save(tmp_path / "device")
    sampler = Windows(scenario.buffer, 1, episodes="pad", seed=0)
    state, expected = sampler.state_dict(), sampler.sample(20)
    use("cpu")
    on_cpu = Buffer.load(tmp_path / "device", device="cpu")
    on_cpu.save(tmp_path / "cpu")
    use(device_backend)
    for buffer in (on_cpu, Buffer.load(tmp_path / "cpu"), Buffer.load(tmp_path / "cpu", mmap=True)):
        sampler = Windows(buffer, 1, episodes="pad")
        sampler.load_state_dict(state)
        assert_same(sampler.sample(20), expected)


def test_a_checkpoint_leans_on_no_other(tmp_path):
    counting(4, 10).save(tmp_path / "a")
    loaded = Buffer.load(tmp_path / "a")
    count_on(loaded, 4, 6)
    loaded.save(tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    assert_same_steps(Buffer.load(tmp_path / "b"), loaded)
    loaded.save(tmp_path / "a")
    assert_same_steps(Buffer.load(tmp_path / "a"), loaded)


def test_envs_that_are_out_of_step_take_no_more_room(tmp_path):
    buffer = Buffer({"x": Field()}, 400_000, num_envs=4)
    for env in range(4):
        buffer.extend({"x": np.random.default_rng(env).random(130_000 + 50 * env)}, env=env)
    buffer.save(tmp_path)
    assert sum(chunk_bytes(tmp_path).values()) < 1.02 * 4 * len(buffer)
    assert_same_steps(Buffer.load(tmp_path), buffer)


def test_only_live_steps_and_then_only_changes_are_written(tmp_path):
    buffer = Buffer({"x": Field((256,)), "latent": Field((256,))}, 100_000)
    steps = dict.fromkeys(buffer.fields, np.random.default_rng(0).random((1000, 256)))
    buffer.extend(steps, env=0)
    buffer.save(tmp_path)
    full = chunk_bytes(tmp_path)
    assert sum(full.values()) < 1.01 * 1000 * 2048
    buffer.extend({name: value[:10] for name, value in steps.items()}, env=0)
    buffer.update(buffer.steps(keys=["id"])["id"][::100], {"latent": np.zeros((11, 256))})
    buffer.save(tmp_path)
    assert sum(size for name, size in chunk_bytes(tmp_path).items() if name not in full) < 35_000
    assert_same_steps(Buffer.load(tmp_path), buffer)


def test_write_backs_reach_every_path_and_do_not_pile_up(tmp_path):
    buffer = counting(1000, 1000)
    ids = buffer.steps(keys=["id"])["id"]
    for turn in range(12):
        buffer.update(ids[turn::3], {"step": torch.full_like(ids[turn::3], -turn)})
        buffer.save(folder := tmp_path / str(turn % 2))
        assert_same_steps(Buffer.load(folder), buffer)
        assert sum(chunk_bytes(folder).values()) < 5 * 16_000


def test_two_buffers_may_take_turns_at_one_path(tmp_path):
    first = counting(8, 20)
    first.save(tmp_path)
    second = Buffer.load(tmp_path)
    for turn, buffer in enumerate([first, second, first, counting(3, 9), second]):
        count_on(buffer, 100 * turn, 100 * turn + 2)
        buffer.save(tmp_path, overwrite=True)
        assert_same_steps(Buffer.load(tmp_path), buffer)


def test_other_files_are_left_alone(tmp_path):
    mine = [tmp_path / name for name in ("notes.txt", "model.safetensors", "gpubuf-0.safetensors")]
    for path in mine:
        path.write_text("mine")
    counting(5, 5).save(tmp_path)
    counting(9, 5).save(tmp_path, overwrite=True)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FormatError, match=r"manifest\.json"):
        counting(9, 5).save(tmp_path, overwrite=True)
    assert (tmp_path / "manifest.json").read_text() == "{}"


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_file_is_named(tmp_path, mmap, damage):
    episodes(3, 4).save(tmp_path)
    for path in [*tmp_path.glob("*.safetensors"), tmp_path / "manifest.json"]:
        data = path.read_bytes()
        path.write_bytes(
            data[:-9] + bytes([data[-9] ^ 1]) + data[-8:] if damage == "flip" else data[:-1]
        )
        if damage == "delete":
            path.unlink()
        with pytest.raises(FormatError, match=path.name):
            Buffer.load(tmp_path, mmap=mmap)
        path.write_bytes(data)
    assert len(Buffer.load(tmp_path)) == 7


def test_saving_again_replaces_a_damaged_chunk(tmp_path):
    buffer = counting(5, 10)
    buffer.save(tmp_path)
    for path in tmp_path.glob("*.safetensors"):
        path.write_bytes(b"")
    buffer.save(tmp_path)
    assert_same_steps(Buffer.load(tmp_path), buffer)


def test_a_newer_version_is_named(tmp_path):
    counting(1, 5).save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(FormatError, match=r"manifest\.json has format version 2"):
        Buffer.load(tmp_path)


def test_chunks_are_plain_safetensors(tmp_path):
    counting(7, 5).save(tmp_path)
    (shard,) = json.loads((tmp_path / "manifest.json").read_text())["shards"]
    chunk = safetensors.numpy.load_file(tmp_path / shard["tracks"]["0/rows"][0]["file"])
    assert chunk["values"].tolist() == [2, 3, 4, 5, 6]
    assert (chunk["first"].tolist(), chunk["count"].tolist()) == ([shard["origin"] + 2], [5])


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    buffer = counting(10, 100_000)
    buffer.save(tmp_path)
    before = chunk_bytes(tmp_path)
    count_on(buffer, 10, 50_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # writes past this fail
    try:
        with pytest.raises(OSError):
            buffer.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert chunk_bytes(tmp_path) == before
    assert len(Buffer.load(tmp_path)) == 10
    buffer.save(tmp_path)
    assert_same_steps(Buffer.load(tmp_path), buffer)


SAVER = """
import os, sys, numpy as np, gpubuf, gpubuf.checkpoint.state as state
state.CHUNK_BYTES = 1 << 14
warm = gpubuf.Buffer.load(sys.argv[1])
warm.update(warm.steps(keys=["id", "step"])["id"][:1], {"env": [0]})
warm.extend({"step": [0], "env": [0]}, env=0)
for _ in sys.stdin:  # each line starts a saver, and spares it the imports and the compiling
    if os.fork():
        os.wait()
        print("gone", flush=True)
        continue
    buffer = gpubuf.Buffer.load(sys.argv[1])
    print(os.getpid(), flush=True)
    while True:
        newest = int(buffer.steps()["step"][-1])
        steps = np.arange(newest + 1, newest + 1501)
        buffer.extend({"step": steps, "env": steps}, env=0)
        ids = buffer.steps(keys=["id"])["id"]
        buffer.update(ids, {"env": np.full(len(ids), newest + 1500)})
        buffer.save(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="forks and kills")
def test_a_kill_at_any_moment_leaves_one_whole_checkpoint(tmp_path):
    buffer = Buffer(counting(0, 1).fields, 4000)
    buffer.extend({"step": np.arange(4000), "env": np.full(4000, 3999)}, env=0)
    buffer.save(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    seen, interrupted = set(), 0
    with subprocess.Popen([sys.executable, "-c", SAVER, tmp_path], **pipes) as savers:
        for delay in np.random.default_rng(0).uniform(0, 0.25, 25):
            savers.stdin.write("\n")
            saver = int(savers.stdout.readline())
            time.sleep(delay)
            os.kill(saver, signal.SIGKILL)
            assert savers.stdout.readline() == "gone\n"
            steps = Buffer.load(tmp_path).steps()
            newest = int(steps["step"][-1])
            assert steps["step"].tolist() == list(range(newest - 3999, newest + 1))
            assert (steps["env"] == newest).all()
            seen.add(newest)
            named = (tmp_path / "manifest.json").read_text()
            interrupted += any(name not in named for name in chunk_bytes(tmp_path))
    assert len(seen) > 1 and interrupted
    Buffer.load(tmp_path).save(tmp_path)
    assert all(name in (tmp_path / "manifest.json").read_text() for name in chunk_bytes(tmp_path))


def test_a_mapped_checkpoint_is_frozen_and_never_changes(backend, tmp_path, small_chunks):
    buffer = Buffer({"obs": Image((8, 8, 3)), "is_last": FLAG}, 20)
    frames = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    buffer.extend({"obs": frames, "is_last": np.arange(30) % 7 == 0}, env=0)
    buffer.save(tmp_path)
    mapped = Buffer.load(tmp_path, mmap=True)
    assert mapped.frozen and mapped.nbytes < 20 * 192 and "mapped from" in repr(mapped)
    for _ in range(2):
        assert_same(*(Windows(b, 4, episodes="pad", seed=0).sample(8) for b in (mapped, buffer)))
        for each in (mapped, buffer):
            each.update(each.steps(keys=["id"])["id"][::3], {"obs": frames[:7]})
    assert np.array_equal(Buffer.load(tmp_path).steps()["obs"].cpu(), frames[10:])
    mapped.frozen = False
    with pytest.raises(RuntimeError, match="mmap"):
        mapped.clear()
    mapped.save(tmp_path)
    assert_same_steps(Buffer.load(tmp_path), buffer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_copies_are_whole_and_independent(duplicate):
    buffer = episodes(3, 4, capacity=100_000, close=False)
    buffer.end_episode()
    twin = duplicate(buffer)
    assert_same_steps(twin, buffer)
    assert len(pickle.dumps(buffer)) < 10_000
    buffer.clear()
    assert set(starts(Windows(twin, 2, episodes="whole"))) == {0, 3}


def fixture_steps():
    """What the committed checkpoint and pickle were made from: 11 steps of 2 envs."""
    step = np.arange(22).reshape(11, 2)
    frames = (
        step[..., None, None, None] // 4 + np.arange(16 * 16 * 3).reshape(16, 16, 3) // 96
    ).astype(np.uint8)
    return {
        "step": step,
        "obs": frames[:, :, :2, :3],
        "packed": frames,
        "latent": step / 4,
        "is_last": step % 7 == 3,
    }


@pytest.mark.parametrize("form", ["folder", "mapped", "pickle"])
def test_version_1_opens(form):
    """Made with two saves, a write-back between them, and end_episode after step 7 of env 0."""
    if form == "pickle":
        buffer = pickle.loads((FIXTURES / "buffer-v1.pkl").read_bytes())
    else:
        buffer = Buffer.load(FIXTURES / "checkpoint-v1", mmap=form == "mapped")
    assert buffer.fields["step"] == NUMBER
    expected = fixture_steps()
    expected["latent"][4, 1] = -1
    expected["is_last"][7, 0] = True  # that boundary was saved without its flag
    for env in range(2):
        for key, got in buffer.steps(env).items():
            assert got.tolist() == expected[key][3:, env].tolist(), key
    assert set(starts(Windows(buffer, 1, episodes="whole"))) == {12}


def test_inspect_reports_a_checkpoint(capsys, tmp_path):
    sheet = tmp_path / "sheet.png"
    assert main(["inspect", str(FIXTURES / "checkpoint-v1"), "--sheet", str(sheet)]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "gpubuf checkpoint, 1 rank steps 16 episodes 5," in report
    assert "lengths mean 3.2, min 2, median 3, max 6" in report
    assert "compression packed:" in report and sheet.exists()
    counting(0, 5).save(tmp_path / "empty")
    assert main(["inspect", str(tmp_path / "empty")]) == 0


def test_extra_state_is_saved_with_the_buffer(tmp_path):
    model = torch.nn.Linear(2, 3).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2).bfloat16()).sum().backward()
    optimizer.step()
    plain = {"best": -np.inf, (1, "a"): [None, True, 2**70], "text": "é"}
    state = {"model": model.state_dict(), "moments": optimizer.state_dict()["state"]}
    buffer = counting(3, 5)
    buffer.save(tmp_path, extra={"plain": plain, "state": state, "array": np.eye(2)[::-1]})
    with pytest.raises(TypeError, match=r"extra\['model'\] is a Linear"):
        buffer.save(tmp_path, extra={"model": model})
    extra = Buffer.load(tmp_path).extra
    assert extra["plain"] == plain and extra["array"].tolist() == [[0, 1], [1, 0]]
    torch.testing.assert_close(extra["state"], state, rtol=0, atol=0)
    copy.deepcopy(Buffer.load(tmp_path)).save(tmp_path)
    assert Buffer.load(tmp_path).extra["plain"] == plain
