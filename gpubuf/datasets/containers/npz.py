"""NumPy's zip archives, decompressed a slice at a time so that no array need fit in memory."""

import io
import math
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from gpubuf.datasets.containers.column import SLICE_BYTES, File, Shape
from gpubuf.datasets.refusals import Refusal, blaming

VERIFY_BYTES = 64 << 20  # a longer unread tail is not decompressed just for its checksum
ENTRY = b"PK\x01\x02"  # opens each entry of an archive's list of members
MOST_INFLATION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # deflate can do no better


class Member(NamedTuple):
    """One array of the archive."""

    info: zipfile.ZipInfo
    header: int  # bytes before the first row
    shape: Shape
    fortran: bool
    dtype: np.dtype


@lru_cache(maxsize=256)  # a folder of episodes repeats a few headers, and parsing them is slow
def parse_header(header: bytes) -> tuple[Shape, bool, np.dtype]:
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def check_sizes(archive: zipfile.ZipFile, path: Path) -> None:
    """Refuse members that share their bytes, or claim more than those could unpack to."""
    if sum(info.compress_size for info in archive.infolist()) > path.stat().st_size:
        raise Refusal("its members overlap, or it is cut off")
    for info in archive.infolist():
        if ENTRY in info.extra + info.comment:  # a damaged length has swallowed the next entries
            raise Refusal("its list of members is damaged")
        if info.compress_type not in MOST_INFLATION:
            raise Refusal(f"{info.filename!r} has a compression other than deflate")
        if info.file_size > info.compress_size * MOST_INFLATION[info.compress_type]:
            raise Refusal(f"{info.filename!r} declares more bytes than it holds")


def skip_to(stream: IO[bytes], position: int) -> None:
    """Not `seek`, which may switch the checksum off."""
    while (left := position - stream.tell()) > 0:
        if not stream.read(min(left, SLICE_BYTES)):
            raise EOFError("the array ends early")


class Npz(File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.members: dict[str, Member] = {}
        with zipfile.ZipFile(path) as archive:
            check_sizes(archive, path)
            for info in archive.infolist():
                with archive.open(info) as stream:  # also checks the name against its second copy
                    if info.filename.endswith(".npy"):
                        self._list(info, stream)
                    else:
                        self.groups.append(info.filename)

    def _list(self, info: zipfile.ZipInfo, stream: IO[bytes]) -> None:
        header = stream.read(12)
        size = 10 + header[8] + 256 * header[9] + (0 if header[6] == 1 else 2)
        shape, fortran, dtype = parse_header(header + stream.read(max(0, size - 12)))
        if not dtype.hasobject and size + math.prod(shape) * dtype.itemsize != info.file_size:
            raise ValueError(f"{info.filename!r} is not as long as its shape {shape} says")
        key = info.filename.removesuffix(".npy")
        self.members[key] = Member(info, size, shape or (1,), fortran, dtype)
        self.declare(key, shape, dtype)

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        info, header, (rows, *shape), fortran, dtype = self.members[key]
        if fortran:  # every row is spread over the whole member
            start, stop = 0, rows
        row_bytes = math.prod(shape) * dtype.itemsize
        position = header + start * row_bytes
        archive = self.opened(self.path, lambda: zipfile.ZipFile(self.path))
        if key in self.handles and self.handles[key].tell() > position:
            self.handles.pop(key).close()
        skip_to(stream := self.opened(key, lambda: archive.open(info)), position)
        values = np.frombuffer(stream.read((stop - start) * row_bytes), dtype)
        return start, values.reshape(stop - start, *shape, order="F" if fortran else "C")

    def verify(self) -> None:
        for key, member in self.members.items():
            stream, size = self.handles.get(key), member.info.file_size
            if stream is not None and size - stream.tell() <= VERIFY_BYTES:
                with blaming(f"{self.path}, {key!r}"):
                    skip_to(stream, size)
