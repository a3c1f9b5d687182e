"""Zarr groups of format 2, as a folder or a zip. They are listed here, and decoded by zarr."""

import itertools
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from gpubuf.datasets.containers.column import BandedFile
from gpubuf.datasets.containers.errors import Refusal, blaming, check_nesting, require
from gpubuf.datasets.containers.npz import check_sizes

MARKS = (".zgroup", "zarr.json")  # the files that make a folder a group, in formats 2 and 3
MOST_BAND_BYTES = 1 << 30
# Not whatever is registered: numcodecs also has a codec that unpickles.
CODECS = {"blosc", "zstd", "zlib", "gzip", "bz2", "lzma", "lz4", "delta", "shuffle", "crc32"}


def is_zipped_zarr(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(PurePosixPath(name).name in MARKS for name in archive.namelist())


def files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed. zarr would take a broken one for a chunk of fill values."""
    if (real := folder.resolve()) in seen:
        raise Refusal(f"links lead to {real} twice")
    seen.add(real)
    for path in folder.iterdir():
        if path.is_dir():
            yield from files_below(path, seen)
        elif path.is_file():
            yield path
        elif path.name == ".zarray":
            raise Refusal(f"{path} is a broken link, or not a regular file")


class Zarr(BandedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.zarr = require("zarr", "zarr", f"Reading {path}")
        self.headers: dict[str, dict[str, Any]] = {}
        self.names: set[str] = set()  # of every file in the group
        self.root = ""  # a zip may hold the folders above the group
        self._store: Any = None
        self._arrays: dict[str, Any] = {}
        if path.is_dir():
            self.names = {file.relative_to(path).as_posix() for file in files_below(path, set())}
            self._list(path)
            return
        with zipfile.ZipFile(path) as archive:
            check_sizes(archive, path)
            marks = (name for name in archive.namelist() if PurePosixPath(name).name in MARKS)
            self.root = "".join(min(marks, key=len).rpartition("/")[:2])
            self.names = {
                n[len(self.root) :] for n in archive.namelist() if n.startswith(self.root)
            }
            self._list(zipfile.Path(archive, self.root))

    def _list(self, group: Path | zipfile.Path) -> None:
        if ".zgroup" not in self.names:
            raise Refusal("is in Zarr format 3; write it with zarr_format=2")
        for key in sorted(n.removesuffix("/.zarray") for n in self.names if n.endswith("/.zarray")):
            with blaming(f"{self.path}, {key!r}"):
                check_nesting(key.count("/"))
                header = self.headers[key] = json.loads((group / key / ".zarray").read_bytes())
                shape, chunks, dtype = header["shape"], header["chunks"], header["dtype"]
                if min(shape, default=0) < 0 or min(chunks, default=1) < 1:
                    raise ValueError(f"the shape {shape} or the chunks {chunks} are impossible")
                self.declare(key, tuple(shape), np.dtype(dtype if isinstance(dtype, str) else "O"))

    def check_written(self, key: str, rows: np.ndarray) -> None:
        """zarr reads a missing chunk as a fill value, and raises nothing."""
        header = self.headers[key]
        (height, *sides), separator = header["chunks"], header.get("dimension_separator") or "."
        across = [-(-size // side) for size, side in zip(header["shape"][1:], sides, strict=True)]
        band_bytes = math.prod([height, *sides, *across]) * self.columns[key].dtype.itemsize
        if band_bytes > MOST_BAND_BYTES or math.prod(across) > len(self.names):
            raise Refusal(
                f"declares chunks that it lacks, or over {MOST_BAND_BYTES:,} bytes of them"
            )
        for index in itertools.product(np.unique(rows // height).tolist(), *map(range, across)):
            if f"{key}/{(chunk := separator.join(map(str, index)))}" not in self.names:
                raise Refusal(
                    f"its chunk {chunk} is missing. If that held only the fill value, "
                    "write the array with write_empty_chunks=True"
                )

    def _array(self, key: str) -> Any:
        if key not in self._arrays:
            header = self.headers[key]
            for codec in filter(None, [header["compressor"], *(header.get("filters") or ())]):
                if codec["id"] not in CODECS:
                    raise Refusal(f"uses the codec {codec['id']!r}; gpubuf reads {sorted(CODECS)}")
            if self._store is None:
                zipped = self.path.is_file()
                self._store = (
                    self.zarr.storage.ZipStore(self.path, mode="r") if zipped else self.path
                )
            self._arrays[key] = self.zarr.open_array(
                self._store, path=self.root + key, mode="r", zarr_format=2
            )
        return self._arrays[key]

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        height = self.headers[key]["chunks"][0]
        return start, self._array(key)[start : stop + -stop % height]

    def close(self) -> None:
        super().close()
        self._arrays.clear()
        if hasattr(self._store, "close"):
            self._store.close()
        self._store = None
