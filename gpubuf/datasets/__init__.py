"""Readers for demonstration and offline datasets.

Containers (`npz`, `hdf5`, `pickles`, `arrow`) list a file's arrays as lazy `columns`. A module for
each format describes those as runs of episodes, which `align` turns into steps. `catalog`
recognises files, `stream` reads them in blocks, and `dataset` and `loading` are the two fronts.
"""

from gpubuf.datasets.dataset import read_episodes
from gpubuf.datasets.loading import read

__all__ = ["read", "read_episodes"]
