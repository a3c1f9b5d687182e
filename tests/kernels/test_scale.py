"""Kernels against their twins, at sizes where the work is shared among many programs."""

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_same
from gpubuf import Buffer, Field, Hindsight, Transitions, Windows
from random_samplers import SELECTORS


def batches(envs, ring, name, rows):
    fields = {
        "step": NUMBER,
        "reward": Field((2,), torch.float16),
        "terminated": Field(),
        "is_last": FLAG,
    }
    buffer, rng = Buffer(fields, envs * ring, num_envs=envs), np.random.default_rng(0)
    if name == "plain":
        sampler = Windows(buffer, 2, seed=0)
    elif name == "random goals":
        goals = {"achieved": "reward", "desired": "reward", "strategy": "random"}
        sampler = Hindsight(buffer, torch.sub, gamma=0.9, **goals, seed=0)
    else:
        sampler = Transitions(buffer, gamma=0.9, n_step=6, select=SELECTORS[name](), seed=0)
    for turn in range(2):
        some = np.flatnonzero(rng.random(envs) < 0.7) if envs > 3 else np.arange(envs)
        shape = ring * 2 // 3, len(some)
        steps = {
            "step": rng.integers(1 << 40, size=shape),
            "reward": rng.integers(9, size=(*shape, 2)),
        }
        steps |= {"terminated": rng.random(shape) < 0.05, "is_last": rng.random(shape) < 0.1}
        buffer.extend(steps, env=some, final={"step": -steps["step"]} if turn else None)
        batch = sampler.sample(rows)
        buffer.update(
            batch["id"], {"step": torch.arange(batch["id"].numel()).view(batch["id"].shape)}
        )
        if name == "prioritized":
            sampler.selector.update(batch["id"], batch["step"] % 7)
        yield batch


@pytest.mark.parametrize(
    "name", ["plain", "random goals", "prioritized", "recent", "online_first", "by_episode"]
)
@pytest.mark.parametrize(("envs", "ring"), [(3, 900), (600, 4)])
def test_many_envs_long_catch_ups_and_large_batches(device_backend, use, envs, ring, name):
    if device_backend == "interpreter" and (envs, name) not in ((3, "recent"), (600, "plain")):
        pytest.skip("too much work for the interpreter")
    got = list(batches(envs, ring, name, rows := 7 if name == "online_first" and envs > 3 else 300))
    use("cpu")
    for ours, expected in zip(got, batches(envs, ring, name, rows), strict=True):
        sums = expected.keys() & {"reward", "discount", "weight"}
        assert_same(ours, expected, skip=["id", "start_id", *sums])
        torch.testing.assert_close({k: ours[k].cpu() for k in sums}, {k: expected[k] for k in sums})
