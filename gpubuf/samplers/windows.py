"""Runs of consecutive steps."""

from collections.abc import Iterable
from typing import Any, Literal

import torch

from gpubuf import arguments
from gpubuf.buffer import Buffer
from gpubuf.samplers.base import Plan, Sampler
from gpubuf.samplers.batches import Output
from gpubuf_kernels.arrays import Array
from gpubuf_kernels.types import Rule


class Windows(Sampler):
    """Windows of `length` consecutive steps of one env: `[B, T, ...]`.

    Args:
        episodes: "cross" ignores boundaries, and "within" keeps clear of them. "pad" also starts
            at the later steps of closed episodes, and "whole" only at the first step of those that
            are alive in full; both deliver zeros after the episode's end, and a bool "mask".
        lag: fields delivered one step late, and zero on an episode's first step.
        first_only: fields fetched for the window's first step alone, as `[B, ...]`.
        time_major: deliver `[T, B, ...]`.
        **common: `keys`, `pixels`, `stride`, `select` and `seed`, as in `Sampler`.
    """

    def __init__(
        self,
        buffer: Buffer,
        length: int,
        *,
        episodes: Literal["cross", "within", "pad", "whole"] = "cross",
        lag: Iterable[str] = (),
        first_only: Iterable[str] = (),
        time_major: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(buffer, **common)
        self.length = length = arguments.integer("length", length, 1)
        self.episodes = arguments.choice("episodes", episodes, ("cross", "within", "pad", "whole"))
        self.time_major = bool(time_major)
        lag = arguments.names("lag", lag, buffer.fields)
        first_only = arguments.names("first_only", first_only, buffer.fields)
        self._padded = episodes in ("pad", "whole")
        if length > self._ledger.ring and not self._padded:
            raise ValueError(
                f"length={length} can never be drawn: each env's ring holds {self._ledger.ring} "
                f"steps (capacity={buffer.capacity}, num_envs={buffer.num_envs})"
            )

        time = {"outer": length} if time_major else {"inner": length}
        for key in dict.fromkeys(self.keys + first_only):
            if key in first_only:
                self._fetch(key, key, "before" if key in lag else "first", padded=key in lag)
            else:
                role = "lagged" if key in lag else "window"
                self._fetch(key, key, role, padded=self._padded or key in lag, **time)
        self._compute("id", Output(torch.int64), **time)
        if self._padded:
            self._compute("mask", Output(torch.bool), **time)
        self._roles = {fetch.role for fetch in self._fetches}
        self._offsets = self._backend.state((length, 1) if time_major else (1, length))
        self._offsets.reshape(-1)[:] = self._xp.arange(length) * buffer.num_envs

        rule, needs = {
            "cross": (Rule(length, crosses=True), f"{length} consecutive steps of one env"),
            "within": (Rule(length, span=length), f"{length} consecutive steps of one episode"),
            "pad": (Rule(length), f"{length} steps of one episode, or a closed episode"),
            "whole": (Rule(closed_only=True, firsts_only=True), "a closed episode, alive in full"),
        }[episodes]
        lagged = 1 + max(self._history("lagged"), self._history("before")) if lag else 0
        self._begin(rule._replace(back=max(self._history(), lagged)), length, needs)
        self._plain = self._starts.queue is None and self.selector is None

    def _draw(self, count: int) -> Plan:
        if not self._plain:
            return super()._draw(count)
        # The commonest draw takes one launch, straight from the cursors.
        cursors = self._ledger.oldest, self._ledger.head
        uniform = self._backend.kernels.uniform
        return self._around(uniform(self._stream, *cursors, count, self.length, self.time_major))

    def _plan(self, starts: Array) -> Plan:
        starts = starts[None] if self.time_major else starts[:, None]
        ids = starts + self._offsets
        if not self._padded:
            return self._around(ids)
        mask = ids < self._ledger.episodes(starts)[1]
        plan = self._around(self._xp.where(mask, ids, -1))
        plan.values["mask"] = mask
        return plan

    def _around(self, window: Array) -> Plan:
        """The ids of every role, from those of the window."""
        ids = {"window": window}
        if "lagged" in self._roles:
            ids["lagged"] = self._previous(window)
        if "first" in self._roles or "before" in self._roles:
            ids["first"] = self._xp.contiguous(window[0] if self.time_major else window[:, 0])
        if "before" in self._roles:
            ids["before"] = self._previous(ids["first"])
        return Plan(ids, {"id": window})

    def _previous(self, ids: Array) -> Array:
        return self._xp.where(ids > self._ledger.episodes(ids)[0], ids - self._ledger.envs, -1)
