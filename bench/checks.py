"""Whether a batch is the one that was asked for. Each check raises `WrongBatch`."""

import torch
from torch import Tensor

from bench.work import GAMMA, RELABELLED, Steps, Work, goal_reward

ROWS = 64
"""Frames are compared in this many rows of a batch; all else in every row."""


class WrongBatch(Exception):
    pass


def require(condition: Tensor | bool, fault: str) -> None:
    if not torch.as_tensor(condition).all():
        raise WrongBatch(fault)


def check_batch(work: Work, batch: Steps, device: torch.device, added: int) -> str:
    """Compare a batch with the steps that it names, after `added` steps. Returns its form."""
    leading = (work.batch, work.length) if work.windows else (work.batch,)
    for key in (*work.observations, "action", "reward"):
        require(batch[key].device.type == device.type, f"{key} is on {batch[key].device}")
        require(batch[key].shape[: len(leading)] == leading, f"{key} is {list(batch[key].shape)}")
    time, env = batch["action"][..., :2].cpu().long().unbind(-1)
    # A peer that sums rewards as it writes holds the newest steps back, and keeps older ones.
    require((time >= added - work.ring - work.n_step) & (time < added), "a step is not alive")
    require((env >= 0) & (env < work.envs), "an env does not exist")
    if work.batch >= 16:
        require(time.max() - time.min() >= work.ring // 4, "the draw covers little of the ring")
    require(batch["action"].cpu() == work.value("action", time, env), "wrong actions")
    if work.windows:
        require((time.diff() == 1) & (env.diff() == 0), "steps are not consecutive in one env")
        require(batch["reward"].cpu() == work.value("reward", time, env), "wrong rewards")
        if work.kind == "within":
            require(work.remaining(time[:, :-1], env[:, :-1]) > 0, "a window crosses episodes")
    else:
        _check_outcomes(work, batch, time, env, added)
    for key in work.observations.keys() - {"desired_goal"}:
        _check_observation(work, key, batch[key], time, env)
    if work.prioritized:
        require((batch["weight"] > 0) & (batch["weight"] <= 1.001), "weights are not in (0, 1]")
    return _describe(batch[next(iter(work.observations))])


def _check_observation(work: Work, key: str, given: Tensor, time: Tensor, env: Tensor) -> None:
    rows = slice(None, None, max(1, len(given) // ROWS) if key in work.images else 1)
    expected, tolerance = work.seen(key, time[rows], env[rows]), 0.0
    if key in work.images and work.pixels.is_floating_point:
        expected, tolerance = (expected / 255).to(work.pixels), torch.finfo(work.pixels).eps
    given = given[rows].cpu()
    require(given.dtype == expected.dtype, f"{key} is {given.dtype}")
    require(given.shape == expected.shape, f"{key} has rows of {list(given.shape[1:])}")
    require((given.float() - expected.float()).abs() <= tolerance, f"wrong values in {key}")


def _check_outcomes(work: Work, batch: Steps, time: Tensor, env: Tensor, added: int) -> None:
    """Libraries differ at the newest steps, and on what follows a termination: neither counts."""
    remaining, offsets = work.remaining(time, env), torch.arange(work.n_step)
    settled, ended = time + work.n_step < added, remaining < work.n_step
    going = settled & ~ended
    require((batch["terminated"].cpu().flatten().bool() == ended)[settled], "wrong terminations")
    for key in work.observations.keys() - {"desired_goal"}:
        later = batch[f"next_{key}"].cpu()[going]
        _check_observation(work, key, later, time[going] + work.n_step, env[going])
    rewards = work.value("reward", time[:, None] + offsets, env[:, None]) * GAMMA**offsets
    expected = (rewards * (offsets <= remaining[:, None])).sum(1)
    if work.kind == "hindsight":
        goal, ahead = batch["desired_goal"].cpu(), torch.arange(work.episode)
        changed = (goal != work.value("desired_goal", time, env)).any(1)
        reached = work.value("achieved_goal", time[:, None] + ahead, env[:, None])
        found = ((reached == goal[:, None]).all(2) & (ahead <= remaining[:, None])).any(1)
        require(found[changed], "a goal is not from the episode's future")
        require((changed.float().mean() - RELABELLED).abs() < 0.15, "wrong share of new goals")
        rescored = goal_reward(batch["next_achieved_goal"].cpu(), goal)
        expected = torch.where(changed, rescored, expected)
    require(((batch["reward"].cpu().flatten() - expected).abs() < 1e-4)[settled], "wrong rewards")


def check_favoured(favoured: Steps, drawn: Steps) -> None:
    """After one batch got huge priorities, the next must come mostly from its starts."""
    before, after = (b["action"].flatten(1)[:, :2].cpu() for b in (favoured, drawn))
    repeats = (after[:, None] == before).all(2).any(1)
    require(repeats.float().mean() > 0.7, "draws do not follow the priorities")


def _describe(tensor: Tensor) -> str:
    kind = str(tensor.dtype).removeprefix("torch.")
    memory = "contiguous" if tensor.is_contiguous() else "strided"
    return f"{kind} {list(tensor.shape)}, {memory}"
