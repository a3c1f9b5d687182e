"""Drawing in proportion to a weight that each start holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpubuf._eager import eager
from gpubuf._store import inputs
from gpubuf._store.device import Launch
from gpubuf._store.starts import Follower
from gpubuf.fields import Field
from gpubuf.selectors.base import KernelSelector
from gpubuf_kernels.core.structs import Numbers
from gpubuf_kernels.dtypes import NUMPY_DTYPES, to_numpy
from gpubuf_kernels.tree.tree import FANOUT, FRESH, SETTINGS, Assign, Descend, Tree

WEIGHT = Field((), torch.float64)


@eager
class Weighted(KernelSelector):
    """Draws each start in proportion to its weight, which is 1 until `set_weights` changes it.

    A draw and a change each cost O(batch × log capacity), and never wait for a device.

    >>> buffer = Buffer({"x": Field()}, capacity=9)
    >>> buffer.extend({"x": [1, 2, 3, 4]}, env=0)
    >>> windows = Windows(buffer, length=2, select=Weighted())
    >>> windows.selector.set_weights(windows.starts()[:1], [5])
    >>> windows.selector.weights(windows.starts()).tolist()
    [5.0, 1.0, 1.0]
    """

    def setup(self) -> None:
        device, ledger = self._starts.device, self._starts.ledger
        levels, size = [0], ledger.capacity
        while size > 1 or len(levels) == 1:
            size = -(-size // FANOUT)
            levels.append(levels[-1] + size * FANOUT)
        nodes, settings = (device.state(size, torch.float64) for size in (levels[-1] + 1, SETTINGS))
        settings[FRESH] = 1
        seen = device.state(ledger.envs)
        self._tree = Tree(
            self._starts.queue, nodes, device.constant(levels), len(levels) - 1, seen, settings
        )
        self._follower = Follower(ledger, self._tree, self._starts.follower)
        self._assigns: dict[Any, Launch] = {}  # by the values' dtype, and what they mean
        self._start_over()

    def _start_over(self) -> None:
        """Take the tree for empty, so that all starts are new to it."""
        starts = self._starts
        begin = starts.ledger.oldest if starts.queue.ids is None else starts.ranges()[0]
        self._tree.begin.copy_(begin)
        starts.queue.mark.copy_(begin)
        self._follower.forget()

    def _follow(self) -> None:
        self._follower.catch_up()

    def _struct(self) -> Descend:
        return Descend(self._tree, self._random, weighs=False)

    def weights(self, start_ids: torch.Tensor) -> torch.Tensor:
        """The float64 weights of starts. Ids that are not valid starts weigh 0."""
        with self._current() as starts:
            tickets = starts.tickets(inputs.check_ids("start_ids", start_ids, starts.device))
            return self._tree.nodes[tickets % starts.ledger.capacity].where(tickets >= 0, 0)

    def set_weights(self, start_ids: Any, weights: Any) -> None:
        """Give starts [n] positive weights [n].

        Ids that are not valid starts are passed over, and the last of a repeated id wins.
        """
        self._assign(start_ids, weights, "weights", ())

    def _assign(self, start_ids: Any, values: Any, label: str, meaning: tuple[Any, ...]) -> None:
        """`meaning` is the last members of `Assign`."""
        starts, device = self._starts, self._starts.device
        ids = inputs.check_ids("start_ids", start_ids, device)
        if ids.ndim != 1:
            raise ValueError(f"start_ids must have the shape [B], not {list(ids.shape)}")
        direct = isinstance(values, torch.Tensor) and values.dtype in NUMPY_DTYPES
        if not (direct and values.shape == ids.shape and inputs.is_ready(values, device)):
            values = inputs.check(label, values, WEIGHT, tuple(ids.shape), device)
        if isinstance(values, np.ndarray) and not device.on_host:
            self._check_values(values, label)  # the kernel's own check would end the process
        if not (count := ids.shape[0]):
            return
        key = torch.float64 if isinstance(values, np.ndarray) else values.dtype, meaning
        with device.lock, device:
            device.note_change()
            starts.refresh()
            self._follow()
            if key not in self._assigns:
                struct = Assign(self._tree, Numbers(None, key[0]), *meaning)
                self._assigns[key] = device.prepare(struct)
            if device.run(self._assigns[key], (count,), (ids, values)):
                values = inputs.check(label, values, WEIGHT, (count,), device)
                self._check_values(to_numpy(values), label)

    def _check_values(self, values: np.ndarray, label: str) -> None:
        inputs.require_all(
            np.isfinite(values) & (values > 0), "weights must be finite and positive"
        )

    def state_dict(self) -> dict[str, Any]:
        with self._current() as starts:
            tickets, capacity = starts.all_tickets(), starts.ledger.capacity
            return self._saved_ids(starts.steps_at(tickets)) | {
                "weights": self._tree.nodes[tickets % capacity].cpu(),
                "fresh": self._tree.settings[FRESH : FRESH + 1].to("cpu", copy=True),
                # Draws depend on which leaf each start has, and so on the tickets.
                "tickets": (starts.ranges()[0] % capacity).cpu(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._current() as starts:
            ledger, ids = starts.ledger, self._loaded_ids(state)
            self._check_starts(ids, state["heads"].to(self.device) + ledger.origin)
            starts.renumber(state["tickets"])
            self._tree.nodes.zero_()
            self._tree.settings[FRESH] = state["fresh"].item()
            self._start_over()
            self._assign(ledger.public(ids), state["weights"].to(self.device), "weights", ())

    def _check_starts(self, saved: torch.Tensor, heads: torch.Tensor) -> None:
        """Where our starts and the saved ones overlap in time, they must be the same."""
        starts, envs = self._starts, self._starts.ledger.envs
        ours = starts.steps_at(starts.all_tickets())
        low, high = torch.zeros_like(heads), heads.clone()
        # Plain windows end at a fixed distance from the head; others also wait for episodes to end.
        exact = starts.rule.crosses and bool((heads == starts.ledger.head).all())
        for ids in (saved, ours):
            low = low.maximum(heads.scatter_reduce(0, ids % envs, ids, "amin"))
            if not exact:
                newest = torch.zeros_like(heads).scatter_reduce(0, ids % envs, ids, "amax")
                high = high.minimum(newest)
        shared = [
            ids[(ids >= low[ids % envs]) & (ids <= high[ids % envs])].sort().values
            for ids in (saved, ours)
        ]
        if not torch.equal(*shared):
            raise ValueError(
                "the state is for other starts: it needs a sampler with the same options, "
                "over the same steps"
            )
