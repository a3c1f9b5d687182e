"""The SB3 front, against SB3's own buffers and inside its algorithms."""

import pickle
import warnings

import numpy as np
import pytest
import torch

sb3 = pytest.importorskip("stable_baselines3")

import gymnasium as gym  # noqa: E402
from gymnasium import spaces  # noqa: E402
from stable_baselines3.common import buffers  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage  # noqa: E402

from gpubuf import NotReady  # noqa: E402
from gpubuf.sb3 import ReplayBuffer  # noqa: E402

STATE, FRAME = spaces.Box(-9, 9, (2,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
SPACES = {
    "states": STATE,
    "float64": spaces.Box(-9, 9, (2, 3), np.float64),
    "frames": FRAME,
    "discrete": spaces.Discrete(3),
    "binary": spaces.MultiBinary(3),
    "dict": spaces.Dict({"reward": STATE, "id": spaces.MultiDiscrete([3, 4]), "camera": FRAME}),
}
ACTIONS = spaces.Box(-1, 1, (2,), np.float64)


class Noise(gym.Env):
    """Random observations and rewards, in episodes that terminate or run out of time."""

    def __init__(self, space, actions=ACTIONS):
        self.observation_space, self.action_space = space, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, terminated, truncated = self.np_random.random(3)
        return self.observation_space.sample(), reward, terminated < 0.15, truncated < 0.15, {}


class Mirrored(ReplayBuffer):
    """Also adds everything to the buffer that SB3 would have used."""

    def __init__(self, size, space, actions, optimize_memory_usage, **options):
        super().__init__(
            size, space, actions, optimize_memory_usage=optimize_memory_usage, **options
        )
        kind = buffers.DictReplayBuffer if isinstance(space, spaces.Dict) else buffers.ReplayBuffer
        kind = buffers.NStepReplayBuffer if "n_steps" in options else kind
        self.mirror = kind(size, space, actions, **options)

    def add(self, *transition):
        super().add(*transition)
        self.mirror.add(*transition)


def model_on(envs, algorithm=sb3.SAC, buffer=None, **options):
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    defaults = {"buffer_size": 200, "learning_starts": 999, "replay_buffer_class": Mirrored}
    return algorithm(
        policy,
        envs,
        replay_buffer_kwargs=buffer,
        policy_kwargs={"net_arch": [4]},
        device="cpu",
        **defaults | {"seed": 0, "batch_size": 4} | options,
    )


def noise(space=STATE, count=1, actions=ACTIONS):
    return make_vec_env(lambda: Noise(space, actions), count)


def transitions(buffer, env=None):
    """The distinct rows of a batch so large that it has them all, and the batch's form."""
    batch = buffer.sample(600, env)
    columns = [c for part in batch for c in (part.values() if isinstance(part, dict) else [part])]
    form = type(batch), [c if c is None else (c.dtype, c.shape) for c in columns]
    table = torch.cat([c.flatten(1)[:, :8].cpu().double() for c in columns if c is not None], 1)
    return table.unique(dim=0), form


def assert_same_transitions(ours, theirs, env=None):
    (rows, form), (expected, expected_form) = transitions(ours, env), transitions(theirs, env)
    assert form == expected_form
    torch.testing.assert_close(rows, expected, atol=1e-6, rtol=1e-6)


def add(buffer, obs, next_obs, done=False):
    """One env's transition, whose action and reward are `next_obs` too."""
    pair = [np.full((1, 2), value, np.float32) for value in (obs, next_obs, next_obs)]
    buffer.add(*pair, np.array([next_obs]), np.array([done]), [{}])


def pairs(buffer):
    batch = buffer.sample(200)
    return set(zip(*(o[:, 0].tolist() for o in (batch[0], batch[2])), strict=True))


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.mark.parametrize("space", SPACES)
def test_each_space_gives_sb3s_transitions(space):
    buffer = model_on(noise(SPACES[space], 3)).learn(36).replay_buffer
    assert_same_transitions(buffer, buffer.mirror)
    assert buffer.size() == buffer.mirror.size() == 12


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("steps", [{}, {"n_steps": 3, "gamma": 0.9}], ids=["single", "summed"])
def test_time_limits_and_sums_are_sb3s(steps, timeouts):
    options = steps | {"handle_timeout_termination": timeouts}
    buffer = model_on(noise(count=2), buffer=options).learn(40).replay_buffer
    assert buffer.mirror.dones.sum() > buffer.mirror.timeouts.sum() >= timeouts
    assert_same_transitions(buffer, buffer.mirror)


@pytest.mark.parametrize(
    ("space", "keys", "steps"),
    [
        ("states", None, {}),
        ("states", None, {"n_steps": 3, "gamma": 0.9}),
        ("dict", ["reward"], {}),
    ],
)
def test_vec_normalize_applies_when_sampling(space, keys, steps):
    envs = noise(SPACES[space], 2)
    envs = VecTransposeImage(envs) if keys else envs
    envs = VecNormalize(envs, clip_obs=1, clip_reward=1, norm_obs_keys=keys)
    buffer = model_on(envs, buffer=steps).learn(40).replay_buffer
    assert_same_transitions(buffer, buffer.mirror, envs)
    assert_same_transitions(buffer, buffer.mirror)


@pytest.mark.parametrize("optimize", [False, True])
def test_resets_that_sb3_does_not_report(optimize, tmp_path):
    model = model_on(noise(count=2), optimize_memory_usage=optimize).learn(10)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The last trajectory")
        model.learn(10)
    model.set_env(noise(count=2))
    model.learn(10, reset_num_timesteps=False)
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = model_on(noise(count=2), seed=1)
    resumed.load_replay_buffer(tmp_path / "buffer")
    buffer = resumed.learn(10).replay_buffer
    assert buffer.size() == 20
    assert_same_transitions(buffer, buffer.mirror)


@pytest.mark.parametrize("algorithm", [sb3.SAC, sb3.TD3, sb3.DQN])
def test_training_repeats_with_its_seed(algorithm):
    def trained(steps, kind=ReplayBuffer):
        actions = spaces.Discrete(3) if algorithm is sb3.DQN else ACTIONS
        options = {"n_steps": 2, "gamma": 0.99} if kind else None
        envs = noise(count=2, actions=actions)
        model = model_on(envs, algorithm, options, learning_starts=0, replay_buffer_class=kind)
        return torch.from_numpy(model.learn(steps).policy.parameters_to_vector())

    assert torch.equal(trained(0), trained(0, kind=None))
    assert torch.equal(trained(16), trained(16))
    assert not torch.equal(trained(16), trained(0))


def test_sums_stop_at_resets_ends_and_the_newest_step(backend):
    buffer = ReplayBuffer(20, STATE, ACTIONS, n_steps=2, gamma=0.5)
    for transition in [(0, 1), (1, 2), (4, 5), (5, 6, True), (6, 7)]:
        add(buffer, *transition)
    rows, _ = transitions(buffer)
    # The observation, the action, the next observation, done, the reward and the discount.
    assert rows[:, [0, 2, 4, 6, 7, 8]].tolist() == [
        [0, 1, 2, 0, 2, 0.25],
        [1, 2, 2, 0, 2, 0.5],
        [4, 5, 6, 1, 8, 0.25],
        [5, 6, 6, 1, 6, 0.5],
        [6, 7, 7, 0, 7, 0.5],
    ]
    buffer.n_steps = 1
    assert pairs(buffer) == {(0, 1), (1, 2), (4, 5), (5, 6), (6, 7)}


@pytest.mark.parametrize("size", [1, 4])
def test_it_holds_the_newest_transitions(size):
    buffer = ReplayBuffer(size, STATE, ACTIONS)
    for time in range(7):
        add(buffer, time, time + 1)
        assert pairs(buffer) == {(t, t + 1) for t in range(max(0, time + 1 - size), time + 1)}
        assert (buffer.size(), buffer.full) == (min(time + 1, size), time + 1 >= size)
    add(buffer, 8, 9)
    assert pairs(buffer) == {(8, 9), *((t, t + 1) for t in range(9 - size, 7))}


def test_each_observation_is_stored_once_even_if_nan_or_overwritten_in_place():
    buffer, obs, next_obs = ReplayBuffer(9, STATE, ACTIONS), np.zeros((1, 2)), np.zeros((1, 2))
    for value in [1, np.nan, 3]:
        obs[:], next_obs[:] = next_obs, value
        buffer.add(obs, next_obs, obs, [0], [False], [{}])
    np.testing.assert_equal(buffer.buffer.steps()["obs"][:, 0].cpu().numpy(), [0, 1, np.nan, 3])


def test_an_observation_that_is_reset_in_place_begins_an_episode():
    buffer, (first, second) = ReplayBuffer(9, STATE, ACTIONS), np.zeros((2, 1, 2), np.float32)
    for first[:], second[:] in [(0, 1), (6, 5)]:
        buffer.add(*((second, first) if first.any() else (first, second)), first, [0], [0], [{}])
    assert pairs(buffer) == {(0, 1), (5, 6)}


def test_reset_drops_everything():
    buffer = ReplayBuffer(9, STATE, ACTIONS)
    add(buffer, 0, 1)
    assert pairs(buffer) == {(0, 1)}
    buffer.reset()
    with pytest.raises(NotReady):
        buffer.sample(1)
    add(buffer, 1, 2)
    assert (pairs(buffer), buffer.size()) == ({(1, 2)}, 1)


def test_an_interrupted_add_leaves_no_false_transition(monkeypatch):
    buffer = ReplayBuffer(9, STATE, ACTIONS)
    add(buffer, 0, 1)
    write = buffer.buffer._storage.append

    def interrupted(*args, **options):
        write(*args, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(buffer.buffer._storage, "append", interrupted)
        add(buffer, 5, 6)
    add(buffer, 1, 2)
    assert pairs(buffer) == {(0, 1), (1, 2)}


def test_a_loaded_buffer_goes_on_with_its_episode_and_follows_numpys_seed():
    buffer = ReplayBuffer(9, STATE, ACTIONS, n_steps=2, gamma=1)
    add(buffer, 0, 1)
    buffer.sample(1)

    def drawn(seed):
        np.random.seed(seed)
        loaded = pickle.loads(pickle.dumps(buffer))
        add(loaded, 1, 2)
        assert pairs(loaded) == {(0, 2), (1, 2)}
        return loaded.sample(64).observations.tolist()

    assert drawn(0) == drawn(0) != drawn(1)


@pytest.mark.gpu
def test_setting_the_device_moves_the_steps():
    buffer = ReplayBuffer(9, STATE, ACTIONS, "cpu")
    for time, device in enumerate(["cuda", "cpu"]):
        add(buffer, time, time + 1)
        buffer.device = torch.device(device)
        assert buffer.sample(1).rewards.device.type == device
    assert pairs(buffer) == {(0, 1), (1, 2)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((2, 2))}, r"obs must be a dict with the keys \['x'\]"),
        ({"next_obs": {"x": np.zeros((3, 2))}}, r"next_obs/x has the shape \(3, 2\)"),
        ({"action": np.zeros(2)}, r"action has the shape \(2,\)"),
        ({"reward": np.zeros(3)}, r"reward has the shape \(3,\)"),
        ({"infos": [{}]}, "infos has 1 entries for 2 envs"),
    ],
)
def test_a_bad_transition_is_named_and_not_written(change, message):
    buffer = ReplayBuffer(8, spaces.Dict({"x": spaces.Box(0, 1, (3,))}), ACTIONS, n_envs=2)
    obs, zeros = {"x": np.zeros((2, 3))}, np.zeros(2)
    good = {"obs": obs, "next_obs": obs, "action": np.zeros((2, 2)), "reward": zeros}
    with pytest.raises(ValueError, match=message):
        buffer.add(**good | {"done": zeros, "infos": [{}, {}]} | change)
    assert len(buffer.buffer) == buffer.size() == 0


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="n_steps=3 needs the model's gamma"):
        ReplayBuffer(8, STATE, ACTIONS, n_steps=3)
    with pytest.raises(ValueError, match=r"nests a Dict at \['inner'\]"):
        ReplayBuffer(8, spaces.Dict({"inner": SPACES["dict"]}), ACTIONS)
    with pytest.warns(UserWarning, match="`n_steps=3` is ignored"):
        model_on(noise(), n_steps=3)
