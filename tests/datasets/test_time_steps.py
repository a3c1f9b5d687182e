"""ExORL, V-D4RL, Dreamer and STORM: rows that hold what led to their observation."""

import pickle

import numpy as np
import pytest

from dataset_truth import (
    Rollout,
    assert_episodes,
    before,
    expected,
    from_second,
    joined,
    rollouts,
    without,
)
from dataset_writers import (
    arrivals,
    chunk_name,
    dreamerv3_stream,
    transitions,
    write_dreamer,
    write_dreamerv3,
    write_exorl,
)
from gpubuf import FormatError, read
from gpubuf.datasets import read_episodes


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
