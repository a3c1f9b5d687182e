"""Small buffers whose steps name themselves, and checks on what is drawn from them."""

from collections import Counter

import numpy as np
import torch

from gpubuf import Buffer, Field

FLAG = Field((), torch.bool)
NUMBER = Field((), torch.int64)


def given(buffer, values):
    """Values as tensors on the buffer's device."""
    return {key: torch.as_tensor(value, device=buffer.device) for key, value in values.items()}


def counting(steps, capacity, envs=1, **options):
    """Each step holds its number and its env."""
    buffer = Buffer({"step": NUMBER, "env": NUMBER}, capacity, num_envs=envs, **options)
    count_on(buffer, 0, steps)
    return buffer


def count_on(buffer, start, stop):
    step, env = np.meshgrid(np.arange(start, stop), np.arange(buffer.num_envs), indexing="ij")
    buffer.extend({"step": step, "env": env})


def episodes(*lengths, capacity=None, rewards=None, terminated=(), close=True, **options):
    """One env's episodes of these many steps. "step" numbers them through."""
    total = sum(lengths)
    fields = {"step": NUMBER, "reward": Field(), "terminated": FLAG, "is_last": FLAG}
    buffer = Buffer(fields, capacity or total, **options)
    steps = np.arange(total)
    ends = np.cumsum(lengths)[: None if close else -1] - 1
    values = {
        "step": steps,
        "reward": np.zeros(total) if rewards is None else rewards,
        "terminated": np.isin(steps, terminated),
        "is_last": np.isin(steps, ends),
    }
    buffer.extend(values, env=0)
    return buffer


def starts(sampler, rows=2000):
    """The step numbers at which rows start."""
    return sampler.sample(rows)["step"].reshape(rows, -1)[:, 0].tolist()


def assert_frequencies(drawn, weights):
    """Nothing but the given outcomes occurs, and each within five standard deviations."""
    counts, total = Counter(drawn), sum(weights.values())
    assert counts.keys() <= weights.keys()
    for outcome, weight in weights.items():
        share = weight / total
        deviation = (len(drawn) * share * (1 - share)) ** 0.5
        assert abs(counts[outcome] - len(drawn) * share) <= 5 * deviation + 1, (outcome, counts)


def assert_uniform(drawn, outcomes):
    assert set(drawn) == set(outcomes)
    assert_frequencies(drawn, dict.fromkeys(outcomes, 1))


def assert_same(got, expected, skip=()):
    assert got.keys() == expected.keys()
    for key in got.keys() - set(skip):
        assert got[key].dtype == expected[key].dtype, key
        assert torch.equal(got[key].cpu(), expected[key].cpu()), key
