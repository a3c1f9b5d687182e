"""Giving short and long episodes the same share."""

from gpubuf.selectors.base import KernelSelector
from gpubuf_kernels.select.draws import DrawByEpisode

FOREVER = 1 << 60


class ByEpisode(KernelSelector):
    """Draws an episode uniformly, among those with a valid start, and then a start within it.

    With N such episodes, a start among the n of its episode has the probability `1 / (N * n)`.

    >>> buffer = Buffer({"x": Field(), "is_last": Field((), torch.bool)}, capacity=100)
    >>> buffer.extend({"x": [0] * 99}, env=0, episode=True)
    >>> buffer.extend({"x": [1]}, env=0, episode=True)
    >>> batch = Windows(buffer, length=1, select=ByEpisode(), seed=0).sample(2000)
    >>> round(batch["x"].mean().item(), 1)
    0.5
    """

    def setup(self) -> None:
        starts = self._starts
        if not starts.ledger.episodic:
            raise ValueError("ByEpisode needs a buffer with an 'is_first' or an 'is_last' field")
        self._leaders = starts.variant(period=FOREVER, anchored=True)  # one an episode

    def _follow(self) -> None:
        self._leaders.refresh()

    def _struct(self) -> DrawByEpisode:
        return DrawByEpisode(self._starts.queue, self._leaders.queue, self._random)
