"""Prioritized experience replay."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from gpubuf import arguments
from gpubuf.backend import require
from gpubuf.ledger import RANGE_BITS
from gpubuf.selectors.weighted import Weighted
from gpubuf_kernels.arrays import Array, arrays_of, to_tensor


class Prioritized(Weighted):
    """Draws in proportion to `priority ** alpha`. New starts get the highest priority so far.

    Batches gain "start_id" [B], for `update`, and "weight" [B]: `(N * p) ** -beta` over the
    batch's largest. Priorities are floored at `eps`.
    """

    outputs: ClassVar = {"start_id": torch.int64, "weight": torch.float32}

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, *, eps: float = 1e-6) -> None:
        self._alpha = arguments.real("alpha", alpha, 0)
        self.eps = arguments.real("eps", eps, 0)
        if not self.eps**self._alpha > 0:
            raise ValueError(f"eps ** alpha must be positive, and is 0 with eps={eps}")
        self._exponent: Array = None  # beta where replays of a graph can see it
        self.beta = beta

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = arguments.real("beta", value, 0)
        if self._exponent is not None:
            with self._starts.backend.guard():
                self._exponent[:] = self._beta

    def setup(self) -> None:
        super().setup()
        self._exponent = self._starts.backend.state(1, torch.float64)
        self._rarest = self._starts.backend.state(1, torch.float64)
        self.beta = self._beta

    def describe(self, start_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        xp = self._starts.backend.xp
        ids = xp.asarray(start_ids)
        self._follow()
        masses = self._tree.nodes[self._leaves(ids)]
        least = masses.min()
        self._rarest[:] = least / self._tree.nodes[-1]
        weight = xp.cast((least / masses) ** self._exponent, torch.float32)
        return {"start_id": to_tensor(xp.copy(ids)), "weight": to_tensor(weight)}

    def rarest(self) -> torch.Tensor:
        """float64 [1]: the least probability in the latest batch, which set its weights' scale."""
        with self._starts.backend.guard():
            return to_tensor(self._rarest).clone()

    def owns(self, start_ids: torch.Tensor) -> torch.Tensor:
        """Which ids come from this selector's buffer, dead or alive."""
        origin = self._starts.ledger.origin
        return (start_ids >= origin) & (start_ids - origin < 1 << (RANGE_BITS - 1))

    def update(self, start_ids: Any, priorities: Any) -> None:
        """Give starts [B] new priorities [B].

        Ids that are not valid starts are passed over, and the last of a repeated id wins.
        """
        ids, values = self._check(start_ids, priorities, "priorities")
        xp = arrays_of(values)
        weights = xp.maximum(values, self.eps) ** self._alpha
        valid = xp.isfinite(values + weights) & (values >= 0)
        require(valid, "priorities must be finite and not negative")
        self._assign(ids, weights, raises_fresh=True)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"alpha": self._alpha, "beta": self._beta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["alpha"] != self._alpha:
            raise ValueError(f"the state is for alpha={state['alpha']}, not alpha={self._alpha}")
        super().load_state_dict(state)
        self.beta = state["beta"]
