"""HDF5 files, listed through h5py's low-level calls: the usual ones outlast a short episode."""

from __future__ import annotations

import math
from collections import Counter
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from gpubuf.datasets.containers.chunks import ChunkGrid
from gpubuf.datasets.containers.column import NUMERIC, File, Shape, rows_in, slices
from gpubuf.datasets.refusals import Refusal, check_nesting, check_sharing, require

if TYPE_CHECKING:
    import h5py

CACHE_BYTES = 128 << 20  # holds one band of chunks of a V-D4RL shard
INFLATE_BYTES = 4 << 20  # at a time, so that starting threads is worth it
MOST_KEPT_BANDS = 32  # a file may have thousands of arrays that are not read to their end


class Chunking(NamedTuple):
    """How an array lies in its file. One without chunks counts as a single chunk."""

    grid: ChunkGrid
    filters: tuple[int, ...]
    # The bands that it holds, unless that is all. HDF5 reads others as a fill value, with no error.
    written: np.ndarray | None


class Hdf5(File):
    overlaps = False  # h5py has one lock for all files

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.h5py = require("h5py", "h5py", f"Reading {path}")
        self._chunkings: dict[str, Chunking] = {}
        self._latest: dict[str, h5py.h5d.DatasetID] = {}  # each open array has a cache of chunks
        self._memory_type = cache(self.h5py.h5t.py_create)  # making one outlasts a short read
        self._seen: set[int] = set()  # groups
        self._stored = self._followed = 0  # links
        try:
            self._list(self.handle.id, "")
        except BaseException:
            self.close()
            raise

    @property
    def handle(self) -> h5py.File:
        return self.opened(self.path, lambda: self.h5py.File(self.path, "r"))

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

    def _array(self, key: str) -> h5py.h5d.DatasetID:
        if key not in self._latest:
            self._latest = {key: self.h5py.h5d.open(self.handle.id, key.encode())}
        return self._latest[key]

    def _chunking(self, key: str) -> Chunking:
        if key in self._chunkings:
            return self._chunkings[key]
        h5py, array = self.h5py, self._array(key)
        column, plist = self.listed[key], array.get_create_plist()
        shape, dtype = (len(column), *column.shape), column.dtype
        layout, written = plist.get_layout(), None
        grid = ChunkGrid(shape, plist.get_chunk() if layout == h5py.h5d.CHUNKED else shape, dtype)
        if layout == h5py.h5d.CHUNKED:
            if array.get_num_chunks() != -(-shape[0] // grid.height) * grid.across:
                counts: Counter[int] = Counter()
                array.chunk_iter(lambda c: counts.update([c.chunk_offset[0] // grid.height]))
                written = np.array(sorted(b for b in counts if counts[b] == grid.across), int)
        elif layout == h5py.h5d.VIRTUAL:
            written = None if self._mapped(array) >= math.prod(shape) else np.zeros(0, int)
        elif plist.get_external_count() or not array.get_storage_size():
            written = np.zeros(0, int)  # values in a raw file elsewhere could be any file's bytes
        filters = tuple(plist.get_filter(i)[0] for i in range(plist.get_nfilters()))
        return self._chunkings.setdefault(key, Chunking(grid, filters, written))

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
        grid, _, written = self._chunking(key)
        if written is not None and len(missing := rows[~np.isin(rows // grid.height, written)]):
            raise Refusal(f"row {missing[0]} was never written, or lies in another file")

    def check_written_to(self, key: str, stop: int) -> None:
        """The same for all rows before `stop`, with no more work than the file has chunks."""
        grid, _, written = self._chunking(key)
        if written is not None:
            end = min(stop, (len(written) + 1) * grid.height)
            self.check_written(key, np.arange(0, end, grid.height))

    def blank_rows(self, key: str, most: int) -> int:
        """How many rows at an array's end hold nothing but its fill value, up to `most`."""
        grid, _, written = self._chunking(key)
        rows, row_bytes = grid.shape[0], self.columns[key].row_bytes
        self._array(key).get_create_plist().get_fill_value(fill := np.zeros(1, grid.dtype))

        def used(values: np.ndarray) -> np.ndarray:
            return (values != fill) & ((values == values) | (fill == fill))  # NaN may be fill

        if written is None and used(self._rows(key, rows - 1, rows)[1]).any():
            return 0  # the last row nearly always settles the matter
        height, bands = (rows, [0]) if written is None else (grid.height, written.tolist())
        for band in reversed(bands):
            stop = min(rows, (band + 1) * height)
            for part in slices(stop - max(band * height, rows - most), row_bytes):
                first = stop - part.stop
                if len(found := used(self.read(key, first, stop - part.start)).nonzero()[0]):
                    return rows - (first + int(found[-1]) + 1)
        return most

    def _load_filters(self, key: str) -> None:
        filters, available = self._chunking(key).filters, self.h5py.h5z.filter_avail
        if not all(map(available, filters)):
            require("hdf5plugin", "hdf5plugin", f"Reading {key!r} in {self.path}")
        if missing := [number for number in filters if not available(number)]:
            raise Refusal(f"needs HDF5 filter {missing[0]}, which h5py and hdf5plugin lack")

    def _rows(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        h5py, array, column = self.h5py, self._array(key), self.listed[key]
        dtype = array.dtype if column.is_text else column.dtype
        kind = self._memory_type(dtype) if column.is_numeric else None
        height, *shape = array.shape or (1,)  # as it is now, since HDF5 trusts the size of `rows`
        rows = np.empty((stop - start, *shape), dtype)
        source = target = h5py.h5s.ALL
        if len(rows) != height:
            source, target = array.get_space(), h5py.h5s.create_simple(rows.shape)
            source.select_hyperslab((start, *(0 for _ in shape)), rows.shape)
        try:
            array.read(target, source, rows, kind)
        except OSError:  # asking beforehand would take as long as reading a short array
            self._load_filters(key)
            array.read(target, source, rows, kind)
        return start, rows

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        if stop - start == len(self.listed[key]):
            return self._rows(key, start, stop)
        grid, filters, written = self._chunking(key)
        if not filters:
            return self._rows(key, start, stop)
        if len(self.bands) >= MOST_KEPT_BANDS:
            del self.bands[next(iter(self.bands))]
        # A chunk is unpacked whole, however few of its rows are read, so all of them are kept.
        array, row_bytes = self._array(key), self.columns[key].row_bytes
        if grid.band_bytes > CACHE_BYTES:
            most = start + rows_in(row_bytes, CACHE_BYTES)
            return self._rows(key, start, min(most, grid.shape[0]))
        plain = grid.dtype.kind in NUMERIC and array.get_type() == self._memory_type(grid.dtype)
        if filters != (self.h5py.h5z.FILTER_DEFLATE,) or written is not None or not plain:
            return self._rows(key, *grid.widened(start, stop))

        def inflate(corner: Shape) -> np.ndarray:
            """h5py would inflate one chunk at a time, under its lock."""
            unfiltered, data = array.read_direct_chunk(corner)
            data = data if unfiltered else zlib_ng.decompress(data, bufsize=grid.chunk_bytes)
            return np.frombuffer(data, grid.dtype).reshape(grid.chunk)

        least = start - start % grid.height + rows_in(row_bytes, INFLATE_BYTES)
        return grid.bands(start, max(stop, least), inflate)

    def close(self) -> None:
        self._latest.clear()
        super().close()
