"""DreamerV3's online queue."""

from collections.abc import Mapping
from typing import Any

import torch

from gpubuf.selectors.base import KernelSelector
from gpubuf_kernels.select.draws import DrawFresh


class OnlineFirst(KernelSelector):
    """Draws each env's fresh, non-overlapping windows once, oldest first, and then uniformly.

    >>> buffer = Buffer({"x": Field()}, capacity=9)
    >>> buffer.extend({"x": [1, 2, 3, 4]}, env=0)
    >>> Windows(buffer, length=2, select=OnlineFirst()).sample(2)["x"].tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """

    def setup(self) -> None:
        starts = self._starts
        stride = starts.rule.stride
        period = -(-starts.window // stride) * stride
        # Its marks are the tickets of the first windows not yet drawn.
        self._fresh = starts.variant(period=period, anchored=not starts.rule.crosses)

    def _follow(self) -> None:
        self._fresh.refresh()

    def _struct(self) -> DrawFresh:
        return DrawFresh(self._starts.queue, self._fresh.queue, self._random)

    def _forked(self) -> None:
        raise RuntimeError(
            "OnlineFirst cannot draw in workers: each would give the same fresh windows"
        )

    def state_dict(self) -> dict[str, Any]:
        with self._current() as starts:
            fresh, ledger, taken = self._fresh, starts.ledger, self._fresh.queue.mark
            after = fresh.steps_at(taken - ledger.envs) + ledger.envs
            return self._saved_ids(torch.where(taken > fresh.ranges()[0], after, ledger.oldest))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._current() as starts:
            after, queue = self._loaded_ids(state), self._fresh.queue
            assert queue.tickets is not None and queue.decided is not None
            begin, end = self._fresh.ranges()
            marks = queue.tickets[after % starts.ledger.capacity].where(after < queue.decided, end)
            marks = marks.where(after > self._fresh.steps_at(begin), begin)
            queue.mark.copy_(marks.clamp(begin, end))
