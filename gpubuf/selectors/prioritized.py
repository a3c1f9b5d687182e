"""Prioritized experience replay."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf._store.device import Array, Launch
from gpubuf._store.inputs import require_all
from gpubuf.selectors.weighted import Weighted
from gpubuf_kernels.tree.tree import BETA, RAREST, Descend


@eager
class Prioritized(Weighted):
    """Draws in proportion to `priority ** alpha`. New starts get the highest priority so far.

    Batches gain "start_id" [B], for `update`, and the importance weights "weight" [B]::

        p[i]      = max(priority[i], eps) ** alpha / (the sum of that over all starts)
        weight[i] = (p[i] / (the least p in the batch)) ** -beta

    >>> buffer = Buffer({"x": Field()}, capacity=9)
    >>> buffer.extend({"x": [1, 2, 3, 4]}, env=0)
    >>> windows = Windows(buffer, length=2, select=Prioritized(alpha=1, beta=1))
    >>> windows.selector.update(windows.starts(), [1, 2, 4])
    >>> windows.at(windows.starts())["weight"].tolist()
    [1.0, 0.5, 0.25]
    """

    outputs: ClassVar = {"start_id": torch.int64, "weight": torch.float32}

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, *, eps: float = 1e-6) -> None:
        self._alpha = arguments.real("alpha", alpha, 0)
        self._eps = arguments.real("eps", eps, 0)
        if not self._eps**self._alpha > 0:
            raise ValueError(f"eps ** alpha must be positive, and is 0 with eps={eps}")
        self.beta = beta

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = arguments.real("beta", value, 0)
        if "_tree" in vars(self):  # there, the replays of a graph see it
            with self._starts.device.lock, self._starts.device:
                self._tree.settings[BETA].fill_(self._beta)

    def setup(self) -> None:
        super().setup()
        self.beta = self._beta
        self._fused = self._trusted and type(self).describe is Prioritized.describe

    @cached_property
    def _draw_and_weigh(self) -> Launch:
        return self._starts.device.prepare(Descend(self._tree, self._random, weighs=True))

    @cached_property
    def _weigh(self) -> Launch:
        return self._starts.device.prepare(Descend(self._tree, None, weighs=True))

    def _choose(self, count: int, given: Array | None) -> tuple[Array, Sequence[torch.Tensor]]:
        if given is not None or not self._fused:
            return super()._choose(count, given)
        self._follow()
        device = self._starts.device
        ids, weight = device.empty(count), device.empty(count, torch.float32)
        if self._draw_and_weigh(count, ids.data_ptr(), weight.data_ptr()):
            self._starts.refuse_empty()
        return ids, (ids, weight)

    def describe(self, start_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        with self._current() as starts:
            weight = starts.device.empty(len(start_ids), torch.float32)
            starts.device.run(self._weigh, (len(weight),), (start_ids, weight))
            return {"start_id": start_ids.clone(), "weight": weight}

    def _rarest(self) -> torch.Tensor:
        """float64 [1]: the least probability in the latest batch, which set its weights' scale."""
        with self._starts.device.lock, self._starts.device:
            return self._tree.settings[RAREST : RAREST + 1].clone()

    def update(self, start_ids: Any, priorities: Any) -> None:
        """Give starts [B] new priorities [B].

        Ids that are not valid starts are passed over, and the last of a repeated id wins.
        """
        self._assign(start_ids, priorities, "priorities", (True, self._alpha, self._eps))

    def _check_values(self, values: np.ndarray, label: str) -> None:
        if label != "priorities":
            return super()._check_values(values, label)
        with np.errstate(all="ignore"):
            finite = np.isfinite(values + np.maximum(values, self._eps) ** self._alpha)
        require_all(finite & (values >= 0), "priorities must be finite and not negative")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"alpha": self._alpha, "beta": self._beta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["alpha"] != self._alpha:
            raise ValueError(f"the state is for alpha={state['alpha']}, not alpha={self._alpha}")
        super().load_state_dict(state)
        self.beta = state["beta"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(alpha={self._alpha:g}, beta={self._beta:g})"
