"""Each action and reward sits with the observation it was taken from, in every format."""

import dataclasses
import json
import pickle
from functools import partial

import h5py
import numpy as np
import pytest

from dataset_truth import (
    Rollout,
    after,
    assert_episodes,
    before,
    expected,
    from_second,
    joined,
    rollouts,
    stored,
    without,
)
from dataset_writers import (
    GAMMA,
    WRITERS,
    arrivals,
    chunk_name,
    dreamerv3_stream,
    macaw_ring,
    marks,
    save_hdf5,
    transitions,
    write_d4rl,
    write_dreamer,
    write_dreamerv3,
    write_exorl,
    write_groups,
    write_libero,
    write_macaw,
    write_maniskill,
    write_minari,
    write_ogbench,
    write_robomimic,
    write_vd4rl,
)
from gpubuf import FormatError, read
from gpubuf.datasets import blocks, read_episodes
from gpubuf.datasets.align import STEP_FLAGS
from gpubuf.datasets.containers import hdf5
from gpubuf.datasets.dataset import Dataset

TWELVE = (5, 1, 7, 4, 2, 3, 1, 1, 6, 2, 3, 4)  # more than ten, so that lexical order is wrong


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("frame", [None, (6, 5, 3)])
def test_steps_in_order_whatever_the_blocks_and_shard(tmp_path, monkeypatch, name, frame):
    format, write = WRITERS[name]
    if frame and format in ("exorl", "vd4rl"):
        frame = (3, 6, 5)
    truth = rollouts(TWELVE, frame=frame)
    path, wanted = write(tmp_path, truth), [expected(rollout) for rollout in truth]
    assert Dataset(path).format == format
    assert_episodes(read_episodes(path), wanted)
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 900)
    assert_episodes(read_episodes(path, format=format), wanted)
    assert_episodes(read_episodes(path, shard=(1, 3)), wanted[1::3])
    assert_episodes(read_episodes(path, episodes=[10, 2, 3, 2]), [wanted[i] for i in (10, 2, 3, 2)])
    for size in (1, 500):  # these blocks end inside episodes
        monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", size)
        assert_episodes([stored(read(path))], [joined(wanted)])


@pytest.mark.parametrize(
    ("write", "drop"), [(write_d4rl, "next_observations"), (write_robomimic, "next_obs/eye")]
)
def test_a_lost_final_observation_is_repeated_only_after_termination(tmp_path, write, drop):
    truth = rollouts(TWELVE)
    got = read_episodes(write(tmp_path, truth, drop=[drop]))
    assert_episodes(got, [expected(rollout, final=False) for rollout in truth])


def test_exorl_unstacks_frames(tmp_path):
    truth = rollouts(frame=(3, 6, 5))
    assert_episodes(read_episodes(write_exorl(tmp_path, truth, stack=3)), map(expected, truth))


@pytest.mark.parametrize(
    ("frame", "layout"),
    [((84, 84, 3), "HWC"), ((84, 84, 9), "HWC"), ((84, 84, 1), "HWC"), ((6, 16, 16), "CHW")],
)
def test_exorl_frames_that_are_no_stack_stay_whole(tmp_path, frame, layout):
    truth = rollouts(frame=frame)
    truth[0].obs[:] = 7 if layout == "HWC" else truth[0].obs  # a still picture is no stack either
    assert_episodes(read_episodes(write_exorl(tmp_path, truth)), map(expected, truth))
    assert read(tmp_path).fields["obs"].layout == layout


def test_exorl_cameras_that_pass_for_a_stack_at_first_are_not_cut(tmp_path):
    truth = rollouts(frame=(6, 16, 16))
    truth[0].obs[:] = 0
    with pytest.raises(FormatError, match=r"npz.*no stack"):
        list(read_episodes(write_exorl(tmp_path, truth)))


@pytest.mark.parametrize(("write", "key"), [(write_exorl, "skill"), (write_dreamer, "logprob")])
def test_what_chose_an_action_moves_with_it(tmp_path, write, key):
    write(tmp_path, rollouts(), extra=lambda r: {key: before(r.action)})
    steps = joined(read_episodes(tmp_path, keys=[key]))
    np.testing.assert_array_equal(steps[key], steps["action"])


def test_exorl_keeps_physics_wide_rewards_and_a_real_discount(tmp_path):
    def extra(r):
        rows = np.arange(len(r.obs), dtype=np.float32)[:, None]
        discount = 1 / (1 + rows) if len(r) == 7 else np.ones_like(rows)
        return {"physics": r.obs / np.float64(3), "reward": rows * [1, 2, 3, 4], "skill": rows,
                "discount": discount}  # fmt: skip

    truth = rollouts((2, 7))
    first, second = read_episodes(write_exorl(tmp_path, truth, extra=extra))
    np.testing.assert_array_equal(first["physics"], truth[0].obs / np.float64(3), strict=True)
    assert first["reward"].tolist() == [[1, 2, 3, 4], [2, 4, 6, 8], [0, 0, 0, 0]]
    assert first["discount"].tolist() == [1, 1, 0]
    assert second["discount"][0] == 0.5
    assert "skill" not in first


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


@pytest.mark.parametrize("chunks", [(7, 1, 3, 4), (64, 3, 6, 5), (1, 2, 6, 2)])
@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"compression": "lzf"}])
@pytest.mark.parametrize("window", [450, 1 << 20])
def test_hdf5_chunks_that_straddle_blocks(tmp_path, monkeypatch, chunks, filters, window):
    truth = rollouts(TWELVE * 2, frame=(3, 6, 5))
    path = write_vd4rl(tmp_path, truth, rows=1000) / "0.hdf5"
    with h5py.File(path, "a") as file:
        frames = file.pop("observation")[:]
        options = {"compression": "gzip", "chunks": chunks} | filters
        file.create_dataset("observation", data=frames, **options)
    monkeypatch.setattr(hdf5, "CACHE_BYTES", window)
    monkeypatch.setattr(hdf5, "INFLATE_BYTES", 500)
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 2000)
    assert_episodes(read_episodes(path), map(expected, truth))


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


def test_dreamer_keeps_several_observations_and_lost_lives(tmp_path):
    def extra(r):
        life = np.arange(len(r.obs)) == 2
        return {"observation": r.obs[:, 0], "log_score": r.obs, "is_terminal": life}

    (episode,) = read_episodes(write_dreamer(tmp_path, rollouts((5,)), extra=extra))
    assert {"image", "observation"} <= episode.keys()
    assert not {"obs", "log_score"} & episode.keys()
    assert episode["terminated"].tolist() == [0, 1, 0, 0, 0, 0]
    assert episode["truncated"].tolist() == [0, 0, 0, 0, 1, 0]


def test_dreamerv3_follows_the_links_of_interleaved_envs(tmp_path):
    envs = [rollouts(seed=seed) for seed in range(2)]
    for env, truth in enumerate(envs):
        write_dreamerv3(tmp_path, truth, env=env)
    assert_episodes(read_episodes(tmp_path), map(expected, envs[0] + envs[1]))
    state = joined(read_episodes(tmp_path, keys=["dyn/deter"]))["dyn/deter"]
    assert state[:, 0].tolist() == 2 * list(range(21))


def test_dreamerv3_from_2023_with_junk_rows_repeats_and_an_open_episode(tmp_path):
    (truth,) = rollouts((9,))
    flat = without(dreamerv3_stream([truth]), "stepid", "dyn/deter")
    flat["reset"] = flat["is_last"]
    for time, (index, rows, linked) in enumerate([(0, 2, False), (0, 5, True), (1, 3, False)]):
        chunk = {key: values[5 * index :][:5].copy() for key, values in flat.items()}
        for values in chunk.values():
            values[rows:] = 1
        np.savez_compressed(tmp_path / chunk_name(time, 0, index, rows, linked), **chunk)
    wanted = Rollout(truth.obs[:8], truth.action[:7], truth.reward[:7], False)
    assert_episodes(read_episodes(tmp_path), [expected(wanted)])


def test_dreamerv3_from_2024_keeps_its_latents_apart(tmp_path):
    truth = rollouts()
    flat = dreamerv3_stream(truth)
    flat |= {"deter": flat["dyn/deter"], "stoch": flat.pop("dyn/deter")}
    np.savez(tmp_path / chunk_name(0, 0, 0, 21), **flat)
    assert_episodes(read_episodes(tmp_path), map(expected, truth))
    assert joined(read_episodes(tmp_path, keys=["deter"]))["deter"][:, 0].tolist() == [*range(21)]


def test_storm_actions_move_back_to_the_frame_they_were_taken_from(tmp_path):
    truth = rollouts((5, 4), terminate=True)
    arrays = joined(map(arrivals, truth))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays | {"life_loss": arrays["action"]}))
    wanted = [expected(from_second(rollout)) for rollout in truth]
    assert_episodes(read_episodes(tmp_path), wanted)
    steps = joined(read_episodes(tmp_path, keys=["life_loss"]))
    np.testing.assert_array_equal(steps["life_loss"], steps["action"])


def test_a_pickle_with_next_observations_is_aligned_already(tmp_path):
    truth = rollouts((3, 4), terminate=False)
    flat = joined(map(transitions, truth))
    names = {"obs": "observations", "next_obs": "next_observations", "action": "actions"}
    names |= {"reward": "rewards", "done": "timeouts", "truncated": "timeouts"}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({k: flat[key] for k, key in names.items()}))
    assert_episodes(read_episodes(tmp_path), [expected(r, final=False) for r in truth])


def point(*moves):
    """A point that starts at 0 and is moved by each action."""
    action = np.float32(moves)[:, None]
    return Rollout(before(action).cumsum(0), action, action[:, 0], True)


def test_libero_records_observations_after_the_action(tmp_path):
    path = write_libero(tmp_path, [point(1, 10, 100)])
    (episode,) = read_episodes(path, keys=["obs", "states", "robot_states"])
    assert Dataset(path).format == "libero"
    assert episode["obs"][:, 0].tolist() == episode["robot_states"][:, 0].tolist() == [1, 11, 111]
    assert episode["action"][:, 0].tolist() == episode["reward"].tolist() == [10, 100, 0]
    assert episode["states"][:2, 0].tolist() == [1, 11]
    assert episode["terminated"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("observed", [True, False])
def test_isaac_lab_records_states_after_the_action(tmp_path, observed):
    def arrays(r):
        demo = {
            "actions": r.action,
            "states/robot/x": r.obs[1:],
            "initial_state/robot/x": r.obs[:1],
        }
        return demo | ({"obs/x": r.obs[:-1]} if observed else {})

    path = write_groups(tmp_path / "a.hdf5", "data/demo_", [point(1, 10, 100)], arrays)
    (episode,) = read_episodes(path, keys=["states", "obs"] if observed else None)
    assert episode["obs"][:, 0].tolist() == [0, 1, 11, 111][: 4 - observed]
    assert episode["action"][:3, 0].tolist() == [1, 10, 100]
    if observed:
        assert episode["states/robot/x"][:, 0].tolist() == [0, 1, 11]


def test_robomimic_time_limits_in_dones_are_told_by_sparse_rewards(tmp_path):
    def arrays(r):
        return {"obs": r.obs[:-1], "next_obs": r.obs[1:], "actions": r.action,
                "rewards": r.reward, "dones": r.last()}  # fmt: skip

    truth = [dataclasses.replace(r, reward=np.float32(r.last(r.terminated))) for r in rollouts()]
    path = write_groups(tmp_path / "a.h5", "data/demo_", truth, arrays)
    assert_episodes(read_episodes(path), map(expected, truth))


def test_maniskill2_ends_at_success(tmp_path):
    def arrays(r):
        return {"env_states": r.obs, "actions": r.action, "success": r.last(r.terminated)}

    path = write_groups(tmp_path / "trajectory.h5", "traj_", rollouts(), arrays)
    assert_episodes(read_episodes(path), [without(expected(r), "reward") for r in rollouts()])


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


@pytest.mark.parametrize("name", [*WRITERS, "lost"])
def test_saved_episodes_come_back_unchanged(tmp_path, tmp_path_factory, name):
    write = partial(write_d4rl, drop=["next_observations"]) if name == "lost" else WRITERS[name][1]
    episodes = list(read_episodes(write(tmp_path_factory.mktemp("source"), rollouts())))
    for index, episode in enumerate(episodes):
        episode |= {
            "discount": episode["reward"] / 2,
            "image": np.ones((len(episode["obs"]), 5, 5, 3)),
        }
        np.savez(tmp_path / f"20210101T00000{index}-ab-5.npz", **episode)
    assert_episodes(read_episodes(tmp_path), episodes)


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


def test_robomimic_is_never_split_at_dones(tmp_path):
    def arrays(r):
        return {"obs/eef": r.obs[1:], "obs/arm/qpos": r.obs[1:], "obs/reward": r.reward,
                "actions": r.action, "dones": [0, 1, 1, 0, 0]}  # fmt: skip

    (episode,) = read_episodes(write_groups(tmp_path / "a.h5", "data/demo_", rollouts([5]), arrays))
    assert episode["terminated"].tolist() == [0, 1, 1, 0, 0]
    assert episode.keys() - {*STEP_FLAGS} == {"eef", "arm/qpos", "obs/reward", "action"}


def test_maniskill_states_stand_in_for_observations(tmp_path):
    truth = rollouts()
    path = write_maniskill(tmp_path, truth, drop=["obs"])
    wanted = [expected(r) | {"success": after(r.last())} for r in truth]
    assert_episodes(read_episodes(path, keys=["obs", "success"]), wanted)


def test_ogbench_ends_at_time_limits_and_has_no_reward(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 900)
    truth = rollouts(TWELVE, terminate=False)
    wanted = [without(expected(rollout), "reward") for rollout in truth]
    assert_episodes(read_episodes(write_ogbench(tmp_path, truth)), wanted)


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("frames", ["raw", "jpeg", "jpeg of one size", "grey jpeg"])
def test_minari_frames_match_minari(tmp_path, form, frames):
    from minari.dataset.minari_storage import MinariStorage

    truth = rollouts((3, 2), frame=(32, 40) if "grey" in frames else (32, 40, 3))
    if "one size" in frames:
        truth = [dataclasses.replace(r, obs=r.obs[:1].repeat(len(r.obs), 0)) for r in truth]
    write_minari(tmp_path, truth, form, jpeg_encoding=frames != "raw")
    theirs = MinariStorage.read(tmp_path / "data").get_episodes([0, 1])
    wanted = [
        expected(r) | {"obs": np.reshape(e["observations"], (len(r.obs), 32, 40, -1))}
        for r, e in zip(truth, theirs, strict=True)
    ]
    path = tmp_path / "data/metadata.json"  # older releases do not say whether they encode
    path.write_text(json.dumps(without(json.loads(path.read_text()), "jpeg_encoding")))
    assert_episodes(read_episodes(tmp_path), wanted)
    if form == "hdf5":
        path.unlink()
        assert_episodes(read_episodes(tmp_path), wanted)


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
def test_minari_nested_spaces_text_and_infos(tmp_path, form):
    from gymnasium import spaces

    def observe(r):
        pair = (r.obs.reshape(-1, 3, 1), np.arange(len(r.obs)))
        return {"goal": r.obs, "pair": pair, "mission": ["go"] * len(r.obs)}

    pair = spaces.Tuple([spaces.Box(0, 1, (3, 1)), spaces.Discrete(9)])
    space = spaces.Dict(goal=spaces.Box(0, 1, (3,)), pair=pair, mission=spaces.Text(5))
    truth = rollouts((3,))
    write_minari(tmp_path, truth, form, space, observe)
    wanted = without(expected(truth[0]), "obs")
    nested = {"goal": truth[0].obs, "pair/0": truth[0].obs[..., None], "pair/1": np.arange(4)}
    with pytest.warns(UserWarning, match="mission"):
        assert_episodes(read_episodes(tmp_path), [wanted | nested])
    grid = {"infos/grid": np.arange(16).reshape(4, 2, 2)}
    assert_episodes(read_episodes(tmp_path, keys=["infos"]), [wanted | grid])
    with pytest.raises(FormatError, match=r"mission.*not an array of numbers"):
        read_episodes(tmp_path, keys=["mission"])


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_minari_episode_in_several_record_batches(tmp_path, form):
    truth = rollouts((40_000,))
    assert_episodes(read_episodes(write_minari(tmp_path, truth, form)), map(expected, truth))
