"""A batched env that reuses its arrays and logs what really happened, and what a buffer says."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from gpubuf import Buffer
from gpubuf.gym import Recorder, fields_for

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Simulator(VectorEnv):
    """Episodes count 10, 11, ..., then 20, 21, ... Even envs terminate, and odd ones time out.

    Args:
        lengths: the actions in each env's episodes.
        device: that of its tensors, or None for NumPy arrays.
        final_key: where same-step resets leave the final observations. They linger there.
        partial: what a partial reset does: "spares" the others, "ignores" the mask, gives "rows".
    """

    single_observation_space = spaces.Dict(
        count=spaces.Box(0, 9999, (1,)), negative=spaces.Box(-9999, 0, (2,), np.int64)
    )
    single_action_space = spaces.Box(0, 9999, (1,))

    def __init__(self, mode, lengths=(2, 2), device=None, final_key="final_obs", partial="spares"):
        self.metadata, self.mode = {"autoreset_mode": mode}, mode
        self.num_envs, self.lengths = len(lengths), np.array(lengths)
        self.device, self.final_key, self.partial = device, final_key, partial
        self.count, self.ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        self.log = [[] for _ in lengths]  # each env's transitions, as `transitions` gives them
        self.outputs, self.info = {}, {}

    def output(self, name, values):
        if self.device is None:
            self.outputs.setdefault(name, values.copy())[...] = values
        else:
            with torch.inference_mode(False):
                fresh = torch.tensor(values, device=self.device)
                self.outputs.setdefault(name, fresh).copy_(fresh)
        return self.outputs[name]

    def observe(self, prefix=""):
        count = self.count[:, None]
        return {
            "count": self.output(f"{prefix}count", count.astype(np.float32)),
            "negative": self.output(f"{prefix}negative", -count.repeat(2, 1)),
        }

    def restart(self, envs):
        self.count[envs], self.ended[envs] = self.count[envs] // 10 * 10 + 10, False

    def reset(self, *, seed=None, options=None):
        (envs,) = (options or {"all": slice(None)}).values()
        envs = envs.cpu().numpy() if isinstance(envs, torch.Tensor) else envs
        self.restart(slice(None) if self.partial == "ignores" else envs)
        rows = envs if self.partial == "rows" else slice(None)
        return {key: value[rows] for key, value in self.observe().items()}, {}

    def step(self, actions):
        playing, taken = ~self.ended, actions.flatten().tolist()
        actions[...] = 0  # as envs that clip in place do
        if self.mode is NEXT:
            self.restart(~playing)
        self.count += playing
        done = playing & (self.count % 10 == self.lengths) | self.ended
        odd = np.arange(self.num_envs) % 2 == 1
        for env in np.flatnonzero(playing):
            now, flags = self.count[env], (done[env] and not odd[env], done[env] and odd[env])
            self.log[env].append((now - 1, taken[env], now / 2, *flags, now))
        reward, self.ended = self.output("reward", self.count.astype(np.float32) / 2), done.copy()
        if self.mode is SAME:
            if done.any() and self.final_key:
                self.info[self.final_key] = self.observe("final ")
            self.restart(done)
        flags = self.output("terminated", done & ~odd), self.output("truncated", done & odd)
        return self.observe(), reward, *flags, self.info

    def actions(self):
        return self.output("actions", self.count[:, None].astype(np.float32) + 1000)


def record(envs, *options, fields=None, **more):
    buffer = Buffer(fields or fields_for(envs), 200 * envs.num_envs, num_envs=envs.num_envs)
    return Recorder(envs, buffer, *options, **more)


def buffer_device():
    """Where new buffers lie."""
    return Buffer(fields_for(Simulator(SAME)), 1).device


def play(recorder, steps):
    """Step a wrapped Simulator, and reset it where it waits for that."""
    simulator = recorder.unwrapped
    for _ in range(steps):
        recorder.step(simulator.actions())
        if simulator.mode is DISABLED and simulator.ended.any():
            recorder.reset(options={"reset_mask": simulator.ended.copy()})
    return recorder


def started(envs, steps=0, **options):
    recorder = record(envs, **options)
    recorder.reset()
    return play(recorder, steps)


def column(buffer, env, key="count"):
    return buffer.steps(env)[key].flatten().tolist()


def episodes(buffer, env, key="count"):
    table = buffer.episodes()
    rows = (table["env"] == env).nonzero().flatten().tolist()
    return [buffer.episode(row)[key].flatten().tolist() for row in rows]


def transitions(buffer, env):
    """Each stored step that its episode follows with another, and that one's count."""
    keys = "count", "action", "reward", "terminated", "truncated"
    steps = {key: value.cpu() for key, value in buffer.steps(env).items()}
    assert torch.equal(steps["negative"], -steps["count"].long().repeat(1, 2))
    assert torch.equal(steps["is_first"][1:], steps["is_last"][:-1])
    rows = list(zip(*(steps[key].flatten().tolist() for key in keys), strict=True))
    return [(*rows[t], rows[t + 1][0]) for t in range(len(rows) - 1) if not steps["is_last"][t]]


def assert_all_recorded(recorder):
    """The buffer holds what happened, and nothing else. A reset gives the newest observations."""
    recorder.reset()
    for env, log in enumerate(recorder.unwrapped.log):
        assert log and transitions(recorder.buffer, env) == log
