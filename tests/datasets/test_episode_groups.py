"""robomimic, LIBERO, Isaac Lab and ManiSkill: an HDF5 group for each episode."""

import dataclasses

import numpy as np
import pytest

from dataset_truth import (
    Rollout,
    after,
    assert_episodes,
    before,
    expected,
    rollouts,
    without,
)
from dataset_writers import (
    write_groups,
    write_libero,
    write_maniskill,
)
from gpubuf.datasets import read_episodes
from gpubuf.datasets.align import STEP_FLAGS
from gpubuf.datasets.dataset import Dataset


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
