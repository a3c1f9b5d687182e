"""Partial resets, and envs that do not do what they declare."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

from builders import assert_same
from gpubuf import Image
from recording.simulators import (
    DISABLED,
    NEXT,
    SAME,
    Simulator,
    assert_all_recorded,
    buffer_device,
    episodes,
    play,
    record,
    started,
)

FIRST_ONLY = np.array([True, False])


def test_reset_ends_the_episodes_under_way(backend):
    recorder = started(Simulator(SAME, device=buffer_device()), 1)
    for _ in range(2):
        recorder.reset(options={"env_idx": torch.tensor([1], device=buffer_device())})
    play(recorder, 1)
    assert episodes(recorder.buffer, 0) == [[10, 11, 12]]
    assert episodes(recorder.buffer, 1) == [[10, 11], [30]]


@pytest.mark.parametrize("partial", ["spares", "ignores", "rows"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_whatever_an_env_makes_of_a_mask(backend, mode, partial):
    recorder = started(Simulator(mode, (3, 4), buffer_device(), partial=partial), 2)
    recorder.reset(options={"reset_mask": FIRST_ONLY})
    assert_all_recorded(play(recorder, 2))


@pytest.mark.parametrize("partial", ["spares", "rows"])
def test_an_autoreset_that_is_due_outlasts_another_envs_reset(partial):
    recorder = started(Simulator(NEXT, (3, 1), partial=partial), 1)
    recorder.reset(options={"reset_mask": FIRST_ONLY})
    assert_all_recorded(play(recorder, 3))


@pytest.mark.parametrize("partial", ["spares", "rows"])
def test_a_first_reset_that_is_partial(partial):
    recorder = record(Simulator(SAME, (5, 5), partial=partial))
    recorder.reset(options={"reset_mask": FIRST_ONLY})
    play(recorder, 3)
    assert [episodes(recorder.buffer, env) for env in (0, 1)] == [[[10, 11, 12]], [[1, 2]]]


def cart_transitions(recorder, resets):
    """Whether each stored step is followed by where its speed takes the cart, and their count."""
    recorder.reset(seed=0)
    played, waits = 0, np.zeros(2, bool)
    for step in range(40):
        *_, terminated, truncated, _ = recorder.step(np.ones(2, int))
        played, waits = played + (~waits).sum(), terminated | truncated
        if step % 3 == 2:
            waits = waits & ~resets(recorder)
    recorder.reset()
    for env in range(2):
        steps = recorder.buffer.steps(env)
        (place, speed, *_), goes_on = steps["obs"].T, ~steps["is_last"][:-1]
        assert torch.allclose((place + 0.02 * speed)[:-1][goes_on], place[1:][goes_on], atol=1e-6)
        played -= goes_on.sum().item()
    assert played == 0


class Deaf(gym.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


@pytest.mark.parametrize("limit", [3, 500])
@pytest.mark.parametrize(
    ("kind", "wrap", "options", "restarted"),
    [
        ("vector_entry_point", None, {"reset_mask": FIRST_ONLY}, [True, True]),
        ("sync", None, {"reset_mask": FIRST_ONLY}, [True, False]),
        ("sync", None, {"env_idx": [0]}, [True, True]),
        ("sync", Deaf, {"reset_mask": FIRST_ONLY}, [True, True]),
    ],
)
def test_no_transition_spans_a_reset_of_gymnasiums_envs(kind, wrap, options, restarted, limit):
    def resets(recorder):
        recorder.reset(options=dict(options))
        return np.array(restarted)

    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode=kind, max_episode_steps=limit)
    cart_transitions(record(wrap(envs) if wrap else envs), resets)


def test_noise_is_not_taken_for_a_reset():
    rng = np.random.default_rng(0)
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    recorder = record(gym.wrappers.vector.TransformObservation(envs, lambda x: x + rng.random()))
    recorder.reset(seed=0)
    for _ in range(3):
        recorder.step(np.ones(2, int))
        recorder.reset(options={"reset_mask": FIRST_ONLY})
    assert recorder.buffer.episodes()["length"].tolist() == [2, 2, 2, 3]


@pytest.mark.parametrize("wrapped", [False, True])
def test_maniskill_without_auto_reset(backend, wrapped):
    simulator = Simulator(DISABLED, device=buffer_device())
    simulator.metadata, simulator.auto_reset = {"autoreset_mode": SAME}, False
    buffer = started(gym.vector.VectorWrapper(simulator) if wrapped else simulator, 4).buffer
    assert episodes(buffer, 0) == episodes(buffer, 1) == [[10, 11, 12], [20, 21, 22]]


def test_envs_that_step_in_batches_are_refused():
    pool = Simulator(NEXT)
    pool.config = {"num_envs": 2, "batch_size": 1}
    for envs in (pool, gym.vector.VectorWrapper(AtariVectorEnv("breakout", 2, batch_size=1))):
        with pytest.raises(ValueError, match="batch_size=1"):
            record(envs)
    pool.config = {"num_envs": 2, "batch_size": 2, "max_num_players": 3}
    with pytest.raises(ValueError, match="max_num_players=3"):
        record(pool)


@pytest.mark.parametrize("limit", [3, 500])
def test_envpool_itself(limit):
    def resets(recorder):
        assert len(recorder.reset(options={"reset_mask": ~FIRST_ONLY})[0]) == 1
        return ~FIRST_ONLY

    make = pytest.importorskip("envpool").make_gymnasium
    cart_transitions(record(make("CartPole-v1", num_envs=2, max_episode_steps=limit)), resets)
    with pytest.raises(ValueError, match="batch_size=2"):
        record(make("CartPole-v1", num_envs=4, batch_size=2))


def test_ale_gives_the_same_episodes_in_both_its_modes():
    options = {"max_num_frames_per_episode": 120, "noop_max": 0, "stack_num": 1, "grayscale": False}
    # Both exist before either is wrapped, because they share their metadata.
    made = [AtariVectorEnv("breakout", 2, autoreset_mode=m, **options) for m in (NEXT, SAME)]
    stored = []
    for envs in made:
        recorder = record(envs)
        recorder.reset(seed=1)
        for _ in range(75):
            recorder.step(np.full(2, 2))
        stored.append({key: value[:70] for key, value in recorder.buffer.steps(1).items()})
    assert recorder.buffer.fields["obs"] == Image((84, 84, 3))
    assert stored[0]["is_last"].sum() == 2
    assert_same(*stored)


@pytest.mark.parametrize("wrapper", [None, "DictInfoToList", "NumpyToTorch"])
@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_a_lost_atari_life_loses_no_step(mode, wrapper):
    if wrapper == "NumpyToTorch":
        pytest.importorskip("array_api_compat")
    envs = AtariVectorEnv("breakout", 1, autoreset_mode=mode, life_loss_info=True, stack_num=1)
    recorder = record(getattr(gym.wrappers.vector, wrapper)(envs) if wrapper else envs)
    fire = torch.ones(1, dtype=torch.int64) if wrapper == "NumpyToTorch" else np.ones(1, int)
    seen = [recorder.reset(seed=0)[0]] + [recorder.step(fire)[0] for _ in range(60)]
    steps = {key: value.cpu().numpy() for key, value in recorder.buffer.steps().items()}
    (finals,) = steps["is_last"].nonzero()
    assert len(finals) == steps["terminated"].sum() == 2
    assert np.array_equal(steps["obs"][~steps["is_last"]], np.concatenate(seen[:60]))
    assert np.array_equal(steps["obs"][finals], steps["obs"][finals + 1])
