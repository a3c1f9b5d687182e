"""NumPy's zip archives, decompressed a slice at a time so that no array need fit in memory."""

import io
import math
import struct
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gpubuf.datasets.columns import File, Shape, blaming

READ_BYTES = 256 << 10
VERIFY_BYTES = 64 << 20  # a longer unread tail is not decompressed just for its checksum


class Member(NamedTuple):
    """Where one array lies in the archive."""

    offset: int
    packed: int
    size: int
    crc: int
    deflated: bool
    header: int = 0  # bytes before the first row
    fortran: Shape | None = None  # the whole shape, if stored column-major


class Stream:
    """A position in a member's decompressed bytes. It holds no file handle between reads."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self.consumed = self.position = self.crc = 0

    def next(self, handle: BinaryIO, most: int) -> bytes:
        """Between 1 and `most` further bytes."""
        member, data = self.member, b""
        most = min(most, READ_BYTES)
        while not data:
            packed = self.inflater.unconsumed_tail
            if not packed:
                handle.seek(member.offset + self.consumed)
                wanted = max(most, 512) if member.deflated else most
                packed = handle.read(min(wanted, member.packed - self.consumed))
                self.consumed += len(packed)
            data = self.inflater.decompress(packed, most) if member.deflated else packed
            if not data and (not packed or self.inflater.eof):
                raise EOFError("the array ends early")
        self.position += len(data)
        self.crc = zlib.crc32(data, self.crc)
        if self.position == member.size and self.crc != member.crc:
            raise ValueError("its checksum does not match")
        return data

    def skip_to(self, handle: BinaryIO, position: int) -> None:
        while self.position < position:
            self.next(handle, position - self.position)

    def read_into(self, handle: BinaryIO, out: memoryview) -> None:
        while len(out):
            data = self.next(handle, len(out))
            out[: len(data)] = data
            out = out[len(data) :]

    def read(self, handle: BinaryIO, size: int) -> bytes:
        out = bytearray(size)
        self.read_into(handle, memoryview(out))
        return bytes(out)


@lru_cache(maxsize=256)  # a folder of episodes repeats a few headers, and parsing them is slow
def parse_header(header: bytes) -> tuple[Shape, bool, np.dtype]:
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


class Npz(File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.members: dict[str, Member] = {}
        self.streams: dict[str, Stream] = {}
        with path.open("rb") as handle, zipfile.ZipFile(handle) as archive:
            for info in archive.infolist():
                self._list(handle, info)

    def _list(self, handle: BinaryIO, info: zipfile.ZipInfo) -> None:
        handle.seek(info.header_offset)
        name_size, extra_size = struct.unpack("<26xHH", handle.read(30))
        # Names have no checksum, but each is written twice.
        if info.filename not in map(handle.read(name_size).decode, ("cp437", "utf-8")):
            raise ValueError(f"the name {info.filename!r} is corrupt")
        if not info.filename.endswith(".npy"):
            return
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{info.filename!r} has a compression that NumPy does not write")
        offset = info.header_offset + 30 + name_size + extra_size
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        member = Member(offset, info.compress_size, info.file_size, info.CRC, deflated)
        stream = Stream(member)
        header = stream.read(handle, 12)
        size = 10 + header[8] + 256 * header[9] + (0 if header[6] == 1 else 2)
        shape, fortran, dtype = parse_header(header + stream.read(handle, size - 12))
        if not dtype.hasobject and size + math.prod(shape) * dtype.itemsize != member.size:
            raise ValueError(f"{info.filename!r} is not as long as its shape {shape} says")
        key = info.filename.removesuffix(".npy")
        self.members[key] = member._replace(header=size, fortran=shape if fortran else None)
        self.declare(key, shape, dtype)

    def read(self, key: str, start: int, out: np.ndarray) -> None:
        member = self.members[key]
        if member.fortran is None:
            self._read_bytes(key, member.header + start * (out.nbytes // len(out)), out)
        else:  # every row is spread over the whole member
            whole = np.empty(member.fortran[::-1], out.dtype)
            self._read_bytes(key, member.header, whole)
            out[:] = whole.T[start : start + len(out)]

    def _read_bytes(self, key: str, position: int, out: np.ndarray) -> None:
        stream = self.streams.pop(key, None)
        if stream is None or stream.position > position:
            stream = Stream(self.members[key])
        with self.path.open("rb", buffering=0) as handle:
            stream.skip_to(handle, position)
            stream.read_into(handle, out.reshape(-1).view(np.uint8).data)
        if stream.position < stream.member.size:
            self.streams[key] = stream

    def verify(self) -> None:
        for key, stream in self.streams.items():
            if stream.member.size - stream.position <= VERIFY_BYTES:
                with blaming(f"{self.path}, {key!r}"), self.path.open("rb") as handle:
                    stream.skip_to(handle, stream.member.size)

    def close(self) -> None:
        self.streams.clear()
