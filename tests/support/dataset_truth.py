"""Seeded rollouts, the steps that they should be read as, and checks of what was read."""

from dataclasses import dataclass

import numpy as np
import pytest

from gpubuf import FormatError, read_episodes

TWELVE = (5, 1, 7, 4, 2, 3, 1, 1, 6, 2, 3, 4)  # more than ten, so that lexical order is wrong


@dataclass
class Rollout:
    obs: np.ndarray  # [T + 1, ...]
    action: np.ndarray  # [T, 2], taken from obs[t]
    reward: np.ndarray  # [T]
    terminated: bool

    def __len__(self):
        return len(self.action)

    def last(self, value=True):
        """Bool [T] with `value` on the last action."""
        return (np.arange(len(self)) == len(self) - 1) & value


def rollouts(lengths=(5, 1, 7, 4), *, frame=None, terminate=True, seed=0):
    """Random values, so each names its step. Every other episode terminates."""
    rng = np.random.default_rng(seed)
    return [
        Rollout(
            rng.integers(0, 256, (n + 1, *frame), np.uint8)
            if frame
            else rng.random((n + 1, 3), np.float32),
            rng.random((n, 2), np.float32) + 1,
            rng.random(n, np.float32) + 1,
            terminate and i % 2 == 0,
        )
        for i, n in enumerate(lengths)
    ]


def after(values, filler=0):
    return np.concatenate([values, np.full_like(values[:1], filler)])


def before(values, filler=0):
    return np.concatenate([np.full_like(values[:1], filler), values])


def expected(rollout, final=True):
    """A rollout as gpubuf's steps; `final` says whether the file keeps the final observation."""
    steps = {
        "action": rollout.action,
        "reward": rollout.reward,
        "terminated": rollout.last(rollout.terminated),
        "truncated": rollout.last(not rollout.terminated),
    }
    obs = rollout.obs if final else rollout.obs[:-1]
    if not final and rollout.terminated:
        obs = np.concatenate([obs, obs[-1:]])
    if len(obs) > len(rollout):
        steps = {key: after(values) for key, values in steps.items()}
    row = np.arange(len(obs))
    return {"obs": obs, **steps, "is_first": row == 0, "is_last": row == row[-1]}


def joined(parts):
    parts = list(parts)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def assert_episodes(got, wanted):
    got, wanted = list(got), list(wanted)
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            a, b = np.asarray(ours[key]), np.asarray(theirs[key])
            if a.dtype != b.dtype or not np.array_equal(a, b):  # NumPy's assertion is far slower
                np.testing.assert_array_equal(a, b, err_msg=key, strict=True)


def stored(buffer):
    return {key: values.cpu().numpy() for key, values in buffer.steps().items()}


def refused(path, pattern, **options):
    with pytest.raises(FormatError, match=pattern):
        list(read_episodes(path, **options))


def without(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def from_second(rollout):
    return Rollout(rollout.obs[1:], rollout.action[1:], rollout.reward[1:], rollout.terminated)
