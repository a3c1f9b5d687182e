"""The files of a checkpoint: chunks that never change, and a manifest that is replaced whole."""

import json
import mmap
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.torch
from filelock import FileLock
from zlib_ng.zlib_ng import crc32  # zlib's own is slower than a fast disk

from gpubuf.errors import FormatError
from gpubuf_kernels.dtypes import to_numpy

FORMAT, VERSION = "gpubuf checkpoint", 1
MANIFEST = "manifest.json"
CHUNK_NAME = re.compile(r"gpubuf-[0-9a-f]{32}-\d+\.safetensors")
PIECE_BYTES = 2 << 20  # checksummed while it is in the cache

Json: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, np.ndarray]


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    manifest = Path(path).expanduser() / MANIFEST
    return manifest.is_file() and FORMAT.encode() in manifest.read_bytes()


def entries(shard: Json) -> Iterator[Json]:
    """The manifest's entry for each of a shard's files."""
    yield from (shard[key] for key in ("cursors", "extra") if key in shard)
    for chunks in shard["tracks"].values():
        yield from chunks


def _checksum(shards: Any) -> int:
    return crc32(json.dumps(shards, sort_keys=True, separators=(",", ":")).encode())


def _checksum_of_file(path: Path) -> int:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
        with suppress(AttributeError, OSError):  # Linux then reads 2 MB at a time
            pages.madvise(mmap.MADV_HUGEPAGE)
        return crc32(pages)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.manifest = self.path / MANIFEST

    def shards(self) -> list[Json]:
        """The manifest's description of each buffer."""
        if not self.path.exists():
            raise FileNotFoundError(f"there is no checkpoint at {self.path}")
        if not self.manifest.is_file():
            raise FormatError(
                f"{self.path} is not a complete checkpoint: it has no {MANIFEST}. If it is a "
                "dataset, use gpubuf.read."
            )
        try:
            manifest = json.loads(self.manifest.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{self.manifest} is damaged: {error}") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise FormatError(f"{self.manifest} is not the manifest of a {FORMAT}")
        if manifest.get("version") != VERSION:
            raise FormatError(
                f"{self.manifest} has format version {manifest.get('version')!r}, and this release "
                f"reads version {VERSION}; a newer gpubuf may open it"
            )
        if manifest.get("crc32") != _checksum(manifest.get("shards")):
            raise FormatError(f"{self.manifest} is damaged: its checksum does not match")
        return manifest["shards"]

    def shards_if_any(self) -> list[Json]:
        """A manifest that cannot be read is an error even here, so that it is never overwritten."""
        return self.shards() if self.manifest.exists() else []

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keep other savers out. Before and after, remove chunks that the manifest lacks."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / "gpubuf.lock"):
            self._sweep()
            try:
                yield
            finally:
                self._sweep()

    def _sweep(self) -> None:
        needed = {entry["file"] for shard in self.shards_if_any() for entry in entries(shard)}
        for name in os.listdir(self.path):
            if name not in needed and CHUNK_NAME.fullmatch(name):
                (self.path / name).unlink()

    def commit(self, shards: list[Json]) -> None:
        """The one moment at which the checkpoint changes."""
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "crc32": _checksum(shards),
            "shards": shards,
        }
        draft = self.path / "gpubuf-manifest.draft"
        _write_durably(draft, [json.dumps(manifest).encode()])
        self._sync()  # the chunks' names must reach the disk before the manifest's does
        draft.replace(self.manifest)
        self._sync()

    def _sync(self) -> None:
        if os.name == "posix":  # elsewhere a folder cannot be opened
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def write(self, token: str, number: int, tensors: Tensors) -> Json:
        """Write a chunk, and return its entry for the manifest."""
        name = f"gpubuf-{token}-{number}.safetensors"
        size, checksum = _write_durably(self.path / name, _safetensors(tensors))
        return {"file": name, "bytes": size, "crc32": checksum}

    def keep_aside(self) -> Path:
        """Give the present checkpoint a folder of its own inside this one."""
        aside = Path(
            tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-%H%M%S-"), dir=self.path)
        )
        shutil.copymode(self.path, aside)
        shards = self.shards()
        for name in {entry["file"] for shard in shards for entry in entries(shard)}:
            if CHUNK_NAME.fullmatch(name) and (self.path / name).exists():
                try:
                    os.link(self.path / name, aside / name)
                except OSError:  # this file system has no links
                    shutil.copyfile(self.path / name, aside / name)
        Folder(aside).commit(shards)
        return aside

    def read(self, entry: Json, verify: bool = True) -> Tensors:
        """Check a chunk and map it. Changes to the arrays do not reach the file."""
        path = self.path / entry["file"]
        if not CHUNK_NAME.fullmatch(entry["file"]) or not path.is_file():
            raise FormatError(f"the chunk {path} is missing")
        size, checksum = entry["bytes"], entry["crc32"]
        if path.stat().st_size != size or (verify and _checksum_of_file(path) != checksum):
            raise FormatError(f"the chunk {path} is damaged: its size or checksum does not match")
        try:
            tensors = safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise FormatError(f"the chunk {path} is damaged: {error}") from None
        return {key: to_numpy(value) for key, value in tensors.items()}

    def fingerprint(self, entry: Json) -> tuple[int, int] | None:
        """Changes if a chunk is removed or rewritten."""
        try:
            status = (self.path / entry["file"]).stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


def _safetensors(tensors: Tensors) -> Iterator[Any]:
    """A file's bytes, straight from the arrays.

    The library's writers go through a copy or a temporary file. That tripled a save's time.
    """
    arrays = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # keeps each aligned
    header, offset = {}, 0
    for name, array in arrays:
        kind = "BF" if array.dtype.names else array.dtype.kind.upper()
        dtype = "BOOL" if kind == "B" else f"{kind}{8 * array.itemsize}"
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, array in arrays:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        yield from (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))


def _write_durably(path: Path, pieces: Iterable[Any]) -> tuple[int, int]:
    """Returns the file's size and checksum."""
    checksum = 0
    with open(path, "wb") as file:
        for piece in pieces:
            checksum = crc32(piece, checksum)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        return file.tell(), checksum
