"""Readers for demonstration and offline datasets.

Data passes through three layers:

- `containers` open a kind of file, and list its arrays as lazy columns.
- `formats` say what one program's columns mean, as runs of episodes.
- `align` turns a run's rows into gpubuf's steps, in the same way for every format.

`formats/maniskill.py` is the shortest example of a format. Imports only point down this list:

    reading                       the two public functions
    dataset                       a scanned source, with its fields and steps
    sources, blocks, naming       finding the files; streaming steps; `keys=` and `rename=`
    formats, choosing             what each program's files mean; `episodes=` and `shard=`
    fitting                       `like=` and `fill=`
    align, frames                 rows to steps; `images=` and `size=`
    containers                    one module for each kind of file
    casting                       changes of dtype
    refusals                      limits, and errors that name their file
"""

from gpubuf.datasets.reading import read, read_episodes

__all__ = ["read", "read_episodes"]
