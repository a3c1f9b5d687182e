"""Single steps with what followed them."""

from collections.abc import Iterable, Mapping
from math import prod
from types import MappingProxyType
from typing import Any

import torch

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf._store.batches import Output
from gpubuf.buffer import Buffer
from gpubuf.fields import MEANINGFUL, OUTCOMES, Image, check_scalar, is_result
from gpubuf.samplers.base import DEFAULT_PIXELS, PixelForms, Sampler
from gpubuf.samplers.offsets import Offsets, check_offsets
from gpubuf.samplers.options import constructor
from gpubuf.selectors import Selector
from gpubuf_kernels.core.structs import Numbers
from gpubuf_kernels.ledger.queue import Rule
from gpubuf_kernels.plan.plan import GAMMA, N_STEP, Sums, View


@eager
class Transitions(Sampler):
    """Steps `[B, ...]` with `next_<key>`, `reward`, `discount` and `terminated`.

    From step t, k rewards are summed: `n_step`, or fewer at a termination, at the episode's last
    observation and at the newest step. With the stored discounts d, which are 1 if there are none::

        reward     = sum(r[t + i] * prod(gamma * d[t + j] for j in range(i)) for i in range(k))
        discount   = 0 if terminated else prod(gamma * d[t + j] for j in range(k))
        next_<key> = key[t + k]

    So the target of a value function is `reward + discount * value(next_obs)`.

    >>> flag = Field((), torch.bool)
    >>> buffer = Buffer({"x": Field(), "reward": Field(), "terminated": flag, "is_last": flag}, 9)
    >>> steps = {"x": [0, 1, 2], "reward": [1, 2, 0], "terminated": [0, 0, 0]}
    >>> buffer.extend(steps, env=0, episode=True)
    >>> transitions = Transitions(buffer, gamma=0.5, n_step=2)
    >>> batch = transitions.at(transitions.starts())
    >>> [batch[key].tolist() for key in ("x", "next_x", "reward", "discount")]
    [[0.0, 1.0], [2.0, 2.0], [2.0, 2.0], [0.25, 0.5]]

    Args:
        gamma: the discount for each step. It can be set at any time, and so can `n_step`.
        n_step: the most rewards to sum.
        next_keys: the fields that get a `next_<key>`. By default, the observations among `keys`.
        offsets: fields to deliver as `Clips` does, with "edge" and a `<key>_mask`.
        lookahead: unless 0, adds `future_<key>` from up to this many steps on, and `future_offset`.
        returns: draws from closed episodes, and adds `mc_return`, `final_<key>`, `final_discount`.
        keys, pixels, stride, select, subset, seed: as for every `Sampler`.
    """

    _SETTABLE = frozenset({"gamma", "n_step"})

    @constructor
    def __init__(
        self,
        buffer: Buffer,
        *,
        gamma: float,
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
        super().__init__(buffer, keys, pixels, stride, select, subset, seed)
        self._describe(gamma, n_step, next_keys, offsets, lookahead, returns)
        self._finish()

    def _describe(
        self,
        gamma: float,
        n_step: int,
        next_keys: Iterable[str] | None,
        offsets: Mapping[str, Any] | None,
        lookahead: int,
        returns: bool,
    ) -> None:
        fields = self.buffer.fields
        with self._device.lock, self._device:
            self._settings = self._device.state(2, torch.float64)
        self.gamma, self.n_step = gamma, n_step
        self._initial = {"gamma": self.gamma, "n_step": self.n_step}
        self.lookahead = arguments.integer("lookahead", lookahead, 0)
        self.returns, self.offsets = bool(returns), offsets and MappingProxyType(dict(offsets))
        if next_keys is None:
            next_keys = (key for key in self.keys if key not in MEANINGFUL and not is_result(key))
        self.next_keys = arguments.names("next_keys", next_keys, fields)
        if missing := [name for name in ("reward", "terminated") if name not in fields]:
            raise ValueError(f"the buffer needs the fields {missing}")
        if isinstance(fields["reward"], Image):
            raise ValueError("the field 'reward' must be a Field, not an Image")
        for name in fields.keys() & {"terminated", "discount"}:
            check_scalar(name, fields[name])
        chunks = check_offsets({} if offsets is None else offsets, self._storage, "edge")
        if summed := [key for key in chunks if key in OUTCOMES]:
            raise ValueError(
                f"offsets cannot name {summed}, which are sums here; Clips gives them step by step"
            )

        now = {key: Offsets() for key in self.keys if key not in OUTCOMES} | chunks
        back = max(self._history(self.next_keys), self._reach_back(now))
        rule = Rule(2, span=2, ends=True, closed_only=self.returns, back=back)
        needs = "a closed episode" if self.returns else "the next step of its episode"
        draw = self._begin(rule, 1, needs)
        self._choose_goals()
        anchors = {"next": True, "future": self.lookahead, "final": self.returns}
        anchors = {role: draw.reserve(8) for role, wanted in anchors.items() if wanted}
        for key, (view, shape, _, _) in now.items():
            self._observe(key, key, view, shape)
        for key, (view, shape, _, _) in chunks.items():
            draw.show(f"{key}_mask", view._replace(mask=True), shape)
        for role, anchor in anchors.items():
            for key in self.next_keys:
                self._observe(f"{role}_{key}", key, View(anchor), ())
        draw.sums = self._sums(anchors)
        draw.show("id", View())

    def _choose_goals(self) -> None:
        """Where `Hindsight` does."""

    def _observe(self, name: str, key: str, view: View, shape: tuple[int, ...]) -> None:
        self._draw.fetch(name, key, view, self._delivery(key), shape)

    def _sums(self, anchors: Mapping[str, int]) -> Sums:
        draw, rings = self._draw, self._storage.rings
        stored = rings["reward"].field
        dtype = torch.float64 if stored.dtype is torch.float64 else torch.float32
        reward = Output(dtype, stored.shape)
        # With the reward's rank, `reward + discount * value` cannot broadcast to [B, B].
        discount = Output(dtype, (1,) * len(stored.shape))
        factors = Numbers(None, dtype)
        if ring := rings.get("discount"):
            factors = Numbers(ring.rows, ring.field.dtype)
        steps = Output(torch.int64)
        return Sums(
            settings=self._settings,
            reward=Numbers(rings["reward"].rows, stored.dtype),
            width=prod(stored.shape),
            discount=factors,
            dtype=dtype,
            lookahead=min(self.lookahead, self._ledger.ring),
            number=0,
            total=draw.computed("reward", reward),
            factor=draw.computed("discount", discount),
            terminated=draw.computed("terminated", discount._replace(dtype=torch.bool)),
            next=anchors["next"],
            future=anchors.get("future", -1),
            future_offset=draw.computed("future_offset", steps) if self.lookahead else -1,
            final=anchors.get("final", -1),
            final_total=draw.computed("mc_return", reward) if self.returns else -1,
            final_factor=draw.computed("final_discount", discount) if self.returns else -1,
        )

    def _set(self, setting: int, value: float) -> None:
        """On the device, where the replays of a graph see it."""
        with self._device.lock, self._device:
            self._settings[setting].fill_(value)

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = arguments.real("gamma", value, 0, 1)
        self._set(GAMMA, self._gamma)

    @property
    def n_step(self) -> int:
        return self._n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._n_step = self._check_n_step(arguments.integer("n_step", value, 1))
        self._set(N_STEP, min(self._n_step, self._ledger.ring))

    def _check_n_step(self, n_step: int) -> int:
        return n_step

    def state_dict(self) -> dict[str, Any]:
        """As for every sampler, and `gamma` and `n_step` if they have been set to other values."""
        now = {name: getattr(self, name) for name in self._initial}
        return super().state_dict() | {k: v for k, v in now.items() if v != self._initial[k]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for name, initial in self._initial.items():
            setattr(self, name, state.get(name, initial))
