"""The STORM front and the Recorder, each beside the direct calls that do the same."""

import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpubuf
from bench.checks import require
from bench.harness import Call, Harness, note_faults, noting
from bench.report import Report, micros
from bench.suites.windows import DREAMER
from gpubuf.storm import ReplayBuffer

Pair = tuple[str, Call, Call]  # a name, the call through the front, and the direct one


def run(harness: Harness, report: Report) -> None:
    sources = {
        "STORM front": _storm,
        "Recorder, 1 env of states": partial(_recorder, harness.device, 1, (24,)),
        "Recorder, 16 envs of frames": partial(_recorder, harness.device, 16, (64, 64, 3)),
        "Recorder, 4,096 envs of states": partial(_recorder, harness.device, 4096, (24,)),
    }
    for source, pairs in sources.items():
        print(f"  {source}", flush=True)
        problems: dict[str, str] = {}
        with noting(problems, source):
            for call, front, direct in pairs():
                _compare(harness, report, f"{source}, {call}", front, direct)
        for problem in problems.values():
            report.judge(source, float("nan"), "≤ 1.15, or 10 µs more", False, problem)
        note_faults(report, "fronts", {k: v for k, v in problems.items() if v.startswith("failed")})


def _compare(harness: Harness, report: Report, name: str, front: Call, direct: Call) -> None:
    times = harness.time({"Front": front, "Direct": direct})
    note_faults(report, name, times)
    report.add("Fronts", {"Call": name} | times)
    ours, least = micros(times["Front"]), micros(times["Direct"])
    met, note = ours <= max(1.15 * least, least + 10), f"{ours - least:+.1f} µs"
    report.judge(f"{name}: time over direct", ours / least, "≤ 1.15, or 10 µs more", met, note)


def _storm() -> Iterator[Pair]:
    work = replace(DREAMER, capacity=8000)
    front = ReplayBuffer((64, 64, 3), 1, work.capacity, 0, store_on_gpu=True)
    steps = {key: value.numpy() for key, value in work.steps(0, work.capacity).items()}
    steps |= {"action": steps["action"][..., 0].copy(), "terminated": steps["reward"] > 3}
    steps["terminated"] = steps["terminated"].astype(np.float32)
    front.buffer.extend(steps)
    with tempfile.TemporaryDirectory() as folder:
        shown = {key.replace("terminated", "done"): v[:2000, 0] for key, v in steps.items()}
        Path(folder, "shown.pkl").write_bytes(pickle.dumps(shown))
        front.load_trajectory(Path(folder, "shown.pkl"))

    step = {key: value[0] for key, value in steps.items()}
    yield "append", partial(front.append, *step.values()), partial(front.buffer.add, step)
    online, shown = (gpubuf.Windows(b, 64) for b in (front.buffer, front.demonstrations))
    raw, mix = gpubuf.Windows(front.demonstrations, 64, pixels=None), gpubuf.Mix(online, shown)
    for name, through, direct in [
        ("sample 16×64", partial(front.sample, 16, 0, 64), partial(online.sample, 16)),
        ("sample (12 + 4)×64", partial(front.sample, 12, 4, 64), partial(mix.sample, 12, 4)),
        ("sample_external 4×64", partial(front.sample_external, 4, 64), partial(raw.sample, 4)),
    ]:
        forms = {(obs.shape, obs.dtype, obs.device) for obs in (through()[0], direct()["obs"])}
        require(len(forms) == 1, f"the front's batch is not the direct one: {forms}")
        yield name, through, direct


def _recorder(device: torch.device, count: int, shape: tuple[int, ...]) -> Iterator[Pair]:
    from gymnasium import spaces, vector

    from gpubuf.gym import Recorder, fields_for

    rng, dtype = np.random.default_rng(0), np.uint8 if len(shape) == 3 else np.float32
    obs = rng.integers(0, 256, (count, *shape)).astype(dtype)
    action, reward = rng.integers(0, 4, count), rng.random(count, np.float32)
    never = np.zeros(count, bool)

    class Still(vector.VectorEnv):
        """Returns the same arrays for ever, and takes no time to hide the Recorder's behind."""

        num_envs = count
        single_observation_space = spaces.Box(0, 255, shape, dtype)
        single_action_space = spaces.Discrete(4)

        def reset(self, **_: Any) -> tuple[Any, ...]:
            return obs, {}

        def step(self, _: Any) -> tuple[Any, ...]:
            return obs, reward, never, never, {}

    envs = Still()
    recorded, buffer = (
        gpubuf.Buffer(fields_for(envs), count * 64, num_envs=count, device=device) for _ in range(2)
    )
    recorder = Recorder(envs, recorded, "SameStep")
    recorder.reset()

    def direct() -> None:
        seen, paid, terminated, truncated, _ = envs.step(action)
        flags = {
            "terminated": terminated,
            "truncated": truncated,
            "is_last": terminated | truncated,
        }
        buffer.add({"obs": seen, "action": action, "reward": paid, "is_first": never, **flags})

    yield "step", partial(recorder.step, action), direct
    for key, values in recorded.steps().items():
        require(torch.equal(values[-1], buffer.steps()[key][-1]), f"the Recorder's {key} differs")
