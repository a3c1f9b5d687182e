"""Stable-Baselines3's buffers, which store on the host.

Several steps use `NStepReplayBuffer`, which refuses `optimize_memory_usage`; for single steps that
option is off too, as it loses final observations and speeds nothing up. Hindsight uses
`HerReplayBuffer` with the "future" strategy, four new goals to each stored one, no copies of infos,
and a vectorised reward. `handle_timeout_termination=False` spares every add a loop over the envs.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from bench.contenders.base import Contender
from bench.work import GAMMA, RELABELLED, Steps, goal_reward, nbytes


class Scorer:
    """The one method of a vector env that `HerReplayBuffer` calls."""

    def env_method(self, name: str, achieved: Any, desired: Any, *_: Any, **__: Any) -> list[Any]:
        return [goal_reward(achieved, desired)]


class StableBaselines(Contender):
    host_only = True

    def setup(self) -> None:
        work, self.goals = self.work, self.work.kind == "hindsight"
        boxes = {
            key: spaces.Box(0, 255, value.shape[2:], value.dtype.type)
            for key, value in self.given(work.transitions(0, 1)).items()
            if key in (*work.observations, "action")
        }
        action, kind = boxes.pop("action"), ReplayBuffer
        options: dict[str, Any] = {"handle_timeout_termination": False, "n_envs": work.envs}
        if self.goals:
            kind = HerReplayBuffer
            options |= {"env": Scorer(), "n_sampled_goal": round(RELABELLED / (1 - RELABELLED))}
        elif work.n_step > 1:
            kind = NStepReplayBuffer
            options |= {"n_steps": work.n_step, "gamma": GAMMA}
        space = spaces.Dict(boxes) if self.goals else boxes["obs"]
        self.buffer = kind(work.capacity, space, action, device=self.device, **options)
        self.infos = [{}] * work.envs

    @property
    def nbytes(self) -> float:
        parts = vars(self.buffer).values()
        nested = sum(nbytes(part) for part in parts if _holds_arrays(part))
        return nested + sum(part.nbytes for part in parts if isinstance(part, np.ndarray))

    def block(self, start: int, count: int) -> list[tuple[Any, ...]]:
        rows = self.given(self.work.transitions(start, count))

        def observed(prefix: str, i: int) -> Any:
            parts = {key: rows[prefix + key][i] for key in self.work.observations}
            return parts if self.goals else parts["obs"]

        results = rows["action"], rows["reward"], rows["terminated"]
        return [
            (observed("", i), observed("next_", i), *(r[i] for r in results), self.infos)
            for i in range(count)
        ]

    def add(self, step: Any) -> None:
        for arguments in step:
            self.buffer.add(*arguments)

    def sample(self) -> tuple[Any, ...]:
        drawn = self.buffer.sample(self.work.batch)
        views = drawn.observations, drawn.next_observations
        return drawn, *(map(self.scale, views) if self.work.images else views)

    def unpack(self, batch: Any) -> Steps:
        drawn, *views = batch
        now, later = views if self.goals else ({"obs": view} for view in views)
        results = {"action": drawn.actions, "reward": drawn.rewards, "terminated": drawn.dones}
        return now | {f"next_{key}": value for key, value in later.items()} | results


def _holds_arrays(part: Any) -> bool:
    return isinstance(part, dict) and all(isinstance(v, np.ndarray) for v in part.values())
