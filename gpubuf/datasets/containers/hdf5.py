"""HDF5 files, listed through h5py's low-level calls: the usual ones outlast a short episode."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpubuf.datasets.containers.chunks import ChunkGrid
from gpubuf.datasets.containers.column import NUMERIC, File, Shape, rows_in, slices
from gpubuf.datasets.refusals import Refusal, check_nesting, check_sharing, require

if TYPE_CHECKING:
    import h5py

CACHE_BYTES = 128 << 20  # holds one band of chunks of a V-D4RL shard
INFLATE_BYTES = 4 << 20  # at a time, so that starting threads is worth it
MOST_OPEN = 32  # arrays of a file that keep their chunk cache


class Written(NamedTuple):
    """Which bands of `height` rows an array holds, if it does not hold them all."""

    height: int
    bands: np.ndarray


class Hdf5(File):
    overlaps = False  # h5py has one lock for all files

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.h5py = require("h5py", "h5py", f"Reading {path}")
        self.partial: dict[str, Written] = {}
        self._filtered: dict[str, tuple[ChunkGrid, list[int]]] = {}  # and each filter's number
        self._handle: h5py.File | None = None
        self._arrays: dict[str, h5py.Dataset] = {}
        self._seen: set[int] = set()  # groups
        self._stored = self._followed = 0  # links
        try:
            self._list(self.handle.id, "")
        except BaseException:
            self.close()
            raise

    @property
    def handle(self) -> h5py.File:
        if self._handle is None:
            self._handle = self.h5py.File(self.path, "r")
        return self._handle

    def _list(self, group: h5py.h5g.GroupID, prefix: str) -> None:
        names: list[bytes] = []
        group.links.iterate(names.append)
        self._stored += 0 if hash(group) in self._seen else len(names)
        self._seen.add(hash(group))
        self._followed += len(names)
        check_nesting(prefix.count("/"))
        check_sharing(self._followed, self._stored)
        for name in names:
            key, item = prefix + name.decode(), self.h5py.h5o.open(group, name)
            if isinstance(item, self.h5py.h5g.GroupID):
                self.groups.append(key)
                self._list(item, key + "/")
            elif isinstance(item, self.h5py.h5d.DatasetID):
                dtype, shape = item.dtype, item.shape or ()
                text = dtype.kind == "O" and self.h5py.check_string_dtype(dtype)
                self.declare(key, shape, np.dtype(str) if text else dtype)
                if shape and item.get_offset() is None and (written := self._written(key, item)):
                    self.partial[key] = written

    def _written(self, key: str, array: h5py.h5d.DatasetID) -> Written | None:
        """HDF5 reads what was never written as a fill value, and raises nothing."""
        plist, layouts, rows = array.get_create_plist(), self.h5py.h5d, array.shape[0]
        if plist.get_layout() == layouts.CHUNKED:
            grid = ChunkGrid(array.shape, plist.get_chunk(), array.dtype)
            height, across = grid.height, grid.across
            if filters := [plist.get_filter(i)[0] for i in range(plist.get_nfilters())]:
                self._filtered[key] = grid, filters
            if array.get_num_chunks() == -(-rows // height) * across:
                return None
            counts: Counter[int] = Counter()
            array.chunk_iter(lambda chunk: counts.update([chunk.chunk_offset[0] // height]))
            return Written(height, np.array(sorted(b for b in counts if counts[b] == across), int))
        if plist.get_layout() == layouts.VIRTUAL:
            whole = self._mapped(array) >= math.prod(array.shape)
        else:  # values in a raw file elsewhere could be any file's bytes
            whole = array.get_storage_size() and not plist.get_external_count()
        return None if whole else Written(max(1, rows), np.zeros(0, int))

    def _mapped(self, array: h5py.h5d.DatasetID) -> int:
        """How many values of a virtual array come from arrays that exist."""
        total = 0
        for source in self.h5py.Dataset(array).virtual_sources():
            path = self.path if source.file_name == "." else self.path.parent / source.file_name
            if path.is_file():
                with self.h5py.File(path, "r") as file:
                    total += source.vspace.get_select_npoints() * (source.dset_name in file)
        return total

    def check_written(self, key: str, rows: np.ndarray) -> None:
        if key in self.partial:
            height, bands = self.partial[key]
            if len(missing := rows[~np.isin(rows // height, bands)]):
                raise Refusal(f"row {missing[0]} was never written, or lies in another file")

    def blank_rows(self, key: str, most: int) -> int:
        """How many rows at an array's end hold nothing but its fill value, up to `most`."""
        column = self.columns[key]
        rows = len(column)
        height, bands = self.partial.get(key, Written(rows, np.zeros(1, int)))
        for band in bands[::-1].tolist():
            stop = min(rows, (band + 1) * height)
            count = stop - max(band * height, rows - most)
            # The last row goes first and alone, since it nearly always settles the matter.
            for part in (slice(0, 1), *slices(count, column.row_bytes)) if count > 0 else ():
                array = self._array(key)
                values, fill = array[stop - part.stop : stop - part.start], array.fillvalue
                used = (values != fill) & ((values == values) | (fill == fill))  # NaN may be fill
                if used.any():
                    return rows - (stop - part.stop + int(used.nonzero()[0][-1]) + 1)
        return most

    def _array(self, key: str) -> h5py.Dataset:
        if key not in self._arrays:
            if len(self._arrays) == MOST_OPEN:
                del self._arrays[oldest := next(iter(self._arrays))]
                self.bands.pop(oldest, None)
            self._arrays[key] = self.h5py.Dataset(self._open(key), readonly=True)
        return self._arrays[key]

    def _open(self, key: str) -> h5py.h5d.DatasetID:
        """With a cache for one band of chunks, which can be thousands of rows tall."""
        h5py = self.h5py
        if key not in self._filtered:
            return h5py.h5d.open(self.handle.id, key.encode())
        grid, filters = self._filtered[key]
        if not all(map(h5py.h5z.filter_avail, filters)):
            require("hdf5plugin", "hdf5plugin", f"Reading {key!r} in {self.path}")
        if missing := [number for number in filters if not h5py.h5z.filter_avail(number)]:
            raise Refusal(f"needs HDF5 filter {missing[0]}, which h5py and hdf5plugin lack")
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        slots = min(16 * grid.across + 1, 1_000_003)
        access.set_chunk_cache(slots, min(grid.band_bytes, CACHE_BYTES), 1)
        return h5py.h5d.open(self.handle.id, key.encode(), access)

    def _is_plain_gzip(self, key: str) -> bool:
        """Whether each chunk is there, and inflates to the bytes of a NumPy array."""
        if key not in self._filtered or key in self.partial:
            return False
        grid, filters = self._filtered[key]
        return (
            filters == [self.h5py.h5z.FILTER_DEFLATE]
            and grid.dtype.kind in NUMERIC
            and grid.band_bytes <= CACHE_BYTES
            and self._array(key).id.get_type() == self.h5py.h5t.py_create(grid.dtype)
        )

    def _inflated(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        """h5py would inflate one chunk at a time, under its lock."""
        stored, (grid, _) = self._array(key).id, self._filtered[key]

        def inflate(corner: Shape) -> np.ndarray:
            unfiltered, data = stored.read_direct_chunk(corner)
            data = data if unfiltered else zlib.decompress(data, bufsize=grid.chunk_bytes)
            return np.frombuffer(data, grid.dtype).reshape(grid.chunk)

        first = start - start % grid.height
        least = rows_in(self.columns[key].row_bytes, INFLATE_BYTES)
        return grid.bands(start, max(stop, first + least), inflate)

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        rows = len(self.columns.get(key) or self.constants[key])
        if stop - start == rows:
            stored = self._arrays.pop(key).id if key in self._arrays else self._open(key)
            whole = np.empty(stored.shape, stored.dtype)
            stored.read(self.h5py.h5s.ALL, self.h5py.h5s.ALL, whole)
            return 0, np.atleast_1d(whole)
        if self._is_plain_gzip(key):
            return self._inflated(key, start, stop)
        array = self._array(key)
        if stop == rows:
            del self._arrays[key]
        return start, array[start:stop]

    def close(self) -> None:
        super().close()
        self._arrays.clear()
        if self._handle is not None:
            self._handle.close()
            self._handle = None
