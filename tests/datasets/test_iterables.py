"""Iterables of episodes as sources."""

import tracemalloc

import numpy as np
import pytest
import torch

from dataset_truth import Rollout, assert_episodes, expected, joined, rollouts, stored, without
from dataset_writers import write_d4rl
from gpubuf import FormatError, Image, read, read_episodes
from gpubuf.datasets import blocks


@pytest.mark.parametrize("final", [True, False])
def test_episodes_come_back_unchanged(final):
    episodes = [expected(rollout, final) for rollout in rollouts(frame=(3, 6, 5))]
    assert_episodes(read_episodes(dict(reversed(e.items())) for e in episodes), episodes)
    buffer = read(episode for episode in episodes)
    assert buffer.frozen and buffer.capacity == len(buffer)
    assert buffer.fields["obs"] == Image((3, 6, 5), layout="CHW")
    assert_episodes([stored(buffer)], [joined(episodes)])


def test_a_filter_between_the_two_readers_takes_every_option(tmp_path):
    truth = rollouts((5, 1, 7, 4), frame=(6, 8, 3))
    long = (e for e in read_episodes(write_d4rl(tmp_path, truth)) if len(e["obs"]) > 2)
    options = {"rename": {"obs": "x"}, "size": (3, 4), "relabel": lambda e: e["action"][:, 0]}
    ours, wanted = (
        read(long, episodes=[2, 1], **options),
        read(tmp_path, episodes=[3, 2], **options),
    )
    assert_episodes([stored(ours)], [stored(wanted)])


def test_flags_that_are_missing_or_sliced_away_are_filled_in():
    (r,) = rollouts((5,), terminate=False)
    whole = expected(r)
    cut = expected(Rollout(r.obs[1:5], r.action[1:4], r.reward[1:4], False), final=False)
    sliced = {key: values[1:4] for key, values in whole.items()}
    bare = {key: torch.from_numpy(sliced[key]) for key in ("obs", "action", "reward")}
    source = [sliced, bare, without(whole, "is_first", "is_last"), joined([whole, whole])]
    assert_episodes(read_episodes(source), [cut, cut, whole, whole, whole])


def test_a_generator_may_reuse_its_arrays_and_need_not_fit_in_memory(monkeypatch):
    def episodes(frames):
        for number in range(100):
            frames[:] = number
            yield {"camera": {"left": frames}}

    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        source = episodes(np.zeros((20, 64, 64, 3), np.uint8))
        seen = [int(episode["camera/left"].max()) for episode in read_episodes(source)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == list(range(100)) and peak < 8e6  # of 25 MB


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (iter([]), ValueError, "source is empty"),
        ({"obs": [1]}, TypeError, "put it in a list"),
        ([3], TypeError, "mapping"),
        ([{"obs": [1], "reward": 1}], FormatError, "episode 0: reward.*one value"),
        ([{"obs": [1]}, {"obs": [1], "x": [1, 2]}], FormatError, "episode 1: ragged"),
        ([{"obs": [1]}, {"x": [1]}], FormatError, "episode 1: has no 'obs'"),
        ([{"obs": [[1]]}, {"obs": [[1, 2]]}], FormatError, r"episode 1: obs.*\(2,\)"),
        ([{"obs": []}], FormatError, "episode 0: is empty"),
    ],
)
def test_bad_iterables(source, error, message):
    with pytest.raises(error, match=message):
        read(source)
