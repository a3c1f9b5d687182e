"""Transitions whose goals are replaced by what was really achieved."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from gpubuf import arguments, inputs
from gpubuf.buffer import Buffer
from gpubuf.fields import Image
from gpubuf.samplers.base import Plan
from gpubuf.samplers.batches import Output
from gpubuf.samplers.transitions import Horizon, Transitions
from gpubuf_kernels.arrays import Array, to_tensor
from gpubuf_kernels.types import RANDOM_BITS

STRATEGIES = ("future", "final", "episode", "random")


class Hindsight(Transitions):
    """Transitions in which a share of the rows get another step's achieved goal as their goal.

    Args:
        reward_fn: `(achieved, desired, **reward_keys)`, tensors `[N, ...]` as they were added, to
            rewards `[N]`. The achieved goal is the one after the step.
        strategy: the goal comes from any later step of the episode ("future"), its last stored
            step ("final"), any live step of it ("episode"), or any live step at all ("random").
        ratio: the probability that a row is relabelled.
        terminated_fn: `(achieved, desired)` to bool `[N]`; replaces the flag in relabelled rows.
        reward_keys: further fields of the later step, passed to `reward_fn` by keyword.
        achieved, desired: the names of the goal fields.
        **options: as in `Transitions`, except `returns`.
    """

    def __init__(
        self,
        buffer: Buffer,
        reward_fn: Callable[..., torch.Tensor],
        *,
        strategy: Literal["future", "final", "episode", "random"] = "future",
        ratio: float = 0.8,
        terminated_fn: Callable[..., torch.Tensor] | None = None,
        reward_keys: Iterable[str] = (),
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        **options: Any,
    ) -> None:
        if not callable(reward_fn) or not (terminated_fn is None or callable(terminated_fn)):
            raise TypeError("reward_fn and terminated_fn must be functions of (achieved, desired)")
        if options.get("returns"):
            raise ValueError("Hindsight cannot give returns: stored ones are for the original goal")
        self.reward_fn, self.terminated_fn = reward_fn, terminated_fn
        self.strategy = arguments.choice("strategy", strategy, STRATEGIES)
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
        self._goal_outputs: dict[str, str] = {}  # the outputs that show the goal, and their roles
        super().__init__(buffer, **options)

    def _observe(self, name: str, key: str, role: str) -> None:
        if key != self.desired:
            return super()._observe(name, key, role)
        self._compute(name, self._delivery(key)[1])
        self._goal_outputs[name] = role

    def _history(self, role: str | None = None) -> int:
        goals = self._delivery(self.desired)[0].stack - 1 if self._goal_outputs else 0
        return max(super()._history(role), goals)

    def _begin(self, *args: Any) -> None:
        self._compute("relabelled", Output(torch.bool))
        self._goal_form, self._goal_output = self._delivery(self.desired)
        super()._begin(*args)

    def _plan(self, starts: Array) -> Plan:
        xp = self._xp
        first, end = self._ledger.episodes(starts)
        last = end - self._ledger.envs
        bits = self._backend.kernels.random_bits(self._stream, len(starts))
        relabelled = bits < int(self.ratio * 2**RANDOM_BITS)
        goals = xp.contiguous(self._goal_steps(starts, first, last))
        (new,) = self.buffer.storage.read([self.achieved], goals)
        horizon = self._rescored(self._horizon(starts, last), last, new, relabelled)
        plan = self._summed(starts, last, horizon)
        plan.values["relabelled"] = relabelled
        if self._goal_outputs:
            if self._goal_form.channels:
                new = self._goal(self.achieved, goals, moving=False)
            chosen = relabelled.reshape(-1, *[1] * (new.ndim - 1))
            for name, role in self._goal_outputs.items():
                stored = self._goal(self.desired, plan.ids[role], moving=True)
                plan.values[name] = xp.where(chosen, new, stored)
        return plan

    def _goal_steps(self, starts: Array, first: Array, last: Array) -> Array:
        xp, ledger = self._xp, self._ledger
        if self.strategy == "final":
            return last
        if self.strategy == "random":
            uniform = self._backend.kernels.uniform
            return uniform(self._stream, ledger.oldest, ledger.head, len(starts))[:, 0]
        if self.strategy == "future":
            low = starts + ledger.envs
        else:
            low = xp.maximum(first, ledger.oldest[starts % ledger.envs])
        return last - self._below((last - low) // ledger.envs + 1) * ledger.envs

    def _rescored(self, horizon: Horizon, last: Array, goals: Array, relabelled: Array) -> Horizon:
        """Callbacks see every row, so that shapes do not depend on which are relabelled."""
        xp, storage = self._xp, self.buffer.storage
        after = xp.minimum(horizon.ids + self._ledger.envs, last).reshape(-1)
        achieved, *others = map(to_tensor, storage.read((self.achieved, *self.reward_keys), after))
        desired = to_tensor(xp.concatenate([goals] * len(horizon.ids)))

        terminated = horizon.terminated
        if self.terminated_fn is not None:
            ends = self.terminated_fn(achieved.clone(), desired.clone())  # it may work in place
            ends = xp.truth(self._answer("terminated_fn", ends, (*terminated.shape, 1)))
            terminated = xp.where(relabelled, ends[..., 0], terminated)
        further = dict(zip(self.reward_keys, others, strict=True))
        scores = self.reward_fn(achieved, desired, **further)
        reward = xp.where(
            relabelled[:, None],
            xp.cast(self._answer("reward_fn", scores, horizon.reward.shape), torch.float64),
            xp.cast(horizon.reward, torch.float64),
        )
        return horizon._replace(reward=reward, terminated=terminated)

    def _answer(self, name: str, answer: Any, shape: tuple[int, ...]) -> Array:
        """A callback's result `[N]` or `[N, W]`, reshaped to `[n, B, W]`."""
        rows, width = shape[0] * shape[1], shape[2]
        found = tuple(getattr(answer, "shape", ()))
        if found != (rows, width) and (found, width) != ((rows,), 1):
            expected = [rows] if width == 1 else [rows, width]
            raise ValueError(f"{name} must return a tensor {expected}, not the shape {list(found)}")
        return self._xp.asarray(inputs.as_array(name, answer)).reshape(shape)

    def _goal(self, key: str, ids: Array, moving: bool) -> Array:
        """A goal field as it is delivered. A new goal stands still, so its frame fills a stack."""
        form, output = self._goal_form, self._goal_output
        out = self._xp.empty((len(ids), *output.after), output.dtype)
        if form.stack > 1:
            ids = self._stack_ids(ids) if moving else ids[:, None] + self._xp.zeros(form.stack)
        self._backend.kernels.gather([self.buffer.storage.columns[key].read(ids, out, form)])
        return out
