"""Drawing in proportion to a weight that each start holds."""

from collections.abc import Mapping
from typing import Any

import torch

from gpubuf import inputs
from gpubuf.backend import require
from gpubuf.fields import Field
from gpubuf.ledger import last_occurrences
from gpubuf.selectors.base import Selector
from gpubuf_kernels.arrays import Array, arrays_of, to_tensor
from gpubuf_kernels.types import FANOUT, Tree

WEIGHT = Field((), torch.float64)


class Weighted(Selector):
    """Draws each start in proportion to its weight, which is 1 until `set_weights` changes it.

    A draw and a change each cost O(batch × log capacity), and never wait for a device.
    """

    def setup(self) -> None:
        backend, ledger = self._starts.backend, self._starts.ledger
        levels, size = [0], ledger.capacity
        while size > 1 or len(levels) == 1:
            size = -(-size // FANOUT)
            levels.append(levels[-1] + size * FANOUT)
        nodes = backend.state(levels[-1] + 1, torch.float64)
        self._tree = Tree(nodes, tuple(levels), ledger.capacity)
        self._seen = backend.state((2, ledger.envs))
        self._fresh = backend.state(1, torch.float64)  # the weight of new starts
        self._fresh += 1
        self._version = -1

    def _follow(self) -> None:
        """Weigh the starts that have become valid, and drop those that are gone."""
        starts = self._starts
        starts.refresh()
        if self._version == -1:
            starts.backend.refuse_capture(
                "its first call resets the weights, so sample once beforehand"
            )
            self._seen[:] = starts.begin
        if self._version != starts.ledger.version or starts.backend.graphed:
            follow = starts.backend.kernels.tree_follow
            follow(self._tree, self._seen, starts.begin, starts.end, self._fresh)
            self._version = starts.ledger.version

    def draw(self, count: int) -> torch.Tensor:
        starts, depth = self._starts, len(self._tree.levels) - 1
        self._follow()
        bits = self._bits(depth * count).reshape(depth, count)
        leaves = starts.backend.kernels.tree_draw(self._tree, bits)
        if starts.queue is not None:
            return to_tensor(starts.ids(leaves))
        oldest = starts.begin[leaves % starts.ledger.envs]
        return to_tensor(oldest + (leaves - oldest) % self._tree.capacity)

    def weights(self, start_ids: torch.Tensor) -> torch.Tensor:
        """The float64 weights of valid starts."""
        backend = self._starts.backend
        with backend.guard():
            self._follow()
            return to_tensor(self._tree.nodes[self._leaves(backend.xp.asarray(start_ids))])

    def set_weights(self, start_ids: Any, weights: Any) -> None:
        """Give starts [n] positive weights [n].

        Ids that are not valid starts are passed over, and the last of a repeated id wins.
        """
        ids, values = self._check(start_ids, weights, "weights")
        xp = arrays_of(values)
        require(xp.isfinite(values) & (values > 0), "weights must be finite and positive")
        self._assign(ids, values)

    def _check(self, start_ids: Any, values: Any, label: str) -> tuple[Array, Array]:
        backend = self._starts.backend
        ids = inputs.check_ids("start_ids", start_ids, backend)
        if ids.ndim != 1:
            raise ValueError(f"start_ids must have the shape [B], not {list(ids.shape)}")
        return ids, inputs.check(label, values, WEIGHT, (len(ids),), backend)

    def _assign(self, ids: Array, weights: Array, raises_fresh: bool = False) -> None:
        starts, backend = self._starts, self._starts.backend
        if not len(ids):
            return
        with backend.guard():
            self._follow()
            ids, weights = backend.upload({"start_ids": ids, "weights": weights}).values()
            kept = starts.contains(ids) & last_occurrences(ids)
            backend.kernels.tree_set(self._tree, self._leaves(ids), weights, kept)
            if raises_fresh:
                self._fresh[:] = backend.xp.maximum(self._fresh, (weights * kept).max())

    def _leaves(self, ids: Array) -> Array:
        return self._starts.tickets(ids) % self._tree.capacity

    def state_dict(self) -> dict[str, Any]:
        with self._starts.backend.guard():
            self._follow()
            ids = self._starts.all()
            return self._saved_ids(ids) | {
                "weights": self._saved(self._tree.nodes[self._leaves(ids)]),
                "fresh": self._saved(self._fresh),
                # Draws depend on which leaf each start has, and so on the tickets.
                "tickets": self._saved(self._starts.begin % self._tree.capacity),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        starts, xp = self._starts, self._starts.backend.xp
        with starts.backend.guard():
            ids = self._loaded_ids(state)
            starts.renumber(xp.asarray(state["tickets"]))
            self._tree.nodes[:] = 0
            self._fresh[:] = xp.asarray(state["fresh"])
            self._version = -1
            self._follow()
            weights = xp.asarray(state["weights"])
            set_leaves = starts.backend.kernels.tree_set
            set_leaves(self._tree, self._leaves(ids), weights, starts.contains(ids))
