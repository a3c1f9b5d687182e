"""HDF5 files, through h5py's low-level calls: the usual ones cost more than a short episode."""

import itertools
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpubuf.datasets.columns import File, require
from gpubuf.errors import FormatError
from gpubuf.work import in_parallel

SMALL_BYTES = 128 << 10  # up to here, starting threads costs more than they save
WINDOW_BYTES = 96 << 20  # holds one band of chunks of a V-D4RL shard


class Hdf5(File):
    overlaps = False  # h5py has one lock for all files; chunks are inflated in parallel instead

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.h5py = require("h5py", "h5py", f"Reading {path}")
        self._handle: Any = None
        self.windows: dict[str, tuple[int, np.ndarray]] = {}  # first row, decompressed rows
        try:
            self._list(self.handle.id, "")
        except BaseException:
            self.close()
            raise

    @property
    def handle(self) -> Any:
        if self._handle is None:
            self._handle = self.h5py.File(self.path, "r")
        return self._handle

    def _list(self, group: Any, prefix: str) -> None:
        names: list[bytes] = []
        group.links.iterate(names.append)
        for name in names:
            key, item = prefix + name.decode(), self.h5py.h5o.open(group, name)
            if isinstance(item, self.h5py.h5g.GroupID):
                self.groups.append(key)
                self._list(item, key + "/")
            elif isinstance(item, self.h5py.h5d.DatasetID):
                dtype = item.dtype
                text = dtype.kind == "O" and self.h5py.check_string_dtype(dtype)
                self.declare(key, item.shape or (), np.dtype(str) if text else dtype)

    def read(self, key: str, start: int, out: np.ndarray) -> None:
        h5py = self.h5py
        stored = h5py.h5d.open(self.handle.id, key.encode())
        filters = self._filters(key, stored) if out.nbytes > SMALL_BYTES else None
        if not filters and stored.shape in (out.shape, ()):
            stored.read(h5py.h5s.ALL, h5py.h5s.ALL, out)
            return
        dataset, filters = h5py.Dataset(stored, readonly=True), self._filters(key, stored)
        if filters and not out.dtype.hasobject:
            self._read_chunked(key, dataset, filters == [h5py.h5z.FILTER_DEFLATE], start, out)
        else:
            dataset.read_direct(out, np.s_[start : start + len(out)])

    def _filters(self, key: str, stored: Any) -> list[int]:
        plist = stored.get_create_plist()
        filters = [plist.get_filter(i)[0] for i in range(plist.get_nfilters())]
        if missing := [number for number in filters if not self.h5py.h5z.filter_avail(number)]:
            raise FormatError(
                f"{self.path}: {key!r} needs HDF5 filter {missing[0]}, which h5py lacks; "
                "pip install hdf5plugin, and import it before reading"
            )
        return filters

    def _read_chunked(
        self, key: str, dataset: Any, gzip: bool, start: int, out: np.ndarray
    ) -> None:
        """Chunks can be thousands of rows tall, so keep the rows decoded beyond those asked for."""
        height, stop = dataset.chunks[0], start + len(out)
        tallest = max(1, WINDOW_BYTES * len(out) // max(1, out.nbytes))
        while start < stop:
            low, window = self.windows.pop(key, (0, out[:0]))
            if not low <= start < low + len(window):
                del window
                high = min(stop + -stop % height, len(dataset))
                if high == stop:
                    self._decode(dataset, gzip, start, out)
                    return
                if high - start > tallest:  # end where a band of chunks does, if one fits
                    high = start + tallest
                    high -= high % height if high - high % height > start else 0
                low, window = start, np.empty((high - start, *out.shape[1:]), out.dtype)
                self._decode(dataset, gzip, start, window)
            count = min(stop, low + len(window)) - start
            out[:count] = window[start - low : start - low + count]
            start, out = start + count, out[count:]
            if start < low + len(window):
                self.windows[key] = low, window

    def _decode(self, dataset: Any, gzip: bool, start: int, out: np.ndarray) -> None:
        stored, chunk, stop = dataset.id, dataset.chunks, start + len(out)
        plain = stored.get_type() == self.h5py.h5t.py_create(out.dtype)
        complete = stored.get_space_status() != self.h5py.h5d.SPACE_STATUS_NOT_ALLOCATED and (
            stored.get_num_chunks() == np.prod(-(-np.array(stored.shape) // chunk))
        )
        if not (gzip and plain and complete and out.nbytes > SMALL_BYTES):
            dataset.read_direct(out, np.s_[start:stop])
            return
        size = int(np.prod(chunk)) * out.itemsize

        def inflate(corner: tuple[int, ...]) -> None:
            unfiltered, data = stored.read_direct_chunk(corner)
            data = data if unfiltered else zlib.decompress(data, bufsize=size)
            values = np.frombuffer(data, out.dtype).reshape(chunk)[max(0, start - corner[0]) :]
            origin = (max(0, corner[0] - start), *corner[1:])
            target = out[tuple(slice(a, a + n) for a, n in zip(origin, values.shape, strict=True))]
            target[...] = values[tuple(map(slice, target.shape))]

        bands = range(start - start % chunk[0], stop, chunk[0])
        across = (range(0, n, step) for n, step in zip(out.shape[1:], chunk[1:], strict=True))
        in_parallel(inflate, list(itertools.product(bands, *across)))

    def close(self) -> None:
        self.windows.clear()
        if self._handle is not None:
            self._handle.close()
            self._handle = None
