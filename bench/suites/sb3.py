"""`gpubuf.sb3.ReplayBuffer` beside Stable-Baselines3's own buffers, through the same calls.

Both have their default options. Frames arrive as SB3 passes them: CHW views of HWC memory.
"""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from bench.checks import require
from bench.harness import LOOP, Call, Harness, note_faults
from bench.report import Report, micros
from bench.work import GAMMA
from gpubuf.sb3 import ReplayBuffer

EPISODE = 200


@dataclass(frozen=True)
class Job:
    name: str
    shape: tuple[int, ...]  # three axes make it frames
    envs: int
    capacity: int
    batch: int
    n_steps: int = 1


JOBS = [
    Job("Small states", (3,), 1, 100_000, 256),
    Job("Small states, 3 steps", (3,), 1, 100_000, 256, 3),
    Job("Large states", (376,), 16, 200_000, 1024),
    Job("Small images", (4, 84, 84), 1, 10_000, 32),
    Job("Large images", (9, 84, 84), 4, 5_000, 256),
]


def run(harness: Harness, report: Report) -> None:
    for job in JOBS:
        print(f"  {job.name}", flush=True)
        gc.collect()
        theirs = buffers.ReplayBuffer if job.n_steps == 1 else buffers.NStepReplayBuffer
        kinds = {"gpubuf": ReplayBuffer, "SB3": theirs}
        times = harness.time({name: _loop(job, k, harness.device) for name, k in kinds.items()})
        note_faults(report, job.name, times, only="gpubuf")
        sizes = {"Shape": job.shape, "Envs": job.envs, "Steps": job.capacity, "Batch": job.batch}
        report.add(LOOP.capitalize(), {"Job": job.name} | sizes | times)
        speed = micros(times["SB3"]) / micros(times["gpubuf"])
        report.at_least(f"{job.name}, {LOOP}: speed over SB3's buffer", speed, 2)


def _loop(job: Job, kind: Any, device: torch.device) -> Call:
    """An add and a draw, on a buffer that has wrapped and whose batch is right."""
    space = spaces.Box(0, 255, job.shape, np.uint8 if len(job.shape) == 3 else np.float32)
    options = {"n_steps": job.n_steps, "gamma": GAMMA} if job.n_steps > 1 else {}
    buffer = kind(job.capacity, space, spaces.Box(-1, 1, (6,)), device, job.envs, **options)
    transitions = cycle(_episode(job, space.dtype))
    for transition in islice(transitions, job.capacity // job.envs + EPISODE):
        buffer.add(*transition)

    def loop() -> Any:
        buffer.add(*next(transitions))
        return buffer.sample(job.batch)

    batch = loop()
    now, later = (obs.flatten(1).float() for obs in (batch.observations, batch.next_observations))
    right = (now == batch.actions[:, :1]) & (later == (now + job.n_steps).clamp_max(EPISODE))
    require(bool(right.all()), f"{kind.__module__} gave transitions that were never added")
    return loop


def _episode(job: Job, dtype: Any) -> Iterator[tuple[Any, ...]]:
    """The arguments of `add` up to a time limit. Observations and actions hold the time."""

    def observation(time: int) -> np.ndarray:
        channels, *sides = job.shape
        return np.moveaxis(np.full((job.envs, *sides, channels), time, dtype), -1, 1)

    obs = observation(0)
    for time in range(EPISODE):
        next_obs, last = observation(time + 1), time + 1 == EPISODE
        action, reward = np.full((job.envs, 6), time, np.float32), np.ones(job.envs, np.float32)
        infos = [{"TimeLimit.truncated": last}] * job.envs
        yield obs, next_obs, action, reward, np.full(job.envs, last), infos
        obs = next_obs
