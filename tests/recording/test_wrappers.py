"""Under any wrapper, the buffer holds what the agent saw."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import vector

from gpubuf.fields import flattened
from gpubuf.gym import fields_for
from recording.simulators import (
    DISABLED,
    NEXT,
    SAME,
    Simulator,
    buffer_device,
    episodes,
    record,
    started,
)


class Camera(gym.Env):
    """Random frames, in episodes that end either way."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10_000}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,))

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, (8, 8, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return self.observe(), 3 * float(action.sum()), terminated, truncated, {}


def changed(change, space):
    return lambda: wrappers.TransformObservation(Camera(), change, space)


def in_jax(envs):
    return vector.ArrayConversion(envs, np, pytest.importorskip("jax.numpy"))


FLOATS = changed(np.float32, spaces.Box(0, 255, (8, 8, 3)))
PAIRS = changed(
    lambda x: {"a": x, "b": 255 - x}, spaces.Dict(dict.fromkeys("ab", Camera.observation_space))
)
CASES = {  # the env, and the arguments after it
    "VectorizeTransformObservation": (Camera, wrappers.FlattenObservation),
    "VectorizeTransformAction": (Camera, wrappers.ClipAction),
    "VectorizeTransformReward": (Camera, lambda env: wrappers.ClipReward(env, 0, 1)),
    "TransformObservation": (Camera, lambda frames: 255 - frames),
    "FilterObservation": (PAIRS, ["b"]),
    "FlattenObservation": (PAIRS,),
    "ResizeObservation": (Camera, (4, 4)),
    "ReshapeObservation": (Camera, (64, 3)),
    "RescaleObservation": (FLOATS, np.float32(-1), np.float32(1)),
    "DtypeObservation": (Camera, np.float32),
    "TransformAction": (Camera, np.negative),
    "RescaleAction": (Camera, np.float32(0), np.float32(1)),
    "TransformReward": (Camera, np.negative),
    "ClipReward": (Camera, 0, 1),
    "RecordVideo": (Camera, "videos", (1, 1), False, lambda episode: False),
    "ArrayConversion": (Camera, np, torch),
}
CONVERTERS = "ArrayConversion", "JaxToNumpy", "JaxToTorch", "NumpyToTorch"


NEEDS = {
    "HumanRendering": ["pygame", "cv2"],
    "JaxToNumpy": ["jax"],
    "JaxToTorch": ["jax"],
    "RecordVideo": ["moviepy"],
    "ResizeObservation": ["cv2"],
}


def wrapped(name, mode):
    """Gymnasium's wrapper over three envs, and the function that makes arrays for it."""
    if name in CONVERTERS:
        pytest.importorskip("array_api_compat")
    for package in NEEDS.get(name, ()):
        pytest.importorskip(package)
    make, *arguments = CASES.get(name, (Camera,))
    envs = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode, copy=False)
    if name in CONVERTERS and mode is SAME:  # they cannot convert arrays of objects
        envs = DenseFinals(envs)
    try:
        envs = getattr(vector, name)(in_jax(envs) if "Jax" in name else envs, *arguments)
    except (ValueError, AssertionError) as error:
        if "NEXT_STEP" not in str(error):
            raise
        pytest.skip("Gymnasium refuses this mode")
    return envs, torch.as_tensor if name in CONVERTERS and name != "JaxToNumpy" else np.asarray


class DenseFinals(VectorWrapper):
    def step(self, actions):
        seen, *results, info = self.env.step(actions)
        rows = zip(seen, info.get("final_obs", seen), strict=True)
        return seen, *results, {"final_obs": np.stack([a if b is None else b for a, b in rows])}


def numbers(observation, env=...):
    parts = flattened({"obs": observation}).values()
    return [np.asarray(part)[env].flatten().tolist() for part in parts]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", vector.__all__)
def test_each_of_gymnasiums_wrappers(name, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    envs, convert = wrapped(name, mode)
    recorder, rng = record(envs), np.random.default_rng(0)
    expected, waits, is_open = [[], [], []], np.zeros(3, bool), np.zeros(3, bool)

    def close(env, observation):
        expected[env].append((observation, [0, 0], 0, False, False, True))
        is_open[env] = False

    observation, _ = recorder.reset(seed=0)
    seen = [numbers(observation, env) for env in range(3)]
    for step in range(30):
        actions = rng.uniform(-2, 2, (3, 2)).astype(np.float32)
        observation, *results, info = recorder.step(convert(actions.copy()))
        reward, terminated, truncated = map(np.asarray, results)
        done = terminated | truncated
        for env in np.flatnonzero(~waits):
            outcome = np.float32(reward[env]), terminated[env], truncated[env], False
            expected[env].append((seen[env], actions[env].tolist(), *outcome))
            is_open[env] = True
            if done[env] and mode is SAME:
                listed = isinstance(info, list)
                close(env, numbers(info[env]["final_obs"] if listed else info["final_obs"][env]))
            elif done[env]:
                close(env, numbers(observation, env))
        seen, waits = [numbers(observation, env) for env in range(3)], done & (mode is NEXT)
        mask = done & (mode is DISABLED)
        if step % 7 == 6:
            mask |= [True, name == "NormalizeObservation", name == "NormalizeObservation"]
        if mask.any():
            observation, _ = recorder.reset(options={"reset_mask": convert(mask.copy())})
            for env in np.flatnonzero(mask):
                if is_open[env]:
                    close(env, seen[env])
                seen[env], waits[env] = numbers(observation, env), False
    recorder.close()

    for env in range(3):
        steps = {key: value.tolist() for key, value in recorder.buffer.steps(env).items()}
        *frames, action, reward, terminated, truncated, _, is_last = steps.values()
        frames = [[np.ravel(part).tolist() for part in row] for row in zip(*frames, strict=True)]
        assert any(terminated) and any(truncated)
        rows = zip(frames, action, reward, terminated, truncated, is_last, strict=True)
        assert list(rows) == expected[env]


def add(observation):
    return {**observation, "count": observation["count"] + 100}


def add_in_place(observation):
    observation["count"] += 100
    return observation


def keep(observation):
    return observation


class Changing(VectorWrapper):
    def __init__(self, envs, change, change_final=keep):
        super().__init__(envs)
        self.change, self.change_final = change, change_final

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.change(observation), info

    def step(self, actions):
        observation, *results, info = self.env.step(actions)
        info = {key: self.change_final(value) for key, value in info.items()}
        return self.change(observation), *results, info


@pytest.mark.parametrize("arrays", ["numpy", "tensors", "inference tensors"])
@pytest.mark.parametrize("change", [add, add_in_place])
@pytest.mark.parametrize("alike", [False, True])
def test_a_final_observation_that_bypassed_a_wrapper(backend, arrays, change, alike):
    envs = Simulator(SAME, device=None if arrays == "numpy" else buffer_device())
    if arrays == "inference tensors":
        envs = Changing(envs, *[lambda seen: {k: v.clone() for k, v in seen.items()}] * 2)
    envs = Changing(Changing(envs, change, change if alike else keep), keep)
    with (
        warnings.catch_warnings(record=True) as caught,
        torch.inference_mode("inference" in arrays),
    ):
        warnings.simplefilter("always")
        buffer = started(envs, 2).buffer
    assert sum("Changing may change" in str(each.message) for each in caught) == (not alike)
    assert episodes(buffer, 0) == [[110, 111, 112 if alike else 111]]
    assert episodes(buffer, 1) == [[110, 111, 112] if alike else [110, 111]]


def clip(observation):
    return {**observation, "count": observation["count"].clip(11, 21)}


@pytest.mark.filterwarnings("ignore:Changing may change")
@pytest.mark.parametrize(
    ("change", "change_final", "expected"),
    [
        (add, copy.deepcopy, [[110, 111], [120, 121]]),
        (clip, keep, [[11, 11], [20, 21]]),
        (clip, clip, [[11, 11, 12], [20, 21, 21]]),
        (dict, keep, [[10, 11, 12], [20, 21, 22]]),
    ],
)
def test_a_copy_is_no_change_and_a_clip_is_one(change, change_final, expected):
    buffer = started(Changing(Simulator(SAME), change, change_final), 4).buffer
    assert episodes(buffer, 1) == expected


def test_a_change_to_what_is_not_stored_costs_no_final_observation():
    envs = Changing(Simulator(SAME), add)
    buffer = started(envs, 2, fields=fields_for(envs, omit=["count"])).buffer
    assert episodes(buffer, 1, "negative") == [[-10, -10, -11, -11, -12, -12]]


def test_gymnasiums_observation_wrappers_over_an_env_that_hides_its_mode():
    envs = gym.vector.SyncVectorEnv([FLOATS] * 3, autoreset_mode=SAME)
    envs.metadata = {}
    with pytest.warns(UserWarning) as caught:
        recorder = record(vector.TransformObservation(envs, lambda frames: frames + 1000))
        recorder.reset(seed=0)
        for _ in range(20):
            recorder.step(np.zeros((3, 2), np.float32))
    steps = recorder.buffer.steps()
    assert steps["truncated"].any() and steps["obs"].min() >= 1000
    assert any("TransformObservation may change" in str(each.message) for each in caught)
