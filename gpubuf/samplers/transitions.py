"""Single steps with what followed them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from gpubuf import arguments
from gpubuf.backend import require
from gpubuf.buffer import Buffer
from gpubuf.fields import MEANINGFUL, OUTCOMES, Image, check_scalar
from gpubuf.samplers.base import Plan, Sampler
from gpubuf.samplers.batches import Output
from gpubuf_kernels.arrays import Array
from gpubuf_kernels.twin.returns import Sums, fold
from gpubuf_kernels.types import Rule


class Horizon(NamedTuple):
    """The `n_step` steps from each start on, held at the episode's last stored step: [n, B]."""

    ids: Array
    usable: Array  # whether the step's reward may be summed; None for one step, which always may
    reward: Array  # [n, B, W]
    terminated: Array
    discount: Array  # None unless the buffer stores it


class Transitions(Sampler):
    """Steps `[B, ...]` with `next_<key>`, `reward`, `discount` and `terminated`.

    The target of a value function is `reward + discount * value(next_obs)`.

    Args:
        gamma: the discount for each step.
        n_step: how many rewards are summed, unless the episode or the data ends first.
        next_keys: the fields that get a `next_<key>`. By default, the observations among `keys`.
        lookahead: unless 0, adds `future_<key>` from up to this many steps on, and `future_offset`.
        returns: draws from closed episodes, and adds `mc_return`, `final_<key>`, `final_discount`.
        **common: `keys`, `pixels`, `stride`, `select` and `seed`, as in `Sampler`.
    """

    def __init__(
        self,
        buffer: Buffer,
        *,
        gamma: float,
        n_step: int = 1,
        next_keys: Iterable[str] | None = None,
        lookahead: int = 0,
        returns: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(buffer, **common)
        fields = buffer.fields
        self.gamma = arguments.real("gamma", gamma, 0, 1)
        self.n_step = arguments.integer("n_step", n_step, 1)
        self.lookahead = arguments.integer("lookahead", lookahead, 0)
        self.returns = bool(returns)
        if next_keys is None:
            next_keys = (
                key for key in self.keys if key not in MEANINGFUL and not key.startswith("action/")
            )
        self.next_keys = arguments.names("next_keys", next_keys, fields)
        if missing := [name for name in ("reward", "terminated") if name not in fields]:
            raise ValueError(f"{type(self).__name__} needs the fields {missing}")
        if isinstance(fields["reward"], Image):
            raise ValueError("the field 'reward' must be a Field, not an Image")
        self._outcomes = [name for name in OUTCOMES if name in fields]
        for name in self._outcomes[1:]:
            check_scalar(name, fields[name])
        self._flags_are_floats = fields["terminated"].dtype.is_floating_point

        for key in self.keys:
            if key not in OUTCOMES:
                self._observe(key, key, "now")
        roles = ["next"] + ["future"] * bool(self.lookahead) + ["final"] * self.returns
        for role in roles:
            for key in self.next_keys:
                self._observe(f"{role}_{key}", key, role)
        dtype = torch.float64 if fields["reward"].dtype is torch.float64 else torch.float32
        reward = Output(dtype, fields["reward"].shape)
        # With the reward's rank, `reward + discount * value` cannot broadcast to [B, B].
        discount = Output(dtype, (1,) * len(reward.after))
        self._compute("reward", reward)
        self._compute("discount", discount)
        self._compute("terminated", discount._replace(dtype=torch.bool))
        self._compute("id", Output(torch.int64))
        if self.lookahead:
            self._compute("future_offset", Output(torch.int64))
        if self.returns:
            self._compute("mc_return", reward)
            self._compute("final_discount", discount)
        horizon = min(self.n_step, self._ledger.ring)
        self._offsets = self._backend.state((horizon, 1))
        self._offsets[:, 0] = self._xp.arange(horizon) * buffer.num_envs

        rule = Rule(2, span=2, ends=True, closed_only=self.returns, back=self._history())
        needs = "a closed episode" if self.returns else "the next step of its episode"
        self._begin(rule, 1, needs)

    def _observe(self, name: str, key: str, role: str) -> None:
        self._fetch(name, key, role)

    def _plan(self, starts: Array) -> Plan:
        last = self._ledger.episodes(starts)[1] - self._ledger.envs
        return self._summed(starts, last, self._horizon(starts, last))

    def _horizon(self, starts: Array, last: Array) -> Horizon:
        xp = self._xp
        steps = starts + self._offsets
        ids = steps if len(steps) == 1 else xp.minimum(steps, last)
        reward, terminated, *discount = self.buffer.storage.read(self._outcomes, ids)
        if self._flags_are_floats:
            require(
                xp.isfinite(xp.cast(terminated, torch.float32)),
                "'terminated' holds NaN or infinity",
            )
        terminated = xp.truth(terminated).reshape(ids.shape)
        usable = None
        if len(steps) > 1:
            # An episode's last step has no successor, which only a termination can do without.
            closed = self._ledger.is_closed(last + self._ledger.envs)
            usable = (steps < last) | (terminated & closed & (steps == last))
        factors = discount[0].reshape(ids.shape) if discount else None
        return Horizon(ids, usable, reward.reshape(*ids.shape, -1), terminated, factors)

    def _summed(self, starts: Array, last: Array, horizon: Horizon) -> Plan:
        xp, envs = self._xp, self._ledger.envs
        _, usable, reward, terminated, discount = horizon
        if usable is None:
            factor = xp.full(self.gamma, self.outputs["discount"].dtype)
            if discount is not None:
                factor = self.gamma * xp.cast(discount[0], torch.float64)
            sums = Sums(reward[0], factor, 1, terminated[0])
        else:
            sums = fold(reward, terminated, discount, usable, self.gamma)
        starts = xp.contiguous(starts)
        ids = {"now": starts, "next": xp.minimum(starts + sums.count * envs, last)}
        values = {
            "id": starts,
            "reward": sums.total,
            "discount": xp.where(sums.terminated, 0.0, sums.factor),
            "terminated": sums.terminated,
        }
        if self.lookahead:
            reach = xp.minimum((last - starts) // envs, self.lookahead)
            values["future_offset"] = xp.minimum(1 + self._below(reach), reach)
            ids["future"] = starts + values["future_offset"] * envs
        if self.returns:
            rings = [self.buffer.storage.columns[name].source for name in self._outcomes]
            rings += [None] * (3 - len(rings))
            total, count = self._backend.kernels.returns(*rings, starts, last, envs, self.gamma)
            ids["final"] = xp.minimum(starts + count * envs, last)
            values["mc_return"] = total
            values["final_discount"] = xp.full(self.gamma, torch.float64) ** count
        for name, value in values.items():
            output = self.outputs[name]
            values[name] = xp.cast(value, output.dtype).reshape(len(starts), *output.after)
        return Plan(ids, values)

    def _below(self, limits: Array) -> Array:
        """Random integers in `[0, limit)`, or 0 where the limit is 0."""
        bits = self._backend.kernels.random_bits(self._stream, len(limits))
        return bits % self._xp.maximum(limits, 1)
