"""DreamerV3's online queue."""

from collections.abc import Mapping
from typing import Any

import torch

from gpubuf.selectors.base import Selector
from gpubuf_kernels.arrays import to_tensor

NOTHING = (1 << 63) - 1


class OnlineFirst(Selector):
    """Draws each env's fresh, non-overlapping windows once, oldest first, and then uniformly."""

    def setup(self) -> None:
        starts = self._starts
        stride = starts.rule.stride
        period = -(-starts.window // stride) * stride
        self._fresh = starts.variant(period=period, anchored=not starts.rule.crosses)
        self._taken = starts.backend.state(starts.ledger.envs)  # tickets: the first not yet drawn

    def draw(self, count: int) -> torch.Tensor:
        fresh, backend, ledger = self._fresh, self._starts.backend, self._starts.ledger
        xp = backend.xp
        fresh.refresh()
        drawn = xp.contiguous(self._starts.uniform(self._stream, count))
        taken = xp.maximum(self._taken, fresh.begin)
        depth = min(count, ledger.ring)
        if backend.on_host:
            depth = min(depth, xp.extremes(fresh.end - taken)[1] // ledger.envs)
        if depth:
            tickets = taken + xp.arange(0, depth * ledger.envs, ledger.envs)[:, None]
            waiting = tickets < fresh.end
            candidates = xp.where(waiting, fresh.ids(tickets), NOTHING)
            oldest = xp.smallest(candidates.reshape(-1), min(count, depth * ledger.envs))
            drawn[: len(oldest)] = xp.where(oldest < NOTHING, oldest, drawn[: len(oldest)])
            self._taken[:] = taken + (waiting & (candidates <= oldest[-1])).sum(0) * ledger.envs
        return to_tensor(drawn)

    def state_dict(self) -> dict[str, Any]:
        fresh, ledger = self._fresh, self._starts.ledger
        fresh.refresh()
        after = fresh.ids(self._taken - ledger.envs) + ledger.envs
        where = self._starts.backend.xp.where
        return self._saved_ids(where(self._taken > fresh.begin, after, ledger.oldest))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        after = self._loaded_ids(state)
        self._fresh.refresh()
        self._taken[:] = self._fresh.tickets_from(after)
