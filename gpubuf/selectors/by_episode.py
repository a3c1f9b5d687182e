"""Giving short and long episodes the same share."""

import torch

from gpubuf.selectors.base import Selector
from gpubuf_kernels.arrays import to_tensor

FOREVER = 1 << 60


class ByEpisode(Selector):
    """Draws an episode uniformly, among those with a valid start, and then a start within it."""

    def setup(self) -> None:
        if not self._starts.ledger.episodic:
            raise ValueError("ByEpisode needs a buffer with an 'is_first' or an 'is_last' field")
        self._leaders = self._starts.variant(period=FOREVER, anchored=True)  # one an episode

    def draw(self, count: int) -> torch.Tensor:
        starts, leaders, ledger = self._starts, self._leaders, self._starts.ledger
        xp, envs = starts.backend.xp, ledger.envs
        leaders.refresh()
        # An env's oldest episode may have lost its leader. Its oldest start then stands in.
        oldest = starts.ids(starts.begin)
        remnant = (starts.begin < starts.end) & ~leaders.contains(oldest)
        # Tickets are shifted by a round so that the stand-in's is not negative.
        low, high = leaders.begin + ~remnant * envs, leaders.end + envs
        tickets = starts.backend.kernels.uniform(self._stream, low, high, count)[:, 0] - envs
        env = tickets % envs
        first = xp.where(tickets < leaders.begin[env], oldest[env], leaders.ids(tickets))

        begin, end = starts.tickets(first), starts.tickets_from(ledger.episodes(first)[1])
        offsets = self._bits(count) % ((end - begin) // envs)
        return to_tensor(starts.ids(begin + offsets * envs))
