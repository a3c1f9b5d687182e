"""Arrays that are stored as a grid of chunks, as in HDF5 and zarr."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpubuf._threads import in_parallel
from gpubuf.datasets.containers.column import Shape


class ChunkGrid(NamedTuple):
    """A *band* is the chunks that lie side by side, and so hold the same rows."""

    shape: Shape
    chunk: Shape
    dtype: np.dtype

    @property
    def height(self) -> int:
        return self.chunk[0]

    @property
    def across(self) -> int:
        """How many chunks a band has."""
        sides = zip(self.shape[1:], self.chunk[1:], strict=True)
        return math.prod(-(-size // side) for size, side in sides)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    @property
    def band_bytes(self) -> int:
        return self.across * self.chunk_bytes

    def corners(self, first_rows: Iterable[int]) -> Iterator[Shape]:
        """Where each chunk begins, in the bands that begin at these rows."""
        sides = zip(self.shape[1:], self.chunk[1:], strict=True)
        return itertools.product(first_rows, *(range(0, size, side) for size, side in sides))

    def widened(self, start: int, stop: int) -> tuple[int, int]:
        """The rows of the bands that hold these."""
        return start - start % self.height, min(self.shape[0], stop + -stop % self.height)

    def bands(
        self, start: int, stop: int, decode: Callable[[Shape], np.ndarray]
    ) -> tuple[int, np.ndarray]:
        """The bands that hold these rows, after the number of their first row.

        Args:
            decode: gives the chunk at a corner. Several threads call it.
        """
        start, stop = self.widened(start, stop)
        corners = list(self.corners(range(start, stop, self.height)))
        if len(corners) == 1:  # which needs no copy
            return start, decode(corners[0])[tuple(map(slice, (stop - start, *self.shape[1:])))]
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)

        def place(corner: Shape) -> None:
            spans = zip((corner[0] - start, *corner[1:]), self.chunk, strict=True)
            target = rows[tuple(slice(low, low + side) for low, side in spans)]
            target[...] = decode(corner)[tuple(map(slice, target.shape))]  # edges stick out

        in_parallel(place, corners)
        return start, rows
