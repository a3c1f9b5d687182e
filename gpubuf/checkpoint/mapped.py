"""Sampling a checkpoint where it lies."""

from collections.abc import Iterator

import numpy as np

from gpubuf_kernels.arrays import NUMPY_DTYPES, Array


class MappedRows:
    """A field's ring, spread over mapped chunks. It offers what twins use of an array."""

    flags = np.empty(0).flags

    def __init__(self, capacity: int, shape: tuple[int, ...], dtype: Array) -> None:
        self.shape = (capacity, *shape)
        self.dtype = NUMPY_DTYPES[dtype]
        self._chunks: list[np.ndarray] = []
        self._places = np.zeros((capacity, 2), np.int32)  # each row's chunk, and its row there

    def __len__(self) -> int:
        return self.shape[0]

    def map(self, rows: np.ndarray, chunk: np.ndarray, chunk_rows: np.ndarray) -> None:
        self._places[rows, 0] = len(self._chunks)
        self._places[rows, 1] = chunk_rows
        self._chunks.append(chunk)

    def _by_chunk(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each chunk that holds some of the rows, where it holds them, and which they are."""
        numbers, places = self._places[rows.reshape(-1)].T
        order = numbers.argsort(kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(group):
                yield self._chunks[numbers[group[0]]], places[group], group

    def take(self, rows: np.ndarray, axis: int, out: np.ndarray | None, mode: str) -> np.ndarray:
        out = np.empty(rows.shape + self.shape[1:], self.dtype) if out is None else out
        flat = out.reshape(-1, *self.shape[1:])
        for chunk, places, group in self._by_chunk(rows):
            flat[group] = chunk[places]
        return out

    def __setitem__(self, rows: np.ndarray, values: np.ndarray) -> None:
        flat = values.reshape(-1, *self.shape[1:])
        for chunk, places, group in self._by_chunk(rows):
            chunk[places] = flat[group]
