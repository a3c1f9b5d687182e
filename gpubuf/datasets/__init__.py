"""Readers for demonstration and offline datasets.

Data passes through three layers:

- `containers` open a kind of file, and list its arrays as lazy columns.
- `formats` say what one program's columns mean, as runs of episodes.
- `align` turns a run's rows into gpubuf's steps, in the same way for every format.

`sources` picks the container and the format, `dataset` streams the chosen episodes in blocks, and
`reading` has the two public functions.
"""

from gpubuf.datasets.reading import read, read_episodes

__all__ = ["read", "read_episodes"]
