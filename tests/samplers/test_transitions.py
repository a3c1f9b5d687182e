"""Transitions and hindsight goals, on cases small enough to work out by hand."""

import numpy as np
import pytest
import torch

from builders import FLAG, assert_frequencies, assert_uniform, episodes, starts
from gpubuf import Buffer, Field, Hindsight, Image, Pixels, Transitions


def first_row(sampler, index=0):
    ids = sampler.buffer.steps(keys=["id"])["id"]
    return {key: value[0].tolist() for key, value in sampler.at(ids[index : index + 1]).items()}


def test_ragged_episodes_share_by_their_transitions():
    drawn = starts(Transitions(episodes(11, 991), gamma=0.9, seed=0), 100_000)
    assert set(drawn) == set(range(1001)) - {10}
    assert_frequencies([step < 11 for step in drawn], {True: 1, False: 99})


def test_a_time_limit_bootstraps_from_the_final_observation():
    buffer = Buffer({"obs": Field(), "reward": Field(), "terminated": FLAG, "is_last": FLAG}, 10)
    for obs in (10, 11, 20, 21):
        step = {"obs": [obs], "reward": [1], "terminated": [False], "is_last": [obs == 11]}
        buffer.add(step, final={"obs": [12]})
    batch = Transitions(buffer, gamma=0.5).sample(200)
    pairs = zip(batch["obs"].tolist(), batch["next_obs"].tolist(), strict=True)
    assert set(pairs) == {(10, 11), (11, 12), (20, 21)}
    assert (batch["discount"] == 0.5).all()


@pytest.mark.parametrize(
    ("length", "terminated", "expected"),
    [(4, (), (3, 0.125, 3)), (3, (), (2, 0.25, 2)), (3, [1], (2, 0, 2)), (2, [1], (2, 0, 1))],
)
def test_n_step(backend, length, terminated, expected):
    buffer = episodes(length, rewards=[1, 2, 4, np.nan][:length], terminated=terminated)
    row = first_row(Transitions(buffer, gamma=0.5, n_step=3))
    assert (row["reward"], row["discount"], row["next_step"]) == expected
    assert row["terminated"] == bool(terminated)


@pytest.mark.parametrize("terminated", [(), [127], [128], [299], [300]])
def test_returns_of_a_long_episode(backend, terminated):
    rewards = np.random.default_rng(0).normal(size=301).astype(np.float32)
    sampler = Transitions(
        episodes(301, rewards=rewards, terminated=terminated), gamma=0.99, returns=True
    )
    row, count = first_row(sampler), terminated[0] + 1 if terminated else 300
    assert row["mc_return"] == pytest.approx(rewards[:count] @ 0.99 ** np.arange(count), rel=1e-6)
    assert row["final_discount"] == pytest.approx(0.99**count, rel=1e-6)
    assert row["final_step"] == min(count, 300)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_returns_of_rows_that_share_an_episode(backend, gamma):
    rewards = np.random.default_rng(0).normal(size=40).astype(np.float32)
    buffer = episodes(30, 10, rewards=rewards, terminated=[11])
    batch = Transitions(buffer, gamma=gamma, returns=True, seed=0).sample(24)
    starts = batch["id"] - buffer.steps(keys=["id"])["id"][0]
    for row, start in enumerate(starts.tolist()):
        end = 12 if start < 12 else 29 if start < 30 else 39
        expected = rewards[start:end] @ gamma ** np.arange(end - start)
        assert batch["mc_return"][row].item() == pytest.approx(expected, abs=1e-5)
        assert batch["final_discount"][row].item() == pytest.approx(gamma ** (end - start))


def test_lookahead_is_uniform_over_what_is_stored():
    sampler = Transitions(episodes(6), gamma=0.9, lookahead=3, seed=0)
    batch = sampler.sample(6000)
    assert torch.equal(batch["future_step"], batch["step"] + batch["future_offset"])
    assert_uniform(batch["future_offset"][batch["step"] == 0].tolist(), {1, 2, 3})
    assert_uniform(batch["future_offset"][batch["step"] == 3].tolist(), {1, 2})


def test_column_shaped_and_vector_rewards(backend):
    fields = {
        "reward": Field((2,), torch.float16),
        "terminated": Field((1,)),
        "is_last": Field((1,)),
    }
    buffer = Buffer(fields, 3)
    steps = {
        "reward": [[1, 10], [2, 20], [0, 0]],
        "terminated": [[0]] * 3,
        "is_last": [[0], [0], [1]],
    }
    buffer.extend(steps, env=0)
    row = first_row(Transitions(buffer, gamma=0.5, n_step=2, returns=True))
    assert row["reward"] == row["mc_return"] == [2, 20]
    assert (row["discount"], row["terminated"]) == ([0.25], [False])


def test_refusals():
    with pytest.raises(ValueError, match="terminated"):
        Transitions(Buffer({"reward": Field(), "is_last": FLAG}, 5), gamma=0.9)
    with pytest.raises(ValueError, match="is_first"):
        Transitions(Buffer({"reward": Field(), "terminated": FLAG}, 5), gamma=0.9)
    with pytest.raises(ValueError, match="gamma"):
        Transitions(episodes(3), gamma=99)
    with pytest.raises(ValueError, match="'next_step'"):
        Transitions(Buffer({**episodes(3).fields, "next_step": Field()}, 5), gamma=0.9)


def goal_buffer(goal=None):
    goal = goal or Field()
    fields = {"achieved_goal": goal, "desired_goal": goal, **episodes(1).fields}
    buffer, step = Buffer(fields, 10), np.arange(6)
    achieved = np.broadcast_to(step.reshape(6, *[1] * len(goal.shape)), (6, *goal.shape)).astype(
        np.uint8
    )
    values = {"achieved_goal": achieved, "desired_goal": achieved * 0 + 9, "step": step}
    buffer.extend(values | {"reward": [-5] * 6, "terminated": [0] * 6, "is_last": step == 3}, env=0)
    return buffer


def reached(achieved, desired):
    return (achieved == desired).reshape(len(achieved), -1).all(1)


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [("future", {2, 3}), ("final", {3}), ("episode", range(4)), ("random", range(6))],
)
def test_hindsight_goals_of_the_transition_from_1_to_2(strategy, goals):
    sampler = Hindsight(
        goal_buffer(), reached, gamma=0.9, strategy=strategy, terminated_fn=reached, seed=0
    )
    batch = sampler.sample(8000)
    assert_frequencies(batch["relabelled"].tolist(), {True: 4, False: 1})
    rows = {key: value[(batch["step"] == 1) & batch["relabelled"]] for key, value in batch.items()}
    assert_uniform(rows["desired_goal"].tolist(), goals)
    assert torch.equal(rows["terminated"], rows["desired_goal"] == 2)
    assert torch.equal(rows["reward"], rows["terminated"].float())
    kept = ~batch["relabelled"]
    assert (batch["desired_goal"][kept] == 9).all() and (batch["reward"][kept] == -5).all()


def test_a_batch_of_successes_terminates_by_the_callback():
    buffer = goal_buffer()
    sampler = Hindsight(
        buffer, reached, gamma=0.9, strategy="final", ratio=1, terminated_fn=reached
    )
    batch = sampler.at(buffer.steps(keys=["id"])["id"][[2, 2, 4]])
    assert batch["terminated"].all() and not batch["discount"].any()


def test_image_goals_are_scored_as_added_and_delivered_as_pixels(backend):
    def scored(achieved, desired):
        assert (achieved.dtype, desired.shape[1:]) == (torch.uint8, (2, 2, 3))
        return reached(achieved, desired)

    pixels = Pixels(range=(0, 255), stack=2)
    sampler = Hindsight(
        goal_buffer(Image((2, 2, 3))), scored, gamma=0.9, strategy="final", ratio=1, pixels=pixels
    )
    row = first_row(sampler, 2)
    assert row["reward"] == 1
    assert row["desired_goal"] == row["next_desired_goal"] == np.full((6, 2, 2), 3).tolist()


def test_a_callback_of_the_wrong_shape_is_named():
    sampler = Hindsight(goal_buffer(), lambda a, d: (a == d).sum(), gamma=0.9)
    with pytest.raises(ValueError, match=r"reward_fn must return a tensor \[4\]"):
        sampler.sample(4)


@pytest.mark.parametrize(("reward", "flag"), [((1,), ()), ((), (1,))])
def test_targets_never_broadcast_across_rows(reward, flag):
    buffer = Buffer({"reward": Field(reward), "terminated": Field(flag), "is_last": FLAG}, 2)
    steps = {"reward": np.ones((2, *reward)), "terminated": np.zeros((2, *flag))}
    buffer.extend(steps, env=0, episode=True)
    batch = Transitions(buffer, gamma=0.5).sample(4)
    assert batch["reward"].shape == batch["discount"].shape == batch["terminated"].shape


def test_nan_is_not_taken_for_a_termination():
    buffer = Buffer({"reward": Field(), "terminated": Field(), "is_last": FLAG}, 2, device="cpu")
    buffer.extend({"reward": [0, 1], "terminated": [np.nan, 0]}, env=0, episode=True)
    with pytest.raises(ValueError, match="'terminated' holds NaN"):
        Transitions(buffer, gamma=0.5).sample(1)


def test_a_callback_that_works_in_place_does_not_mislead_the_other():
    def distance(achieved, desired):
        return -achieved.sub_(desired).abs()

    options = {"strategy": "final", "ratio": 1, "terminated_fn": lambda a, d: distance(a, d) == 0}
    row = first_row(Hindsight(goal_buffer(), distance, gamma=0.9, **options), 2)
    assert (row["reward"], row["terminated"]) == (0, True)


@pytest.mark.parametrize("dtype", [np.float64, np.int8, bool])
def test_callbacks_may_answer_in_numpy(backend, dtype):
    def scored(achieved, desired):
        return reached(achieved, desired).cpu().numpy().astype(dtype)

    options = {"gamma": 0.9, "strategy": "final", "ratio": 1, "terminated_fn": scored}
    sampler = Hindsight(goal_buffer(), scored, **options)
    batch = sampler.at(sampler.starts())
    assert batch["reward"].tolist() == batch["terminated"].tolist() == [0, 0, 1, 1]
