"""The calls of a training loop, and what each may cost on the CUDA path.

Tests hold them to their device work, and the `host` suite times them.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import gpubuf
from gpubuf import Field, Image, Pixels
from gpubuf.storm import ReplayBuffer

ENVS, ROWS = 4, 256
FLAG = Field((), torch.bool)


class HotCall(NamedTuple):
    name: str
    call: Callable[[], Any]
    work: int  # launches, copies and torch operations, at most
    time: int  # on the host, in trivial Triton launches, at most
    gain: Callable[[], Any] | None = None  # adds the steps that the call has to catch up on


class Loop:
    """A filled buffer, and a step to go on adding."""

    def __init__(self, side: int, max_bytes: int | None = None) -> None:
        goals = dict.fromkeys(("achieved_goal", "desired_goal"), Field((3,)))
        fields = {
            "obs": Image((side, side, 3), max_bytes=max_bytes),
            "action": Field((4,)),
            "reward": Field(),
        }
        fields |= {"terminated": FLAG, "is_last": FLAG}
        self.buffer = gpubuf.Buffer(fields, 32 * ENVS, num_envs=ENVS)
        self.goal_buffer = gpubuf.Buffer(fields | goals, 32 * ENVS, num_envs=ENVS)
        rng = np.random.default_rng(0)
        steps = {k: rng.integers(2, size=(20, ENVS, *f.shape)) for k, f in (fields | goals).items()}
        steps["is_last"] = np.tile(np.arange(20)[:, None] % 10 == 9, ENVS)
        steps = {
            k: torch.tensor(v).to(self.buffer.device, (fields | goals)[k].dtype)
            for k, v in steps.items()
        }
        self.buffer.extend({key: steps[key] for key in fields})
        self.goal_buffer.extend(steps)
        self.goal_step = {key: values[9] for key, values in steps.items()}
        self.step = {key: self.goal_step[key] for key in fields}
        self.on_host = {key: value.cpu().numpy() for key, value in self.step.items()}
        self.gain = partial(self.buffer.add, self.step)


def hot_calls(side: int = 64, rows: int = ROWS) -> Iterator[HotCall]:
    """Make each call before asking for the next."""
    loop = Loop(side)
    yield from _draws(loop, rows)
    yield from _changes(Loop(side), rows)
    yield HotCall("add from the host, compressed", _compressed_add(side), 6, 8)
    yield from _storm(side)


def _draws(loop: Loop, rows: int) -> Iterator[HotCall]:
    buffer, common = loop.buffer, {"keys": ["obs", "action", "reward"]}
    windows = partial(gpubuf.Windows, buffer, 4, **common)
    transitions = partial(gpubuf.Transitions, buffer, gamma=0.9, **common)
    busy = Pixels(torch.float16, layout="channels_last", stack=2, shift=2, mean=0.5)
    samplers = {
        "plain Windows": (windows(), 2, 3),
        "Windows, within": (windows(episodes="within"), 3, 5),
        "Windows, every option": (
            windows(
                episodes="pad",
                lag=["reward"],
                first_only=["action"],
                time_major=True,
                stride=2,
                pixels=busy,
            ),
            3,
            5,
        ),
        "Clips": (gpubuf.Clips(buffer, {"obs": [-1, 0], "action": range(-1, 7)}, **common), 3, 5),
        "Transitions": (transitions(), 3, 5),
        "Transitions, every option": (
            transitions(
                n_step=3, lookahead=4, returns=True, offsets={"action": range(3)}, pixels=busy
            ),
            3,
            5,
        ),
    }
    for selector in (
        gpubuf.Prioritized(),
        gpubuf.Recent(9),
        gpubuf.OnlineFirst(),
        gpubuf.ByEpisode(),
    ):
        samplers[f"Transitions, {type(selector).__name__}"] = transitions(select=selector), 5, 7
    for name, (sampler, work, time) in samplers.items():
        yield HotCall(name, partial(sampler.sample, rows), work, time, loop.gain)
    mix = gpubuf.Mix(samplers["plain Windows"][0], samplers["Windows, within"][0], interleave=True)
    yield HotCall(
        "Mix of plain Windows and within", partial(mix.sample, rows, 4), 2 + 3, 3 + 5, loop.gain
    )
    scores = torch.zeros(rows, device=buffer.device)
    hindsight = gpubuf.Hindsight(loop.goal_buffer, lambda achieved, desired: scores, gamma=0.9)
    gain = partial(loop.goal_buffer.add, loop.goal_step)
    yield HotCall("Hindsight, besides its callbacks", partial(hindsight.sample, rows), 6, 9, gain)


def _changes(loop: Loop, rows: int) -> Iterator[HotCall]:
    buffer, step, priorities = loop.buffer, loop.step, gpubuf.Prioritized()
    batch = gpubuf.Transitions(
        buffer, gamma=0.9, select=priorities, keys=["obs", "action", "reward"]
    ).sample(rows)
    yield HotCall(
        "Prioritized.update",
        partial(priorities.update, batch["id"], batch["reward"]),
        3,
        3,
        loop.gain,
    )
    yield HotCall(
        "buffer.update",
        partial(buffer.update, batch["id"], {"action": batch["action"]}),
        2,
        3,
        loop.gain,
    )
    yield HotCall("add of device tensors", loop.gain, 2, 3)
    both = partial(buffer.add, step, mask=step["is_last"], final={"obs": step["obs"]})
    yield HotCall("add of device tensors, with mask and final", both, 2, 3)
    yield HotCall("add from the host", partial(buffer.add, loop.on_host), 3, 5)


def _compressed_add(side: int) -> Callable[[], None]:
    loop = Loop(side, max_bytes=32 * ENVS * side * side * 3)
    return partial(loop.buffer.add, loop.on_host)


def _storm(side: int) -> Iterator[HotCall]:
    front = ReplayBuffer((side, side, 3), 1, 32, 0, store_on_gpu=True)
    shown = {"obs": np.ones((8, side, side, 3), np.uint8)} | dict.fromkeys(
        ("action", "reward", "done"), np.ones(8)
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "shown.pkl").write_bytes(pickle.dumps(shown))
        front.load_trajectory(Path(folder, "shown.pkl"))
    # STORM passes its actions as integers, and its terminations as bool.
    append = partial(front.append, shown["obs"][:1], np.ones(1, int), np.ones(1), np.ones(1, bool))
    for _ in range(4):
        append()
    yield HotCall("STORM front, append", append, 3, 5)
    yield HotCall("STORM front, sample", partial(front.sample, 12, 4, 4), 2 + 2, 3 + 3, append)
