"""Transitions whose goals are replaced by what was really achieved."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any, Literal

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf._store import inputs
from gpubuf._store.batches import Batches, Output
from gpubuf._store.device import Array
from gpubuf._store.draw import Draw, Seating, Target
from gpubuf.buffer import Buffer
from gpubuf.fields import Image
from gpubuf.samplers.base import DEFAULT_PIXELS, PixelForms, Sampler
from gpubuf.samplers.options import constructor
from gpubuf.samplers.transitions import Transitions
from gpubuf.selectors import Selector
from gpubuf_kernels.core.structs import RANDOM_BITS
from gpubuf_kernels.dtypes import NUMPY_DTYPES, TORCH_DTYPES
from gpubuf_kernels.plan.plan import Goals, View

STRATEGIES = ("future", "final", "episode", "random")


@eager
class Hindsight(Transitions):
    """Transitions in which a share of the rows get another step's achieved goal as their goal.

    In such a row, with the new goal g, each reward in the sum of `Transitions` is replaced::

        r[t + i] = reward_fn(achieved[t + i + 1], g)

    >>> flag, goals = Field((), torch.bool), {"achieved_goal": [0, 1, 2], "desired_goal": [9, 9, 9]}
    >>> fields = dict.fromkeys([*goals, "reward"], Field()) | {"terminated": flag, "is_last": flag}
    >>> buffer = Buffer(fields, capacity=9)
    >>> buffer.extend(goals | {"reward": [0, 0, 0], "terminated": [0, 0, 0]}, env=0, episode=True)
    >>> hindsight = Hindsight(buffer, torch.eq, gamma=0.9, strategy="final", ratio=1)
    >>> batch = hindsight.at(hindsight.starts())
    >>> [batch[key].tolist() for key in ("desired_goal", "reward", "relabelled")]
    [[2.0, 2.0], [0.0, 1.0], [True, True]]

    Args:
        reward_fn: `(achieved, desired, **reward_keys)`, tensors `[N, ...]` as they were added, to
            rewards `[N]`. The achieved goal is the one after the step.
        strategy: the goal comes from any later step of the episode ("future"), its last stored
            step ("final"), any live step of it ("episode"), or any live step at all ("random").
        ratio: the probability that a row is relabelled.
        terminated_fn: `(achieved, desired)` to bool `[N]`; replaces the flag in relabelled rows.
        reward_keys: further fields of the later step, passed to `reward_fn` by keyword.
        achieved, desired: the names of the goal fields.
        gamma, n_step, next_keys, offsets, lookahead: as for `Transitions`.
        returns: must be false, since stored rewards are for the original goal.
        keys, pixels, stride, select, subset, seed: as for every `Sampler`.
    """

    @constructor
    def __init__(
        self,
        buffer: Buffer,
        reward_fn: Callable[..., torch.Tensor],
        *,
        gamma: float,
        strategy: Literal["future", "final", "episode", "random"] = "future",
        ratio: float = 0.8,
        terminated_fn: Callable[..., torch.Tensor] | None = None,
        reward_keys: Iterable[str] = (),
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        n_step: int = 1,
        next_keys: Iterable[str] | None = None,
        offsets: Mapping[str, Any] | None = None,
        lookahead: int = 0,
        returns: bool = False,
        keys: Iterable[str] | None = None,
        pixels: PixelForms = DEFAULT_PIXELS,
        stride: int = 1,
        select: Selector | None = None,
        subset: Any = None,
        seed: int | None = None,
    ) -> None:
        Sampler.__init__(self, buffer, keys, pixels, stride, select, subset, seed)
        if not callable(reward_fn) or not (terminated_fn is None or callable(terminated_fn)):
            raise TypeError("reward_fn and terminated_fn must be functions of (achieved, desired)")
        if returns:
            raise ValueError("returns=True is refused: stored rewards are for the original goal")
        self.reward_fn, self.terminated_fn = reward_fn, terminated_fn
        self.strategy = arguments.choice("strategy", strategy, STRATEGIES)
        if strategy == "random" and subset is not None:
            raise ValueError(
                '"random" goals would come from outside the subset; choose another strategy'
            )
        self.ratio = arguments.real("ratio", ratio, 0, 1)
        self.reward_keys = arguments.names("reward_keys", reward_keys, buffer.fields)
        self.achieved, self.desired = achieved, desired
        arguments.names("achieved or desired", (achieved, desired), buffer.fields)
        kinds = [
            (field.shape, field.dtype, isinstance(field, Image) and field.layout)
            for field in (buffer.fields[achieved], buffer.fields[desired])
        ]
        if kinds[0] != kinds[1]:
            raise ValueError(
                f"the goals {achieved!r} and {desired!r} must be alike, not "
                f"{buffer.fields[achieved]} and {buffer.fields[desired]}"
            )
        self._questions: _Questions | None = None
        self._captured: list[_Questions] = []  # graphs go on using them
        self._describe(gamma, n_step, next_keys, offsets, lookahead, False)
        self._draw.computed("relabelled", Output(torch.bool), self._goals.relabelled)
        self._finish()

    def _choose_goals(self) -> None:
        strategies = (self.strategy == name for name in ("final", "future", "random"))
        places = self._draw.reserve(1), self._draw.reserve(8)
        threshold = int(self.ratio * 2**RANDOM_BITS)
        self._goals = self._draw.goals = Goals(threshold, *strategies, 0, *places)  # type: ignore[call-arg]

    def _observe(self, name: str, key: str, view: View, shape: tuple[int, ...]) -> None:
        if key != self.desired:
            return super()._observe(name, key, view, shape)
        # A new goal stands still, so its frame fills a stack.
        delivery, chooser = self._delivery(key), self._goals.relabelled
        goal = _still(self._goals, view.steps * delivery.stack)
        goal = goal._replace(chooser=chooser, chosen=True)
        kept = view._replace(chooser=chooser, chosen=False)
        self._draw.fetch(name, key, kept, delivery, shape, instead=(self.achieved, goal))

    def _check_n_step(self, n_step: int) -> int:
        for questions in self._captured:
            if min(n_step, self._ledger.ring) > questions.steps:
                raise ValueError(
                    f"a CUDA graph holds this sampler's callbacks for {questions.steps} steps, so "
                    f"n_step cannot rise to {n_step}; capture it at the largest n_step"
                )
        return n_step

    def _run(
        self, target: Target, seating: Seating, tensors: list[torch.Tensor], starts: Array | None
    ) -> int | None:
        """Plan twice with the same random numbers: for the callbacks, and with their answers.

        They see every row, so that shapes do not depend on which are relabelled.
        """
        steps, count, questions = min(self._n_step, self._ledger.ring), seating[0], self._questions
        if questions is None or questions.steps < steps:
            questions = self._questions = _Questions(self, steps)
        if self._device.capturing and questions not in self._captured:
            self._captured.append(questions)
        rows = questions.steps * count
        asked = questions.batches.tensors(rows)
        if fault := questions.draw.fill(questions.target, (count, count, 0, 0), asked, starts):
            return fault
        achieved, desired, *rest = questions.batches.finish(asked).values()
        ends = None
        if self.terminated_fn is not None:  # it gets copies of its own, and so may work in place
            ends = self._answer("terminated_fn", self.terminated_fn(*rest[-2:]), rows, 1)
        further = dict(zip(self.reward_keys, rest, strict=False))
        scores: Array = self.reward_fn(achieved, desired, **further)
        scores = self._answer("reward_fn", scores, rows, prod(self.buffer.fields["reward"].shape))
        return self._draw.fill(target, seating, tensors, starts, (scores, ends))

    def _answer(self, name: str, answer: Any, rows: int, width: int) -> Array:
        """A callback's result, which must be `[N]` or `[N, W]`."""
        found = tuple(getattr(answer, "shape", ()))
        if found != (rows, width) and (found, width) != ((rows,), 1):
            expected = [rows] if width == 1 else [rows, width]
            raise ValueError(f"{name} must return a tensor {expected}, not the shape {list(found)}")
        if not (isinstance(answer, torch.Tensor) and inputs.is_ready(answer, self._device)):
            answer = inputs.as_array(name, answer, self._device)
            answer = answer if isinstance(answer, np.ndarray) else answer.to(self._device.place)
        if answer.dtype not in (TORCH_DTYPES if isinstance(answer, np.ndarray) else NUMPY_DTYPES):
            raise TypeError(f"{name} must return real numbers or truth values, not {answer.dtype}")
        return answer


def _still(goals: Goals, count: int) -> View:
    """The goal's step, so many times."""
    return View(goals.goal, count, stride=0)


class _Questions:
    """The draw of the callbacks' arguments, `[steps * B, ...]` with the steps outermost."""

    def __init__(self, sampler: Hindsight, steps: int) -> None:
        self.steps, device = steps, sampler._device
        self.draw = draw = Draw(sampler._starts, sampler._random, spends=False)
        draw.goals = sampler._goals._replace(relabelled=draw.reserve(1), goal=draw.reserve(8))
        later = View(steps=steps, shift=1, bounded=True)
        goals = [(sampler.achieved, later), (sampler.achieved, _still(draw.goals, steps))]
        fetches = goals + [(key, later) for key in sampler.reward_keys]
        for number, (key, view) in enumerate(fetches + goals * (sampler.terminated_fn is not None)):
            draw.fetch(str(number), key, view, None, (steps,), time_major=True)
        self.target = Target(draw.outputs)
        self.batches = Batches(device, {k: o._replace(before=()) for k, o in draw.outputs.items()})
