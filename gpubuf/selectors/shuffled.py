"""Epochs without replacement."""

from collections.abc import Mapping
from typing import Any

import torch

from gpubuf.errors import NotReady
from gpubuf.selectors.base import Selector
from gpubuf_kernels.arrays import to_tensor


class Shuffled(Selector):
    """Draws without replacement, epoch after epoch. It waits for a device.

    An epoch is the starts that were valid when it began, and still are.
    """

    def setup(self) -> None:
        self._remaining = self._starts.backend.xp.zeros(0)

    def draw(self, count: int) -> torch.Tensor:
        starts, xp = self._starts, self._starts.backend.xp
        starts.backend.refuse_capture("Shuffled waits for the device")
        parts, reach = [], count
        while count:
            if not len(self._remaining):
                epoch = starts.all()
                if not len(epoch):
                    raise NotReady("nothing to draw: every start has been overwritten")
                self._remaining = epoch[xp.argsort(self._bits(len(epoch)))]
                self._stream.pool = ()  # an epoch's worth of spent numbers
            front = self._remaining[:reach]
            valid = xp.nonzero(starts.contains(front))[:count]
            parts.append(front[valid])
            count -= len(valid)
            self._remaining = self._remaining[len(front) if count else int(valid[-1]) + 1 :]
            reach *= 2  # many may have been overwritten
        return to_tensor(xp.concatenate(parts))

    def state_dict(self) -> dict[str, Any]:
        return self._saved_ids(self._remaining)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._remaining = self._loaded_ids(state)
