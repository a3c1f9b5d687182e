"""Favouring new steps."""

import math
from collections.abc import Mapping
from typing import Any

from gpubuf import _arguments as arguments
from gpubuf.selectors.base import KernelSelector
from gpubuf_kernels.select.draws import DrawRecent


class Recent(KernelSelector):
    """Draws with a weight that halves for every `half_life` steps of age in a start's env.

    So a start's probability is in proportion to `2 ** (-age / half_life)`.

    >>> buffer = Buffer({"x": Field()}, capacity=9)
    >>> buffer.extend({"x": [0, 1]}, env=0)
    >>> batch = Windows(buffer, length=1, select=Recent(half_life=0.5), seed=0).sample(2000)
    >>> round(batch["x"].mean().item(), 1)  # four to one
    0.8
    """

    def __init__(self, half_life: float) -> None:
        self._half_life = arguments.real("half_life", half_life, 1e-3)

    @property
    def half_life(self) -> float:
        return self._half_life

    def setup(self) -> None:
        # Ageing scales all of an env's weights alike, so running sums of exp(rate * step) never
        # need to change. They are kept as logarithms.
        self._summed = self._starts.variant(rate=math.log(2) / self._half_life)

    def _follow(self) -> None:
        self._summed.refresh()

    def _struct(self) -> DrawRecent:
        return DrawRecent(self._summed.queue, self._random)

    def state_dict(self) -> dict[str, Any]:
        self.load_state_dict({})
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sums round by their history, so a saved run and its resumption both start them anew."""
        with self._current() as starts:
            self._summed.renumber(starts.ledger.numbers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._half_life:g})"
