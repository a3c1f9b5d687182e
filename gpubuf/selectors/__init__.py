"""How likely each start is. Selectors see ids and weights, never payloads."""

from gpubuf.selectors.base import Selector
from gpubuf.selectors.by_episode import ByEpisode
from gpubuf.selectors.online_first import OnlineFirst
from gpubuf.selectors.prioritized import Prioritized
from gpubuf.selectors.recent import Recent
from gpubuf.selectors.shuffled import Shuffled
from gpubuf.selectors.weighted import Weighted

__all__ = ["ByEpisode", "OnlineFirst", "Prioritized", "Recent", "Selector", "Shuffled", "Weighted"]
