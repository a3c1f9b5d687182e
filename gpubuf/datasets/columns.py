"""Arrays that stay in their files until some of their rows are asked for."""

from __future__ import annotations

import importlib
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpubuf.errors import FormatError
from gpubuf.fields import squeezed
from gpubuf.work import in_parallel

Shape = tuple[int, ...]
Convert = Callable[[np.ndarray], np.ndarray]

NUMERIC = "biuf"
SLICE_BYTES = 2 << 20  # temporaries of this size stay in cache, and malloc reuses them


def require(module: str, package: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Turn whatever a parser raises on damaged bytes into a FormatError that names the file."""
    try:
        yield
    except (FormatError, ImportError, Warning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise FormatError(f"{where}: cannot be read; damaged or cut off ({cause})") from error


def slices(rows: int, row_bytes: int, limit: int = SLICE_BYTES) -> Iterator[slice]:
    """Cut `rows` rows into slices of about `limit` bytes."""
    step = max(1, limit // max(1, row_bytes))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class File:
    """A container of named arrays. Constructing one lists them; `read` fetches their rows."""

    overlaps = True  # whether several such files gain from being read at the same time

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: dict[str, Column] = {}  # nested names are joined by "/"
        self.constants: dict[str, Column] = {}  # arrays without axes, as one row
        self.groups: list[str] = []
        self.lock = threading.Lock()

    def declare(self, key: str, shape: Shape, dtype: np.dtype) -> None:
        rows = shape[0] if shape else 1
        piece = Piece(self, key, shape[1:], dtype, 0, rows)
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        (self.columns if shape else self.constants)[key] = Column((piece,), piece.shape, native)

    def read(self, key: str, start: int, out: np.ndarray) -> None:
        """Fill `out`, which has the stored dtype and row shape, from row `start` on."""
        raise NotImplementedError

    def verify(self) -> None:
        """Finish the checksums of arrays that were read in part."""

    def close(self) -> None:
        """Release handles and caches. A later `read` opens the file again."""


class Piece(NamedTuple):
    """Consecutive rows of one stored array."""

    file: File
    key: str
    shape: Shape  # of a row, as stored
    dtype: np.dtype
    start: int
    rows: int
    at: int = 0  # where its first row lies in the column
    convert: Convert | None = None

    def read(self, out: np.ndarray) -> None:
        with self.file.lock, blaming(f"{self.file.path}, {self.key!r}"):
            if self.convert is None and out.dtype == self.dtype:
                self.file.read(self.key, self.start, out.reshape(self.rows, *self.shape))
                return
            row_bytes = max(math.prod(self.shape) * self.dtype.itemsize, out.nbytes // self.rows)
            for part in slices(self.rows, row_bytes):
                raw = np.empty((part.stop - part.start, *self.shape), self.dtype)
                self.file.read(self.key, self.start + part.start, raw)
                out[part] = (self.convert(raw) if self.convert else raw).reshape(out[part].shape)


@dataclass(frozen=True, slots=True)
class Column:
    """An array `[rows, *shape]`, made of pieces that may lie in several files."""

    pieces: tuple[Piece, ...]
    shape: Shape
    dtype: np.dtype

    def __len__(self) -> int:
        return self.pieces[-1].at + self.pieces[-1].rows

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def between(self, start: int, stop: int) -> tuple[Piece, ...]:
        """The pieces that hold rows `start` to `stop`, cut to fit and placed from 0."""
        if start == 0 and stop == len(self):
            return self.pieces
        first = bisect_right(self.pieces, start, key=lambda piece: piece.at) - 1
        last = bisect_left(self.pieces, stop, key=lambda piece: piece.at)
        cut = []
        for piece in self.pieces[first : max(last, first + 1)]:
            low, high = max(start, piece.at), min(stop, piece.at + piece.rows)
            skipped = low - piece.at
            cut.append(piece._replace(start=piece.start + skipped, rows=high - low, at=low - start))
        return tuple(cut)

    def cut(self, start: int, stop: int) -> Column:
        return Column(self.between(start, stop), self.shape, self.dtype)

    def converted(self, convert: Convert, shape: Shape, dtype: Any) -> Column:
        """This column with `convert` applied to the stored rows as they are read."""
        pieces = tuple(piece._replace(convert=convert) for piece in self.pieces)
        return Column(pieces, shape, np.dtype(dtype))

    def read_into(self, out: np.ndarray, start: int) -> None:
        pieces = [piece for piece in self.between(start, start + len(out)) if piece.rows]
        if len(pieces) == 1:
            pieces[0].read(out)
            return

        def read(piece: Piece) -> None:
            piece.read(out[piece.at : piece.at + piece.rows])
            if piece.file not in (pieces[0].file, pieces[-1].file):
                piece.file.verify()
                piece.file.close()  # a chain may have more files than can be open

        in_parallel(read, pieces, enabled=self.pieces[0].file.overlaps)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        out = np.empty(((len(self) if stop is None else stop) - start, *self.shape), self.dtype)
        self.read_into(out, start)
        return out


def common_type(columns: Sequence[Column]) -> Column:
    """The first column, with a dtype that holds them all. Refuses rows that differ in kind."""
    first, dtype = columns[0], columns[0].dtype
    for column in columns:
        if column.shape == first.shape and column.dtype == dtype:
            continue
        if squeezed(column.shape) != squeezed(first.shape) or column.dtype.kind != dtype.kind:
            ours, theirs = column.pieces[0], first.pieces[0]
            raise FormatError(
                f"{ours.file.path}: {ours.key!r} has rows of {column.dtype} {column.shape}, but "
                f"{theirs.key!r} in {theirs.file.path} has {first.dtype} {first.shape}"
            )
        dtype = np.promote_types(dtype, column.dtype)
    return replace(first, dtype=dtype)


def concatenate(columns: Sequence[Column]) -> Column:
    pieces: list[Piece] = []
    rows = 0
    for column in columns:
        pieces += [piece._replace(at=rows + piece.at) for piece in column.pieces]
        rows += len(column)
    return replace(common_type(columns), pieces=tuple(pieces))
