"""MACAW, D4RL and OGBench: flat arrays, whose episodes must be found."""

import numpy as np
import pytest

from dataset_truth import (
    TWELVE,
    Rollout,
    after,
    assert_episodes,
    before,
    expected,
    joined,
    rollouts,
    without,
)
from dataset_writers import (
    GAMMA,
    macaw_ring,
    marks,
    save_hdf5,
    transitions,
    write_d4rl,
    write_dreamer,
    write_macaw,
    write_ogbench,
    write_vd4rl,
)
from gpubuf.datasets import blocks, read_episodes
from gpubuf.datasets.containers import hdf5


@pytest.mark.parametrize("gamma", [0.9, 1.0])
@pytest.mark.parametrize("capacity", range(7, 18))
def test_macaw_ring_wrapped_anywhere(tmp_path, capacity, gamma):
    truth = rollouts((5, 2, 4, 6), terminate=False)
    wanted, room = [], capacity
    for r in reversed(truth):  # the oldest survivor has lost its last steps
        if n := min(room, len(r)):
            wanted.insert(0, expected(Rollout(r.obs[: n + 1], r.action[:n], r.reward[:n], False)))
        room -= n
    got = list(read_episodes(write_macaw(tmp_path, truth, capacity, gamma)))
    if gamma == 1 or capacity in (10, 12):  # nothing in the file shows which episode is oldest
        got, wanted = (sorted(e, key=lambda episode: episode["obs"][0, 0]) for e in (got, wanted))
    assert_episodes(got, wanted)


def test_macaw_with_every_other_row_gives_true_transitions(tmp_path):
    ring = {key: rows[::2] for key, rows in macaw_ring(rollouts((6, 6))).items()}
    path = save_hdf5(tmp_path / "thin.h5", ring | {"discount_factor": GAMMA})
    got = np.stack([episode["obs"] for episode in read_episodes(path)])
    np.testing.assert_array_equal(got, np.stack([ring["obs"], ring["next_obs"]], 1))


def test_vd4rl_shards_in_any_order_and_with_a_gap(tmp_path):
    truth = rollouts(TWELVE)
    write_vd4rl(tmp_path, truth)
    assert_episodes(read_episodes(sorted(map(str, tmp_path.iterdir()))), map(expected, truth))
    (tmp_path / "1.hdf5").unlink()  # rows 4 to 7: the end of episode 0, and episode 1
    (tmp_path / "2.hdf5").unlink()  # the first four rows of episode 2
    head, tail = list(read_episodes(tmp_path))[:2]
    a, c = truth[0], truth[2]
    assert_episodes([head], [expected(Rollout(a.obs[:4], a.action[:3], a.reward[:3], False))])
    assert_episodes([tail], [expected(Rollout(c.obs[4:], c.action[4:], c.reward[4:], True))])


def test_vd4rl_npz_with_a_short_last_episode(tmp_path):
    truth = rollouts((500, 30), frame=(5, 5, 3), terminate=False)
    write_dreamer(tmp_path, truth, version=1, extra=lambda _: marks(truth[0]))
    for format in (None, "vd4rl"):
        assert_episodes(read_episodes(tmp_path, format=format), map(expected, truth))


@pytest.mark.parametrize("key", ["truncations", "truncated", "timeout"])
def test_d4rl_time_limits_under_other_names(tmp_path, key):
    truth = rollouts(terminate=False)
    arrays = without(joined(map(transitions, truth)), "next_observations")
    path = save_hdf5(tmp_path / "a.hdf5", {key: arrays.pop("timeouts")} | arrays)
    assert_episodes(read_episodes(path), [expected(r, final=False) for r in truth])


def test_d4rl_files_that_were_joined_at_an_unflagged_tail(tmp_path):
    truth = rollouts(terminate=False)
    arrays = joined(map(transitions, truth))
    arrays["timeouts"][12] = False
    assert_episodes(read_episodes(save_hdf5(tmp_path / "a.h5", arrays)), map(expected, truth))


def test_d4rl_without_timeouts_finds_them_in_next_observations(tmp_path):
    truth = rollouts(TWELVE)
    assert_episodes(read_episodes(write_d4rl(tmp_path, truth, ["timeouts"])), map(expected, truth))


def test_d4rl_antmaze_is_not_split_at_the_goal(tmp_path):
    arrays = joined(map(transitions, rollouts((8, 8), terminate=False)))
    arrays["terminals"] = np.isin(np.arange(16), [3, 4, 5, 6]).astype(float)
    path = save_hdf5(tmp_path / "antmaze.hdf5", without(arrays, "next_observations"))
    first, second = read_episodes(path)
    assert first["terminated"].tolist() == [0, 0, 0, 1, 1, 1, 1, 0]
    assert len(second["obs"]) == 8


@pytest.mark.parametrize("held", [0, 2 << 20])
def test_d4rl_observations_are_unpacked_once_if_they_can_be_held(tmp_path, monkeypatch, held):
    truth = rollouts((70_000, 3, 30_000), terminate=False)  # the search takes two slices
    path = write_d4rl(tmp_path, truth, ["timeouts"], compression=None)
    monkeypatch.setattr("gpubuf.datasets.formats.transitions.HELD_BYTES", held)
    episodes = read_episodes(path)
    keys, original = set(), hdf5.Hdf5.read
    monkeypatch.setattr(hdf5.Hdf5, "read", lambda *a: keys.add(a[1]) or original(*a))
    assert_episodes(episodes, map(expected, truth))
    assert keys - {"actions", "rewards"} == (
        set() if held else {"observations", "next_observations"}
    )


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("task", [False, True])
def test_ogbench_as_saved_from_its_loader(tmp_path, compact, task):
    def loaded(r):
        rows = {"observations": r.obs[:-1], "actions": r.action, "terminals": r.last()}
        rows |= {"rewards": r.reward, "masks": ~r.last(r.terminated)} if task else {}
        if not compact:
            return rows | {"next_observations": r.obs[1:]}
        rows = {key: after(values, 1) for key, values in rows.items()}
        return rows | {"observations": r.obs, "valids": ~before(r.last())}

    truth = rollouts(terminate=task)
    np.savez(tmp_path / "a.npz", **joined(map(loaded, truth)))
    wanted = [without(expected(r), *([] if task else ["reward"])) for r in truth]
    assert_episodes(read_episodes(tmp_path), wanted)


def test_ogbench_ends_at_time_limits_and_has_no_reward(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 900)
    truth = rollouts(TWELVE, terminate=False)
    wanted = [without(expected(rollout), "reward") for rollout in truth]
    assert_episodes(read_episodes(write_ogbench(tmp_path, truth)), wanted)
