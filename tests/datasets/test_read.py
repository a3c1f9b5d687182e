"""`read`, and the options that it shares with `read_episodes`."""

import pickle
import threading
import tracemalloc

import h5py
import numpy as np
import psutil
import pytest
import torch

from dataset_truth import assert_episodes, expected, joined, rollouts, stored, without
from dataset_writers import (
    GAMMA,
    WRITERS,
    save_hdf5,
    storm_arrays,
    transitions,
    write_d4rl,
    write_exorl,
    write_macaw,
    write_ogbench,
    write_robomimic,
    write_vd4rl,
)
from gpubuf import Buffer, Field, FormatError, Image, Mix, Transitions, Windows
from gpubuf.datasets import blocks, read, read_episodes
from gpubuf.datasets.containers import hdf5

FLAG = Field((), torch.bool)


@pytest.fixture
def exorl(tmp_path, monkeypatch):
    """A folder with pixels and physics, read in several blocks, and its steps."""
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 2000)
    truth = rollouts(frame=(3, 6, 5))
    for rollout in truth:
        rollout.physics = rollout.obs[:, 0, 0] / 7
    write_exorl(tmp_path, truth, stack=3, extra=lambda r: {"physics": r.physics})
    return tmp_path, joined(expected(r) | {"physics": r.physics} for r in truth)


def test_a_frozen_buffer_of_exactly_the_steps(exorl):
    path, wanted = exorl
    buffer = read(path)
    assert buffer.frozen and buffer.num_envs == 1 and buffer.capacity == len(buffer) == 21
    assert buffer.fields["obs"] == Image((3, 6, 5), layout="CHW")
    assert_episodes([stored(buffer)], [wanted])


@pytest.mark.parametrize("name", WRITERS)
def test_transitions_are_those_that_happened(tmp_path, name):
    truth = rollouts()
    buffer = read(WRITERS[name][1](tmp_path, truth), device="cpu")
    batch = Transitions(buffer, gamma=0.5, seed=0).sample(500)
    keys = ("obs", "action", "reward", "next_obs", "discount")
    drawn = np.unique(np.column_stack([batch[key] for key in keys]), axis=0)
    raw = joined(map(transitions, truth))
    keys = ("observations", "actions", "rewards", "next_observations")
    happened = np.column_stack([*(raw[key] for key in keys), 0.5 * ~raw["terminals"]])
    np.testing.assert_array_equal(drawn, np.unique(happened, axis=0))


@pytest.mark.parametrize("capacity", [None, 18])
def test_macaw_returns_are_the_stored_ones(tmp_path, capacity):
    truth = rollouts((3, 5, 1, 7, 5))  # 18 slots drop the first episode and wrap the last
    keys = ["obs", "mc_rewards", "terminal_obs", "terminal_discounts"]
    buffer = read(write_macaw(tmp_path, truth, capacity), keys=keys)
    batch = Transitions(buffer, gamma=GAMMA, returns=True, seed=0).sample(500)
    assert len(batch["id"].unique()) == (capacity or 21)
    torch.testing.assert_close(batch["mc_return"], batch["mc_rewards"][:, 0])
    torch.testing.assert_close(batch["final_discount"], batch["terminal_discounts"][:, 0])
    assert torch.equal(batch["final_obs"], batch["terminal_obs"])


def test_like_gives_a_buffer_that_mixes(exorl):
    path, wanted = exorl
    fields = {"pixels": Image((6, 5, 3)), "action": Field((2,), torch.float16)}
    fields |= {"reward": Field((1,)), "done": Field(), "task": Field((2,), torch.int32)}
    online = Buffer(fields | {"is_first": FLAG}, 64, num_envs=2)
    rename = {"observation": "pixels", "terminated": "done"}
    demos = read(path, like=online, rename=rename, fill={"task": 3, "reward": 9})
    assert demos.fields == online.fields and demos.device == online.device
    steps = {
        "pixels": wanted["obs"].transpose(0, 2, 3, 1),
        "action": np.float16(wanted["action"]),
        "reward": wanted["reward"][:, None],
        "done": np.float32(wanted["terminated"]),
        "task": np.full((21, 2), 3, np.int32),
        "is_first": wanted["is_first"],
    }
    assert_episodes([stored(demos)], [steps])
    batch = Mix(Windows(online, 3), Windows(demos, 3)).sample(0, 4)
    assert batch["pixels"].shape == (4, 3, 3, 6, 5)
    whole = Windows(demos, 8, episodes="whole", seed=0).sample(200)
    assert len(whole["id"][:, 0].unique()) == 4  # the last episode is closed too


def test_like_takes_neither_a_byte_limit_nor_a_folder(exorl, tmp_path_factory):
    path, wanted = exorl
    fields = {"obs": Image((3, 6, 5), layout="CHW", max_bytes=1000)}
    fields["action"] = Field((2,), store=tmp_path_factory.mktemp("online"))
    demos = read(path, like=Buffer(fields, 8))
    assert_episodes([stored(demos)], [{key: wanted[key] for key in fields}])


def test_storm_rows_like_storms_own_buffer(tmp_path):
    arrays = storm_arrays(done=[4, 19])
    (tmp_path / "demo.pkl").write_bytes(pickle.dumps(arrays))
    scalars = dict.fromkeys(["action", "reward", "terminated"], Field())
    like = Buffer({"obs": Image((8, 6, 3))} | scalars, 8)
    wanted = {key: np.float32(arrays[key.replace("terminated", "done")]) for key in scalars}
    got = stored(read(tmp_path / "demo.pkl", format="storm_aligned", like=like))
    assert_episodes([got], [wanted | {"obs": arrays["obs"]}])


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"pixels": Image((6, 5, 3))}, {}, r"no \['pixels'\].*rename=.*fill="),
        ({"obs": Image((5, 6, 3))}, {}, r"'obs' has steps of shape \(6, 5, 3\)"),
        ({"physics": Image((5, 1, 1))}, {}, "float64 pixels"),
        ({"action": Field((2,), torch.int64)}, {}, "'action'.*int64"),
        ({"task": Field((), torch.uint8)}, {"fill": {"task": 300}}, "fill.*task"),
        ({"task": Field((2,))}, {"fill": {"task": [1, 2, 3]}}, "fill.*task"),
        ({"reward": Field()}, {"fill": {"tsak": 1}}, "tsak"),
        ({"reward": Field()}, {"device": "meta"}, "contradicts"),
        (None, {"keys": ["nope"]}, "has no 'nope'.*physics"),
        (None, {"rename": {"nope": "x"}}, "no 'nope' to rename"),
        (None, {"rename": {"obs": "x", "physics": "x"}}, "same name"),
        (None, {"rename": {"physics": "action"}}, "same name"),
        (None, {"shard": (2, 2)}, "rank < world_size"),
        (None, {"shard": (5, 6)}, "leave this shard none"),
        (None, {"take": "all"}, "take must be"),
        (None, {"max_steps": 0}, "at least 1"),
        (None, {"format": "csv"}, "format must be"),
        (None, {"relabel": lambda episode: episode["reward"][1:]}, "relabel must return"),
    ],
)
def test_bad_options(exorl, fields, options, message):
    with pytest.raises(ValueError, match=message):
        read(exorl[0], like=fields and Buffer(fields, 8), **options)


@pytest.mark.parametrize(("take", "first"), [("start", 0), ("middle", 40), ("end", 80)])
def test_a_slice_of_a_file(tmp_path, take, first):
    (tmp_path / "demo.pkl").write_bytes(pickle.dumps(storm_arrays(100)))
    steps = stored(read(tmp_path, format="storm_aligned", max_steps=20, take=take))
    assert steps["action"].tolist() == list(range(first, first + 20))
    assert steps["is_first"].tolist() == steps["is_last"].tolist()[::-1] == [True] + 19 * [False]


@pytest.mark.parametrize("count", [1, 6, 7, 13, 21, 99])
def test_slices_across_episodes_close_them(exorl, count):
    path, wanted = exorl
    first = max(0, 21 - count) // 2
    wanted = {key: values[first : first + count] for key, values in wanted.items()}
    if not wanted["is_last"][-1] and not wanted["terminated"][-1]:
        wanted["truncated"][-1] = True
    wanted["is_first"][0] = wanted["is_last"][-1] = True
    assert_episodes([stored(read(path, max_steps=count, take="middle"))], [wanted])


def test_shard_then_relabel_then_take(exorl):
    path, wanted = exorl
    seen = []

    def relabel(episode):
        seen.append(len(episode["physics"]))
        return torch.from_numpy(np.roll(episode["physics"][:, 0], -1))

    like = Buffer({"reward": Field()}, 8)
    buffer = read(path, like=like, relabel=relabel, shard=(0, 2), max_steps=9, take="end")
    assert seen == [6, 8]
    rewards = np.float32([0, *wanted["physics"][9:16, 0], 0])
    np.testing.assert_array_equal(stored(buffer)["reward"], rewards)


def test_rewards_for_a_dataset_that_has_none(tmp_path):
    path = write_ogbench(tmp_path, rollouts((3,), terminate=False))
    (episode,) = read_episodes(path, relabel=lambda episode: np.ones(len(episode["obs"])))
    assert episode["reward"].tolist() == [1, 1, 1, 0]
    buffer = read(path, fill={"reward": 0}, rename={"qpos": "joints"})
    assert buffer.fields["reward"] == Field() and buffer.fields["joints"] == Field((3,))


def test_errors_in_relabel_pass_through_and_nothing_stays_open(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 500)
    path = write_d4rl(tmp_path, rollouts((5,) * 12))
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError) as caught:
        read(path, relabel=lambda episode: 1 / 0)
    assert caught.traceback  # still held, as in an interactive session
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)


def test_more_files_than_can_be_open(tmp_path):
    resource = pytest.importorskip("resource")
    write_vd4rl(tmp_path, rollouts((3,) * 25 + (99,)), rows=3)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        assert len(read(tmp_path)) == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_dataset_that_cannot_fit_is_refused_unread(tmp_path, monkeypatch):
    rows = 100_000
    arrays = {"actions": np.ones(rows), "terminals": np.arange(rows) % 10 == 9}
    path = save_hdf5(tmp_path / "huge.hdf5", arrays)
    with h5py.File(path, "a") as file:  # 5 TB that were never written take no space
        file.create_dataset("observations", (rows, 4096, 4096, 3), "u1", chunks=(1, 256, 256, 3))
    keys, original = [], hdf5.Hdf5.read
    monkeypatch.setattr(hdf5.Hdf5, "read", lambda *a: keys.append(a[1]) or original(*a))
    with pytest.raises(MemoryError, match="obs"):
        read(path)
    assert keys == ["terminals"]


@pytest.mark.parametrize("write", [write_ogbench, write_d4rl, write_robomimic])
@pytest.mark.parametrize("lengths", [(20,) * 60, (600, 600)], ids=["short", "long"])
def test_memory_stays_within_a_few_blocks_or_one_episode(tmp_path, monkeypatch, write, lengths):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(hdf5, "INFLATE_BYTES", 1 << 17)  # an eighth of a block, as it is unpatched
    monkeypatch.setattr("gpubuf.datasets.formats.transitions.HELD_BYTES", 9 << 18)  # in step too
    truth = rollouts(lengths, frame=(1, 1, 1))
    for rollout in truth:
        rollout.obs = np.broadcast_to(rollout.obs, (len(rollout.obs), 64, 64, 3))
    path = write(tmp_path, truth)
    tracemalloc.start()
    try:
        total = sum(map(lambda episode: episode["obs"].nbytes, read_episodes(path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total > 14e6 and peak < 0.8 * total  # a long episode is half, and a band an eighth


def test_float_frames_fit_a_float_field(tmp_path):
    arrays = storm_arrays() | {"obs": np.full((20, 8, 6, 3), 0.5, np.float32)}
    (tmp_path / "demo.pkl").write_bytes(pickle.dumps(arrays))
    assert len(read(tmp_path, like=Buffer({"obs": Field((8, 6, 3))}, 8))) == 20
    with pytest.raises(FormatError, match=r"demo\.pkl.*float32 pixels"):
        read(tmp_path, like=Buffer({"obs": Image((8, 6, 3))}, 8))


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        ("rewards", 1e300, {}),
        ("observations", 1e300, {"like": {"obs": Field((3,))}}),
        ("observations", -1e5, {"like": {"obs": Field((3,), torch.float16)}}),
        ("observations", 3.4e38, {"like": {"obs": Field((3,), torch.bfloat16)}}),
        ("actions", 1, {"relabel": lambda episode: np.full(len(episode["obs"]), 1e300)}),
        ("actions", 1, {"fill": {"scale": 1e300}}),
    ],
)
def test_values_that_would_overflow_are_refused(tmp_path, key, value, options):
    arrays = without(joined(map(transitions, rollouts())), "next_observations")
    arrays[key] = arrays[key].astype(float)
    arrays[key][3] = value
    options = {k: Buffer(v, 8) if k == "like" else v for k, v in options.items()}
    with pytest.raises(ValueError, match=r"cannot hold|does not fit"):
        read(save_hdf5(tmp_path / "a.h5", arrays), **options)


def test_stored_infinities_stay(tmp_path):
    arrays = joined(map(transitions, rollouts((2,)))) | {"rewards": [np.inf, np.nan]}
    rewards = stored(read(path=save_hdf5(tmp_path / "a.h5", arrays)))["reward"]
    np.testing.assert_array_equal(rewards, [np.inf, np.nan, 0])


def test_a_shard_takes_no_more_reads_than_the_whole(tmp_path, monkeypatch):
    path = write_d4rl(tmp_path, rollouts((3,) * 500))
    calls, original = [], hdf5.Hdf5.read
    monkeypatch.setattr(hdf5.Hdf5, "read", lambda *a: calls.append(a) or original(*a))
    read(path)
    whole = len(calls)
    read(path, shard=(1, 2))
    assert len(calls) - whole <= whole < 20


def test_a_bar_shows_on_long_work_alone(exorl, monkeypatch, capsys):
    monkeypatch.setattr("gpubuf._threads.QUIET_SECONDS", 1000)
    read(exorl[0])
    assert not capsys.readouterr().err
    monkeypatch.setattr("gpubuf._threads.QUIET_SECONDS", 0)
    read(exorl[0])
    assert "reading" in capsys.readouterr().err


def test_chunks_are_not_read_as_older_dreamer_episodes(tmp_path):
    flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.zeros(3, bool))
    rows = dict.fromkeys(("vector", "action", "reward"), np.zeros(3))
    np.savez(tmp_path / "chunk.npz", stepid=np.zeros((3, 20), np.uint8), **rows, **flags)
    with pytest.raises(FormatError, match=r"chunk\.npz.*dreamerv3"):
        read(tmp_path, format="dreamer")
