"""Recording real vector envs, and a simulator that reuses its tensors."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from builders import assert_same
from gpubuf import Buffer, Field, Image, Transitions
from gpubuf.gym import Recorder, fields_for


def record(envs, **options):
    buffer = Buffer(fields_for(envs), 1000 * envs.num_envs, num_envs=envs.num_envs)
    return Recorder(envs, buffer, **options), buffer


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
    recorder, buffer = record(gym.make_vec("CartPole-v1", 3, vectorization_mode=kind, **options))
    run(recorder, policy, 150)
    for env in range(3):
        steps = buffer.steps(env)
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


def test_ale_gives_the_same_episodes_in_both_its_modes():
    from ale_py.vector_env import AtariVectorEnv

    options = {"max_num_frames_per_episode": 120, "noop_max": 0, "stack_num": 1, "grayscale": False}
    # Both exist before either is wrapped, because they share their metadata.
    made = [
        AtariVectorEnv("breakout", 2, autoreset_mode=m, **options) for m in ("NextStep", "SameStep")
    ]
    stored = []
    for envs in made:
        recorder, buffer = record(envs)
        run(recorder, lambda _: np.full(2, 2), 75)
        stored.append({key: value[:70] for key, value in buffer.steps(1).items()})
    assert buffer.fields["obs"] == Image((84, 84, 3))
    assert stored[0]["is_last"].sum() == 2
    assert_same(*stored)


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
    recorder, buffer = record(gym.vector.SyncVectorEnv([Nested] * 2, autoreset_mode=mode))
    run(recorder, lambda _: {"move": np.ones((2, 2), np.float32), "tool": np.ones((2, 2), int)}, 6)
    steps = {key: value[:6] for key, value in buffer.steps(1).items()}
    assert buffer.fields["camera"] == Image((32, 40, 1))
    assert steps["camera"][:, 0, 0, 0].tolist() == steps["body/0"].tolist() == [0, 1, 2] * 2
    assert steps["body/1/bits"][:, 0].tolist() == [0, 1, 0] * 2
    assert (
        steps["action/move"][:, 0].tolist() == steps["action/tool"][:, 0].tolist() == [1, 1, 0] * 2
    )
    assert set(Transitions(buffer, gamma=1).next_keys) == {"camera", "body/0", "body/1/bits"}


class Simulator:
    """Batched tensors, overwritten on every step. Env 0 terminates and env 1 runs out of time."""

    num_envs = 2
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 99, (1,)))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, final_key, device):
        self.metadata, self.final_key, self.info = {}, final_key, {}
        self.state, self.reward = torch.zeros(2, 1, device=device), torch.zeros(2, device=device)
        self.flags = torch.zeros(2, 2, dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        self.state[options["env_idx"] if options else slice(None)] = 10
        return {"policy": self.state}, {}

    def step(self, actions):
        self.state += 1
        self.reward.copy_(self.state[:, 0])
        done = self.state[:, 0] % 10 == 2
        self.flags.copy_(torch.diag(done))
        if done.any() and self.final_key:  # it then lingers in the info, as in Isaac Lab
            self.info[self.final_key] = {"policy": self.state.clone()}
        self.state[done] += 8
        return {"policy": self.state}, self.reward, *self.flags, self.info


def simulate(final_key, steps):
    buffer = Buffer(fields_for(Simulator(None, "cpu")), 100, num_envs=2)
    recorder = Recorder(Simulator(final_key, buffer.device), buffer, "SameStep")
    recorder.reset()
    for _ in range(steps):
        recorder.step(torch.ones(2, 1, device=buffer.device))
    return recorder


def column(buffer, env, key):
    return buffer.steps(env)[key].flatten().tolist()


@pytest.mark.parametrize("final_key", ["final_observation", "final_obs"])
def test_dense_final_observations(backend, final_key):
    buffer = simulate(final_key, 5).buffer
    for env in range(2):
        assert column(buffer, env, "policy") == [10, 11, 12, 20, 21, 22, 30]
        assert column(buffer, env, "reward") == [11, 12, 0, 21, 22, 0, 31]
        assert column(buffer, env, "is_first") == [1, 0, 0, 1, 0, 0, 1]


def test_a_missing_final_observation_is_never_invented(backend):
    buffer = simulate(None, 3).buffer
    assert (column(buffer, 0, "policy"), column(buffer, 0, "is_last")) == (
        [10, 11, 11, 20],
        [0, 0, 1, 0],
    )
    assert (column(buffer, 1, "policy"), column(buffer, 1, "is_last")) == ([10, 11, 20], [0, 1, 0])


def test_reset_ends_the_episodes_under_way():
    recorder = simulate("final_obs", 1)
    recorder.reset(options={"env_idx": torch.tensor([1])})
    recorder.reset(options={"env_idx": torch.tensor([1])})
    recorder.step(torch.ones(2, 1))
    buffer = recorder.buffer
    assert (column(buffer, 0, "policy"), column(buffer, 0, "is_last")) == ([10, 11, 12], [0, 0, 1])
    assert (column(buffer, 1, "policy"), column(buffer, 1, "is_last")) == ([10, 11, 10], [0, 1, 0])


def test_further_fields_need_a_fill():
    envs = gym.make_vec("CartPole-v1", 2)
    buffer = Buffer(fields_for(envs) | {"latent": Field((2,))}, 10, num_envs=2)
    with pytest.raises(ValueError, match=r"'latent'.*fill"):
        Recorder(envs, buffer)
    run(Recorder(envs, buffer, fill={"latent": 3}), lambda _: np.ones(2, int), 1)
    assert column(buffer, 0, "latent") == [3, 3]


def test_the_mode_is_never_guessed():
    with pytest.raises(ValueError, match="autoreset="):
        record(Simulator(None, "cpu"))
    with pytest.raises(ValueError, match="contradicts"):
        record(gym.make_vec("CartPole-v1", 2), autoreset="SameStep")
    with pytest.raises(TypeError, match="vector env"):
        fields_for(gym.make("CartPole-v1"))
    with pytest.raises(RuntimeError, match="reset"):
        record(gym.make_vec("CartPole-v1", 2))[0].step(np.zeros(2, int))


def pairs(buffer):
    batch = Transitions(buffer, gamma=1).sample(300)
    return set(
        zip(batch["policy"][:, 0].tolist(), batch["next_policy"][:, 0].tolist(), strict=True)
    )


def test_no_episode_spans_two_runs_or_a_lost_step():
    fields = fields_for(Simulator(None, "cpu"))
    del fields["is_first"]
    buffer = Buffer(fields, 100, num_envs=2, device="cpu")
    for _ in range(2):
        recorder = Recorder(Simulator("final_obs", "cpu"), buffer, "SameStep")
        recorder.reset()
        for step in range(5):
            buffer.frozen = step == 1
            with pytest.raises(RuntimeError) if buffer.frozen else contextlib.nullcontext():
                recorder.step(torch.ones(2, 1))
    assert pairs(buffer) == {(20, 21), (21, 22)}


def test_infos_as_a_list():
    envs = gym.vector.SyncVectorEnv([Nested] * 2, autoreset_mode="SameStep")
    recorder, buffer = record(gym.wrappers.vector.DictInfoToList(envs))
    run(recorder, lambda _: envs.action_space.sample(), 2)
    assert column(buffer, 1, "body/0") == [0, 1, 2]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_lost_atari_life_loses_no_step(mode):
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv("breakout", 1, autoreset_mode=mode, life_loss_info=True, stack_num=1)
    recorder, buffer = record(envs)
    seen = [recorder.reset(seed=0)[0]] + [recorder.step(np.ones(1, int))[0] for _ in range(60)]
    steps = {key: value.cpu().numpy() for key, value in buffer.steps().items()}
    (finals,) = steps["is_last"].nonzero()
    assert len(finals) == steps["terminated"].sum() == 2
    assert np.array_equal(steps["obs"][~steps["is_last"]], np.concatenate(seen[:60]))
    assert np.array_equal(steps["obs"][finals], steps["obs"][finals + 1])


def test_observations_named_like_results_get_the_readers_names():
    envs = Simulator(None, "cpu")
    envs.single_observation_space = spaces.Dict(id=spaces.Discrete(3), reward=spaces.Discrete(3))
    assert list(fields_for(envs))[:2] == ["obs/id", "obs/reward"]
