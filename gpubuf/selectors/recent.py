"""Favouring new steps."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from gpubuf import arguments
from gpubuf.backend import require
from gpubuf.selectors.base import Selector
from gpubuf_kernels.arrays import Array, to_tensor


class Recent(Selector):
    """Draws with a weight that halves for every `half_life` steps of age in a start's env."""

    def __init__(self, half_life: float) -> None:
        self._rate = math.log(2) / arguments.real("half_life", half_life, 1e-3)
        self.half_life = half_life

    def setup(self) -> None:
        # Ageing scales all of an env's weights alike, so running sums of exp(rate * step) never
        # need to change. They are kept as logarithms.
        self._summed = self._starts.variant(rate=self._rate)

    def draw(self, count: int) -> torch.Tensor:
        summed, ledger, backend = self._summed, self._starts.ledger, self._starts.backend
        xp, envs = backend.xp, ledger.envs
        summed.refresh()
        assert summed.queue is not None
        mass, oldest, newest = summed.queue.mass, summed.begin, summed.end - envs
        stocked = oldest <= newest
        require(stocked.any(), "there is nothing to draw")

        total = mass[newest % ledger.capacity]
        # The share of each env's sum that is alive: what follows its oldest start, and that start.
        through_oldest = xp.where(stocked, mass[oldest % ledger.capacity] - total, 0.0)
        oldest_alone = xp.where(stocked, self._exponent(summed.ids(oldest)) - total, 0.0)
        alive = 1 - xp.exp(through_oldest) + xp.exp(oldest_alone)
        shares = xp.where(stocked, total + xp.log(alive) - self._exponent(ledger.head), -math.inf)
        # Integer sums are exact on any device, so an env without starts is never chosen.
        through = xp.cast(xp.exp(shares - shares.max()) * (2.0**48 / envs), torch.int64).cumsum(0)
        env = xp.search(through, xp.cast(self._fractions(count) * through[-1], torch.int64))
        targets = total[env] + xp.log(1 - self._fractions(count) * alive[env])
        tickets = backend.kernels.bisect(mass, oldest[env], newest[env], targets, envs)
        return to_tensor(summed.ids(tickets))

    def _exponent(self, ids: Array) -> Array:
        ledger = self._starts.ledger
        steps = (ids - ledger.origin) // ledger.envs
        return self._starts.backend.xp.cast(steps, torch.float64) * self._rate

    def state_dict(self) -> dict[str, Any]:
        self._resum()
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resum()

    def _resum(self) -> None:
        """Sums round by their history, so a saved run and its resumption both start them anew."""
        self._summed.renumber(self._starts.backend.xp.arange(self._starts.ledger.envs))
