"""The offline example's relabelling, against the rewards that the simulator really gave."""

import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from gpubuf.datasets import read_episodes


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip("dm_control")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/offline.py"))


def test_relabelled_rewards_are_the_simulators(tmp_path, example):
    env = example["make_env"]("cartpole-swingup", 0)
    raw = example["roll_out"](env, example["explorer"](env, np.random.default_rng(0)))
    np.savez(tmp_path / "episode_0_1000.npz", **raw | {"reward": 0 * raw["reward"]})
    (episode,) = read_episodes(tmp_path, relabel=partial(example["task_rewards"], env))
    assert raw["reward"].sum() > 1
    np.testing.assert_allclose(episode["reward"][:-1], raw["reward"][1:, 0], rtol=1e-5, atol=1e-9)


def test_it_runs(example, monkeypatch, capsys):
    options = ["--episodes", "1", "--updates", "4", "--evaluations", "1"]
    monkeypatch.setattr(sys, "argv", ["offline.py", *options])
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    example["main"]()
    assert "the learnt policy: mean" in capsys.readouterr().out
