"""Epochs without replacement."""

from collections.abc import Mapping
from typing import Any

import torch

from gpubuf._store.starts import Remaining
from gpubuf.selectors.base import Selector


class Shuffled(Selector):
    """Draws without replacement, epoch after epoch. It waits for a device.

    An epoch is the starts that were valid when it began, and still are.

    >>> buffer = Buffer({"x": Field()}, capacity=9)
    >>> buffer.extend({"x": [1, 2, 3, 4]}, env=0)
    >>> sorted(Windows(buffer, length=1, select=Shuffled()).sample(4)["x"].tolist())
    [[1.0], [2.0], [3.0], [4.0]]
    """

    def setup(self) -> None:
        self._forked()

    def _forked(self) -> None:
        self._remaining = Remaining(self._starts, self._starts.device.empty(0))

    def draw(self, count: int) -> torch.Tensor:
        with self._current() as starts:
            starts.device.refuse_capture("Shuffled waits for the device")
            parts = [self._remaining.take(count)]
            while count := count - len(parts[-1]):
                if not len(epoch := starts.all()):
                    starts.refuse_empty()
                order = self._bits(len(epoch)).argsort(stable=True)
                self._remaining = Remaining(starts, epoch[order])
                parts.append(self._remaining.take(count))
            return torch.cat(parts)

    def state_dict(self) -> dict[str, Any]:
        with self._current() as starts:
            ids = starts.ledger.live(self._remaining.rest())
            return self._saved_ids(ids[ids >= 0])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._current() as starts:
            ids = starts.ledger.public(self._loaded_ids(state))
            self._remaining = Remaining(starts, ids, checked=False)
