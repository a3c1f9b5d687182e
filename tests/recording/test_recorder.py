"""What a Recorder stores, and what it refuses."""

import copy
import pickle
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from bench.counting import device_work
from gpubuf import Field, Image, Transitions
from gpubuf.gym import fields_for
from recording.simulators import (
    DISABLED,
    NEXT,
    SAME,
    Simulator,
    assert_all_recorded,
    buffer_device,
    column,
    episodes,
    play,
    record,
    started,
    transitions,
)


def run(recorder, policy, steps):
    observation, _ = recorder.reset(seed=1)
    for _ in range(steps):
        observation, _, terminated, truncated, _ = recorder.step(policy(observation))
        if recorder.mode is AutoresetMode.DISABLED and (done := terminated | truncated).any():
            observation, _ = recorder.reset(options={"reset_mask": done})
    recorder.close()


def play_alone(env, seed, policy, count):
    """The steps that the buffer should hold, from one plain env."""
    rows, (observation, _), first = [], env.reset(seed=seed), True
    while len(rows) < count:
        action = policy(observation[None])[0]
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation.tolist(), action, reward, terminated, truncated, first, False))
        observation, first = after, terminated or truncated
        if first:
            rows.append((after.tolist(), 0, 0, False, False, False, True))
            observation, _ = env.reset()
    return rows[:count]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_every_mode_stores_the_episodes_of_a_plain_env(kind, mode):
    def policy(observation):
        return (observation[:, 0] * 1e4).astype(np.int64) % 2

    options = {"vector_kwargs": {"autoreset_mode": mode, "copy": False}, "max_episode_steps": 15}
    recorder = record(gym.make_vec("CartPole-v1", 3, vectorization_mode=kind, **options))
    run(recorder, policy, 150)
    for env in range(3):
        steps = recorder.buffer.steps(env)
        assert list(steps) == [
            "obs",
            "action",
            "reward",
            "terminated",
            "truncated",
            "is_first",
            "is_last",
        ]
        assert steps["terminated"].any() and steps["truncated"].any() and len(steps["obs"]) >= 150
        rows = list(zip(*(value.tolist() for value in steps.values()), strict=True))
        assert rows == play_alone(
            gym.make("CartPole-v1", max_episode_steps=15), 1 + env, policy, len(rows)
        )


class Nested(gym.Env):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 40), np.uint8),
        body=spaces.Tuple((spaces.Discrete(9), spaces.Dict(bits=spaces.MultiBinary(3)))),
    )
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), tool=spaces.MultiDiscrete([2, 3]))

    def observe(self):
        bits = np.full(3, self.time % 2, np.int8)
        return {
            "camera": np.full((32, 40), self.time, np.uint8),
            "body": (self.time, {"bits": bits}),
        }

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        action["move"][:] = 0  # as envs that clip in place do
        return self.observe(), 1.0, self.time == 2, False, {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces(mode):
    recorder = record(gym.vector.SyncVectorEnv([Nested] * 2, autoreset_mode=mode))
    buffer = recorder.buffer
    run(recorder, lambda _: {"move": np.ones((2, 2), np.float32), "tool": np.ones((2, 2), int)}, 6)
    steps = {key: value[:6] for key, value in buffer.steps(1).items()}
    assert buffer.fields["camera"] == Image((32, 40, 1))
    assert steps["camera"][:, 0, 0, 0].tolist() == steps["body/0"].tolist() == [0, 1, 2] * 2
    assert steps["body/1/bits"][:, 0].tolist() == [0, 1, 0] * 2
    assert (
        steps["action/move"][:, 0].tolist() == steps["action/tool"][:, 0].tolist() == [1, 1, 0] * 2
    )
    assert set(Transitions(buffer, gamma=1).next_keys) == {"camera", "body/0", "body/1/bits"}


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_simulator_that_reuses_its_arrays(backend, mode, tensors):
    simulator = Simulator(mode, (1, 2, 3), buffer_device() if tensors else None)
    assert_all_recorded(started(simulator, 6))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_more_envs_than_one_program_takes(device_backend, mode):
    recorder = started(Simulator(mode, (1, 2) * 150, buffer_device()), 3)
    recorder.reset()
    for env in (0, 255, 256, 299):
        assert transitions(recorder.buffer, env) == recorder.unwrapped.log[env]


@pytest.mark.parametrize("final_key", ["final_observation", "final_obs"])
def test_dense_final_observations(backend, final_key):
    buffer = started(Simulator(SAME, device=buffer_device(), final_key=final_key), 5).buffer
    for env in range(2):
        assert column(buffer, env) == [10, 11, 12, 20, 21, 22, 30]
        assert column(buffer, env, "reward") == [5.5, 6, 0, 10.5, 11, 0, 15.5]
        assert column(buffer, env, "is_first") == [1, 0, 0, 1, 0, 0, 1]


def test_a_missing_final_observation_is_never_invented(backend):
    buffer = started(Simulator(SAME, device=buffer_device(), final_key=None), 2).buffer
    assert (column(buffer, 0), column(buffer, 0, "is_last")) == ([10, 11, 11], [0, 0, 1])
    assert (column(buffer, 1), column(buffer, 1, "is_last")) == ([10, 11], [0, 1])


def test_a_final_observation_that_the_reset_overwrote(backend):
    class OneArray(Simulator):
        def observe(self, prefix=""):
            return super().observe()

    buffer = started(OneArray(SAME, device=buffer_device()), 2).buffer
    assert (column(buffer, 0), column(buffer, 1)) == ([10, 11, 11], [10, 11])


def test_a_final_observation_that_only_some_envs_lack(backend):
    class Forgetful(Simulator):
        def step(self, actions):
            *results, info = super().step(actions)
            final = np.full(4, None)
            for env in (2, 3) if info else ():
                final[env] = {key: value[env] for key, value in info["final_obs"].items()}
            return *results, {"final_obs": final}

    buffer = started(Forgetful(SAME, (2,) * 4, buffer_device()), 3).buffer
    first = [[10, 11, 11], [10, 11], [10, 11, 12], [10, 11, 12]]
    assert [episodes(buffer, env) for env in range(4)] == [[each, [20]] for each in first]


def test_an_env_that_waits_for_its_reset_is_not_recorded(backend):
    recorder = started(Simulator(DISABLED, (1, 9), buffer_device()))
    for _ in range(3):
        recorder.step(recorder.unwrapped.actions())
    assert_all_recorded(recorder)


@pytest.mark.parametrize(
    ("mode", "final_key"), [(NEXT, None), (DISABLED, None), (SAME, None), (SAME, "final_obs")]
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_on_the_device_is_four_operations_and_no_wait(
    device_backend, monkeypatch, mode, final_key, wrapped
):
    class Logging(gym.vector.VectorWrapper):
        def step(self, actions):
            return self.env.step(actions)

    class Replaying(Simulator):
        def step(self, actions):  # so that all work in a step is the Recorder's
            return result

    result = Simulator(mode, (1, 2), buffer_device(), final_key)
    result = result.step(result.actions())
    envs = Replaying(mode, device=buffer_device())
    fields, actions = fields_for(envs) | {"latent": Field((3,))}, envs.actions()
    recorder = record(Logging(envs) if wrapped else envs, fields=fields, fill={"latent": 1})
    recorder.reset()
    recorder.step(actions)

    def forbidden(reader):
        def read(*args, **kwargs):  # Triton's interpreter may
            assert sys._getframe(1).f_globals["__name__"].startswith("triton"), reader
            return reader(*args, **kwargs)

        return read

    for name in ("numpy", "tolist", "item", "cpu", "__bool__", "__array__"):
        monkeypatch.setattr(torch.Tensor, name, forbidden(getattr(torch.Tensor, name)))
    work = device_work(lambda: recorder.step(actions))
    assert len(work) == 4 and "_append" in work
    assert {*work} <= {"_foreach_copy_.default", "_advance", "_append", "_close"}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_fields_of_other_forms(backend, mode):
    simulator = Simulator(mode, device=buffer_device())
    wide = dict.fromkeys(("terminated", "is_first", "is_last", "reward"), Field((1,)))
    fields = fields_for(simulator) | wide | {"count": Field((1,), torch.float64)}
    assert_all_recorded(started(simulator, 4, fields=fields))


def test_flags_that_are_numbers_and_actions_that_need_gradients(backend):
    class Numeric(Simulator):
        def step(self, actions):
            seen, reward, terminated, truncated, info = super().step(actions.detach())
            return seen, reward[:, None], terminated.float(), truncated.long()[:, None], info

    recorder = started(Numeric(NEXT, device=buffer_device()))
    for step in range(4):
        actions = recorder.unwrapped.actions().clone().requires_grad_()
        with torch.inference_mode(step == 0):
            recorder.step(actions)
    assert_all_recorded(recorder)


def test_further_fields_need_a_fill(backend):
    simulator = Simulator(NEXT, device=buffer_device())
    fields = fields_for(simulator) | {"latent": Field((2,))}
    with pytest.raises(ValueError, match=r"'latent'.*fill"):
        record(simulator, fields=fields)
    with pytest.raises(ValueError, match=r"gives the fields \['reward'\]"):
        record(simulator, fields=fields, fill={"latent": 3, "reward": 0})
    recorder = started(simulator, 1, fields=fields, fill={"latent": 3})
    assert column(recorder.buffer, 0, "latent") == [3, 3]


def test_the_mode_is_never_guessed():
    silent = Simulator(SAME)
    silent.metadata = {}
    with pytest.raises(ValueError, match="autoreset="):
        record(silent)
    assert record(silent, "same_step").mode is SAME
    with pytest.raises(ValueError, match="contradicts"):
        record(gym.make_vec("CartPole-v1", 2), autoreset="SameStep")
    with pytest.raises(TypeError, match="vector env"):
        fields_for(gym.make("CartPole-v1"))
    with pytest.raises(RuntimeError, match="reset"):
        record(gym.make_vec("CartPole-v1", 2)).step(np.zeros(2, int))


def test_an_env_need_not_be_a_vector_env():
    simulator = Simulator(SAME)
    names = "num_envs", "single_observation_space", "single_action_space", "reset", "step"
    recorder = record(SimpleNamespace(**{n: getattr(simulator, n) for n in names}), "SameStep")
    recorder.reset()
    for _ in range(2):
        recorder.step(simulator.actions())
    assert episodes(recorder.buffer, 1) == [[10, 11, 12]]


@pytest.mark.parametrize("name", ["env", "buffer", "mode", "autoreset", "fill"])
def test_options_cannot_be_changed(name):
    with pytest.raises(AttributeError, match="new Recorder"):
        setattr(record(Simulator(SAME)), name, None)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_records_into_its_own_buffer(clone):
    original = started(Simulator(SAME, (9, 9)), 2)
    copied = play(clone(original), 3)
    assert episodes(copied.buffer, 0) == [[10, 11], [13, 14]]
    assert_all_recorded(play(original, 1))


def test_an_env_that_is_listened_to_can_be_pickled():
    envs = gym.make_vec("CartPole-v1", 2)
    record(gym.wrappers.vector.TransformReward(envs, lambda reward: reward))
    expected, _ = envs.reset(seed=0)
    copied = pickle.loads(pickle.dumps(envs))
    envs.reset(seed=1)
    assert np.array_equal(copied.reset(seed=0)[0], expected)
    assert not np.array_equal(copied.state, envs.state)


class Talking(Nested):
    observation_space = spaces.Dict(time=spaces.Discrete(9), mission=spaces.Text(9))
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), say=spaces.Text(9))

    def observe(self):
        return {"time": self.time, "mission": "go"}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_text_that_the_buffer_omits(mode):
    envs = gym.vector.SyncVectorEnv([Talking] * 2, autoreset_mode=mode)
    with pytest.raises(TypeError, match=r"omit=\['mission'\]"):
        fields_for(envs)
    fields = fields_for(envs, omit=["mission", "action/say"])
    with pytest.raises(TypeError, match="'mission'"):
        record(envs, fields=fields | {"mission": Field()})
    recorder = record(envs, fields=fields)
    run(recorder, lambda _: {"move": np.ones((2, 2), np.float32), "say": ("a", "b")}, 5)
    assert episodes(recorder.buffer, 1, "time")[:2] == [[0, 1, 2]] * 2


def test_two_parts_never_share_a_field():
    envs, part = Simulator(SAME), spaces.Discrete(3)
    envs.single_observation_space = spaces.Dict({"a/b": part, "a": spaces.Dict(b=part)})
    with pytest.raises(ValueError, match="'a/b'"):
        fields_for(envs)


def test_observations_named_like_results_get_the_readers_names():
    envs = Simulator(SAME)
    envs.single_observation_space = spaces.Dict(id=spaces.Discrete(3), reward=spaces.Discrete(3))
    assert list(fields_for(envs))[:2] == ["obs/id", "obs/reward"]
