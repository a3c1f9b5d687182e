"""Arrays that stay in their files until some of their rows are asked for."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpubuf._threads import in_parallel
from gpubuf.datasets.refusals import MOST_ROW_BYTES, blaming
from gpubuf.errors import FormatError
from gpubuf.fields import Field, squeezed

Shape = tuple[int, ...]
Layout = Literal["HWC", "CHW"]
Convert = Callable[[np.ndarray], np.ndarray]

NUMERIC = "biuf"
SLICE_BYTES = 1 << 20  # temporaries of this size stay in cache, and malloc reuses them
FEW_ROWS = 16  # large frames are converted this many at a time, for threads to share


class File:
    """A container of named arrays. Constructing one lists them; `read` fetches their rows."""

    overlaps = True  # whether several such files gain from being read at the same time

    def __init__(self, path: Path) -> None:
        self.path = path
        self.listed: NamedColumns = {}  # nested names are joined by "/"; a scalar is one row
        self.columns: NamedColumns = {}  # those of them that have axes
        self.groups: list[str] = []
        self.bands: dict[str, tuple[int, np.ndarray]] = {}
        self.handles: dict[object, Any] = {}

    def opened(self, name: object, open: Callable[[], Any]) -> Any:
        """A handle that is opened when it is first needed, and lasts until `close`."""
        if name not in self.handles:
            self.handles[name] = open()
        return self.handles[name]

    def declare(self, key: str, shape: Shape, dtype: np.dtype) -> Column:
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        segment = Segment(self, key, 0, 0, shape[0] if shape else 1, row_bytes)
        column = Column((segment,), shape[1:], dtype if dtype.isnative else dtype.newbyteorder("="))
        self.listed[key] = column
        if shape:
            self.columns[key] = column
        return column

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        """The number of a row, and the rows from it on, which include `start`.

        A container decodes as many as suit it. Going through an array in order must be cheap.
        """
        raise NotImplementedError

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`. A band that goes on beyond them is kept for the next call."""
        parts: list[np.ndarray] = []
        while start < stop:
            first, rows = self.bands.pop(key, (0, np.empty(0)))
            if not first <= start < first + len(rows):
                del rows
                parts[-1:] = map(np.copy, parts[-1:])  # a view would keep its whole band
                first, rows = self.band(key, start, stop)
            parts.append(rows[start - first : stop - first])
            if not len(parts[-1]):
                raise EOFError("the array ends early")
            start += len(parts[-1])
            if start < first + len(rows):
                self.bands[key] = first, rows
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def take(self, key: str, rows: np.ndarray) -> np.ndarray:
        """These rows, which are in order and lie near one another."""
        first = int(rows[0])
        return self.read(key, first, int(rows[-1]) + 1)[as_index(rows - first)]

    def check_present(self) -> None:
        """Refuse a file that was listed unopened and is missing, before others are decoded."""

    def check_written(self, key: str, rows: np.ndarray) -> None:
        """Refuse rows that the file declares but does not hold, and would make up."""

    def verify(self) -> None:
        """Finish the checksums of arrays that were read in part."""

    def close(self) -> None:
        """Release handles and caches. A later `read` opens the file again."""
        self.bands.clear()
        while self.handles:
            if hasattr(handle := self.handles.popitem()[1], "close"):
                handle.close()


class Segment(NamedTuple):
    """Rows `start` to `stop` of a column, which are those of one stored array from `offset` on."""

    file: File
    key: str
    offset: int
    start: int
    stop: int
    row_bytes: int  # the most that a row takes, as stored or while it is converted
    convert: Convert = np.asarray
    sparse: bool = False  # rows that were never written stand for zeros

    def fetch(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        """`[len(rows), *shape]`: these rows of the stored array, checked and converted."""
        with blaming(f"{self.file.path}, {self.key!r}"):
            if not self.sparse:
                self.file.check_written(self.key, rows)
            return self.convert(self.file.take(self.key, rows)).reshape(len(rows), *shape)


class RowCopy(NamedTuple):
    """A copy that is still to be made: `out[slots] = stored[rows]`, with `rows` in order."""

    segment: Segment
    rows: np.ndarray
    out: np.ndarray
    slots: np.ndarray


def as_index(rows: np.ndarray) -> np.ndarray | slice:
    """A slice where one will do, since that is a plain copy or none."""
    if rows[-1] - rows[0] + 1 == len(rows) and (rows[1:] > rows[:-1]).all():
        return slice(rows[0], rows[-1] + 1)
    return rows


def run_copies(copies: Iterable[RowCopy], keep_open: Collection[File]) -> None:
    """Files are read side by side, and each in order. There may be more than can be open."""
    by_file: dict[File, list[RowCopy]] = {}
    for copy in copies:
        by_file.setdefault(copy.segment.file, []).append(copy)

    def run(file: File) -> None:
        for segment, rows, out, slots in by_file[file]:
            out[as_index(slots)] = segment.fetch(rows, out.shape[1:])
        if file not in keep_open:
            verify_and_close(file)

    try:
        in_parallel(run, list(by_file), enabled=all(file.overlaps for file in by_file))
    except BaseException:
        for file in by_file:
            file.close()
        raise


def verify_and_close(file: File) -> None:
    with blaming(file.path):
        file.verify()
    file.close()


@dataclass(frozen=True, slots=True)
class Column:
    """An array `[rows, *shape]`, whose segments may lie in several files."""

    segments: tuple[Segment, ...]
    shape: Shape
    dtype: np.dtype

    def __len__(self) -> int:
        return self.segments[-1].stop

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "SU"

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in NUMERIC and self.dtype.itemsize <= 8 and 0 not in self.shape

    @property
    def field(self) -> Field:
        """The one that holds its rows as they are."""
        return Field(self.shape, self.dtype)  # type: ignore[arg-type]

    @property
    def key(self) -> str:
        """Its name in its first file."""
        return self.segments[0].key

    @property
    def files(self) -> set[File]:
        return {segment.file for segment in self.segments}

    def check(self, where: str, name: str, *rows: int) -> Column:
        """This column, unless it is no array of numbers with one of these lengths."""
        if len(self) not in rows:
            cause = f"ragged arrays: {name!r} has {len(self)} rows where {rows[0]} are needed"
        elif 0 in self.shape:
            cause = f"{name!r} is empty: its rows have the shape {self.shape}"
        elif not self.is_numeric:
            held = "Python objects or uneven rows" if self.dtype.hasobject else self.dtype.name
            cause = f"{name!r} holds {held}, not an array of numbers"
        elif self.row_bytes > MOST_ROW_BYTES:
            cause = f"a row of {name!r} takes over {MOST_ROW_BYTES:,} bytes"
        else:
            return self
        raise FormatError(f"{where}: {cause}")

    def cut(self, start: int, stop: int) -> Column:
        kept = [s for s in self.segments if s.start < stop and start < s.stop]
        segments = tuple(
            s._replace(
                offset=s.offset + max(0, start - s.start),
                start=max(0, s.start - start),
                stop=min(s.stop, stop) - start,
            )
            for s in kept
        )
        return replace(self, segments=segments or (self.segments[0]._replace(stop=0),))

    def map(self, convert: Convert, shape: Shape, dtype: DTypeLike) -> Column:
        """This column with `convert` applied to its rows as they are read."""
        row_bytes = math.prod(shape) * np.dtype(dtype).itemsize

        def mapped(segment: Segment) -> Segment:
            return segment._replace(
                convert=lambda rows: convert(segment.convert(rows).reshape(len(rows), *self.shape)),
                row_bytes=max(segment.row_bytes, row_bytes),
            )

        return Column(tuple(map(mapped, self.segments)), shape, np.dtype(dtype))

    def sparse(self) -> Column:
        """For flags and rewards, which a writer may set only where they are not zero."""
        return replace(self, segments=tuple(s._replace(sparse=True) for s in self.segments))

    def copies(self, rows: np.ndarray, out: np.ndarray, slots: np.ndarray) -> Iterator[RowCopy]:
        """Plan `out[slots] = self[rows]`. Rows near one another are fetched together."""
        if (rows[1:] < rows[:-1]).any():
            order = rows.argsort(kind="stable")
            rows, slots = rows[order], slots[order]
        low = 0
        while low < len(rows):
            first = int(rows[low])
            segment = self.segments[bisect_right(self.segments, first, key=lambda s: s.stop)]
            most = 1 if segment.convert is np.asarray else FEW_ROWS
            few = min(most, rows_in(segment.row_bytes, FEW_ROWS * SLICE_BYTES))
            stop = min(segment.stop, first + max(few, rows_in(segment.row_bytes)))
            high = int(rows.searchsorted(stop))
            stored = rows[low:high] + (segment.offset - segment.start)
            yield RowCopy(segment, stored, out, slots[low:high])
            low = high

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Read these rows now. The file of the last stays open."""
        out = np.empty((len(rows), *self.shape), self.dtype)
        copies = list(self.copies(rows, out, np.arange(len(rows))))
        run_copies(copies, keep_open=[copy.segment.file for copy in copies[-1:]])
        return out

    def slices(self) -> Iterator[np.ndarray]:
        """Read all rows, a slice at a time. The file of the last stays open."""
        for segment in self.segments:
            for part in slices(segment.stop - segment.start, max(segment.row_bytes, 8)):
                rows = np.arange(segment.offset + part.start, segment.offset + part.stop)
                yield segment.fetch(rows, self.shape).astype(self.dtype, copy=False)
            if segment.file is not self.segments[-1].file:
                verify_and_close(segment.file)

    def read(self) -> np.ndarray:
        return np.concatenate([np.empty((0, *self.shape), self.dtype), *self.slices()])


NamedColumns = dict[str, Column]


def rows_in(row_bytes: int, limit: int = SLICE_BYTES) -> int:
    return max(1, limit // max(1, row_bytes))


def slices(rows: int, row_bytes: int, limit: int = SLICE_BYTES) -> Iterator[slice]:
    """Cut `rows` rows into slices of about `limit` bytes."""
    step = rows_in(row_bytes, limit)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def common_type(columns: Sequence[Column]) -> Column:
    """The first column, with a dtype that holds them all. Refuses rows that differ in kind."""
    first, dtype = columns[0], columns[0].dtype
    for column in columns:
        if column.shape == first.shape and column.dtype == dtype:
            continue
        if squeezed(column.shape) != squeezed(first.shape) or column.dtype.kind != dtype.kind:
            ours, theirs = column.segments[0], first.segments[0]
            raise FormatError(
                f"{ours.file.path}: {ours.key!r} has rows of {column.dtype} {column.shape}, but "
                f"{theirs.key!r} in {theirs.file.path} has {first.dtype} {first.shape}"
            )
        dtype = np.promote_types(dtype, column.dtype)
    return replace(first, dtype=dtype)


def concatenate(columns: Sequence[Column]) -> Column:
    segments: list[Segment] = []
    rows = 0
    for column in columns:
        segments += [s._replace(start=rows + s.start, stop=rows + s.stop) for s in column.segments]
        rows += len(column)
    return replace(common_type(columns), segments=tuple(segments))
