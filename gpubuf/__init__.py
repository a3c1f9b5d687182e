"""Replay buffers that live on the GPU."""

from gpubuf.buffer import Buffer
from gpubuf.datasets import read, read_episodes
from gpubuf.errors import FormatError, NotReady
from gpubuf.fields import Field, Image, fields_of
from gpubuf.samplers import Clips, Hindsight, Mix, Pixels, Transitions, Windows
from gpubuf.selectors import (
    ByEpisode,
    OnlineFirst,
    Prioritized,
    Recent,
    Selector,
    Shuffled,
    Weighted,
)

__version__ = "0.1.0"
__all__ = [
    "Buffer",
    "ByEpisode",
    "Clips",
    "Field",
    "FormatError",
    "Hindsight",
    "Image",
    "Mix",
    "NotReady",
    "OnlineFirst",
    "Pixels",
    "Prioritized",
    "Recent",
    "Selector",
    "Shuffled",
    "Transitions",
    "Weighted",
    "Windows",
    "fields_of",
    "read",
    "read_episodes",
]
