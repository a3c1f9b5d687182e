"""Each action and reward sits with the observation it was taken from, in every format."""

from functools import partial

import numpy as np
import pytest

from dataset_truth import (
    TWELVE,
    assert_episodes,
    expected,
    joined,
    rollouts,
    stored,
)
from dataset_writers import (
    WRITERS,
    write_d4rl,
    write_robomimic,
)
from gpubuf import read
from gpubuf.datasets import blocks, read_episodes
from gpubuf.datasets.dataset import Dataset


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
    monkeypatch.setattr("gpubuf.datasets.formats.transitions.HELD_BYTES", 0)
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
