"""Zarr groups of format 2, as a folder or a zip.

Chunks go straight to zarr's codecs. Its arrays would decode them on a pool of threads, each of
which keeps the memory that it used: 150 MB more for PushT.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from gpubuf.datasets.containers.chunks import ChunkGrid
from gpubuf.datasets.containers.column import File, Shape
from gpubuf.datasets.containers.npz import check_sizes
from gpubuf.datasets.refusals import Refusal, blaming, check_nesting, require

GROUP_MARKS = (".zgroup", "zarr.json")  # the files that make a folder a group, in formats 2 and 3
MOST_BAND_BYTES = 1 << 30
# Not whatever is registered: numcodecs also has a codec that unpickles.
CODECS = {"blosc", "zstd", "zlib", "gzip", "bz2", "lzma", "lz4", "delta", "shuffle", "crc32"}


def is_zipped_zarr(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(PurePosixPath(name).name in GROUP_MARKS for name in archive.namelist())


def allowed_decoder(config: dict[str, Any]) -> Callable[[bytes], bytes]:
    import numcodecs

    if config["id"] not in CODECS:
        raise Refusal(f"uses the codec {config['id']!r}; gpubuf reads {sorted(CODECS)}")
    return numcodecs.get_codec(config).decode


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


class Zarr(File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        require("zarr", "zarr", f"Reading {path}")  # which brings numcodecs
        self.headers: dict[str, dict[str, Any]] = {}
        self.grids: dict[str, ChunkGrid] = {}
        self.root = ""  # a zip may hold the folders above the group
        with closing(self):
            self.names = self._names()
            self._list()

    @property
    def archive(self) -> zipfile.ZipFile:
        return self.opened(self.path, lambda: zipfile.ZipFile(self.path))

    def _names(self) -> set[str]:
        """Of every file in the group."""
        if self.path.is_dir():
            return {f.relative_to(self.path).as_posix() for f in files_below(self.path, set())}
        check_sizes(self.archive, self.path)
        names = self.archive.namelist()
        marks = (name for name in names if PurePosixPath(name).name in GROUP_MARKS)
        self.root = "".join(min(marks, key=len).rpartition("/")[:2])
        return {name.removeprefix(self.root) for name in names if name.startswith(self.root)}

    def _reader(self) -> Callable[[str], bytes]:
        """A function from a name in the group to that file's bytes, which threads may share."""
        if self.path.is_dir():
            return lambda name: (self.path / name).read_bytes()
        archive = self.archive
        return lambda name: archive.read(self.root + name)

    def _list(self) -> None:
        if ".zgroup" not in self.names:
            raise Refusal("is in Zarr format 3; write it with zarr_format=2")
        for key in sorted(n.removesuffix("/.zarray") for n in self.names if n.endswith("/.zarray")):
            with blaming(f"{self.path}, {key!r}"):
                check_nesting(key.count("/"))
                header = self.headers[key] = json.loads(self._reader()(f"{key}/.zarray"))
                shape, chunks, code = header["shape"], header["chunks"], header["dtype"]
                if min(shape, default=0) < 0 or min(chunks, default=1) < 1:
                    raise ValueError(f"the shape {shape} or the chunks {chunks} are impossible")
                dtype = np.dtype(code if isinstance(code, str) else "O")
                self.grids[key] = ChunkGrid(tuple(shape), tuple(chunks), dtype)
                self.declare(key, tuple(shape), dtype)

    def _chunk_name(self, key: str, corner: Shape) -> str:
        index = (start // side for start, side in zip(corner, self.grids[key].chunk, strict=True))
        return (self.headers[key].get("dimension_separator") or ".").join(map(str, index))

    def check_written(self, key: str, rows: np.ndarray) -> None:
        """To zarr a missing chunk is one of fill values, so a partial copy would go unnoticed."""
        grid = self.grids[key]
        if grid.band_bytes > MOST_BAND_BYTES or grid.across > len(self.names):
            raise Refusal(
                f"declares chunks that it lacks, or over {MOST_BAND_BYTES:,} bytes of them"
            )
        for corner in grid.corners(np.unique(rows - rows % grid.height).tolist()):
            if f"{key}/{(chunk := self._chunk_name(key, corner))}" not in self.names:
                raise Refusal(
                    f"its chunk {chunk} is missing. If that held only the fill value, "
                    "write the array with write_empty_chunks=True"
                )

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        header, grid, read = self.headers[key], self.grids[key], self._reader()
        configs = [header["compressor"], *reversed(header.get("filters") or ())]
        decoders = [allowed_decoder(config) for config in configs if config]

        def decode(corner: Shape) -> np.ndarray:
            if (name := f"{key}/{self._chunk_name(key, corner)}") not in self.names:
                # Rewards may be sparse, and a chunk may lie between the rows that are wanted.
                return np.full(grid.chunk, header.get("fill_value") or 0, grid.dtype)
            data = read(name)
            for decoder in decoders:
                data = decoder(data)
            return np.frombuffer(data, grid.dtype).reshape(grid.chunk, order=header["order"])

        return grid.bands(start, stop, decode)
