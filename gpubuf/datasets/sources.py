"""From what the user names to runs: find the files, open them and recognise their format."""

import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from gpubuf._threads import progress
from gpubuf.buffer import Buffer
from gpubuf.checkpoint import is_checkpoint
from gpubuf.datasets.align import Run, Unopened
from gpubuf.datasets.containers import zarrs
from gpubuf.datasets.containers.arrow import Arrow
from gpubuf.datasets.containers.buffers import Stored, mapped_checkpoint
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.containers.npz import Npz
from gpubuf.datasets.containers.pickles import OPENERS, Pickle
from gpubuf.datasets.containers.spool import NestedSteps, Spool
from gpubuf.datasets.formats import FORMATS, recognise
from gpubuf.datasets.formats.lerobot_meta import INFO, LeRobotFolder
from gpubuf.datasets.refusals import Refusal, blaming
from gpubuf.errors import FormatError

PathName = str | os.PathLike
Source = PathName | Iterable[PathName] | Buffer | Iterable[NestedSteps]

CONTAINER_SIGNATURES: dict[tuple[bytes, ...], type[File]] = {
    (b"PK",): Npz,
    (b"\x89HDF",): Hdf5,
    (b"ARROW1", b"PAR1"): Arrow,
    (b"\x80", *OPENERS): Pickle,
}
KINDS = "npz, hdf5, pickle, Arrow, Parquet or zarr"
DATA_FILE = re.compile(
    r".*\.(npz|h5|hdf5?|arrow|parquet|zarr\.zip|(pkl|pickle)(\.xz|\.gz)?)", re.I | re.S
)


class Scan(NamedTuple):
    where: str  # for messages
    format: str
    paths: Sequence[Path]
    entries: Sequence[Run | Unopened]


def natural(path: Path) -> list[str | int]:
    """A sort key under which 9 comes before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]


def folder_container(folder: Path) -> type[File] | None:
    """Some datasets are a folder, which is then not searched for others."""
    if (folder / INFO).is_file():
        return LeRobotFolder
    return zarrs.Zarr if any((folder / mark).is_file() for mark in zarrs.GROUP_MARKS) else None


def data_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The data files in and below a folder. Hidden files and those of other kinds are strays."""
    if (real := folder.resolve()) in seen:  # links can form a loop
        return
    seen.add(real)
    with blaming(folder):
        if folder_container(folder):
            yield folder
            return
        entries = sorted(sorted(folder.iterdir()), key=natural)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from data_files(entry, seen)
        elif DATA_FILE.fullmatch(entry.name):
            yield entry


def without_aliases(paths: list[Path]) -> list[Path]:
    """A file with several names, such as a link to the latest episode, keeps only its own."""
    owners: dict[object, Path] = {}
    for path in sorted(paths, key=Path.is_symlink):
        status = path.stat() if path.exists() else None
        owners.setdefault(
            (status.st_dev, status.st_ino) if status and status.st_ino else path, path
        )
    kept = set(owners.values())
    return [path for path in paths if path in kept]


def find_files(paths: PathName | Iterable[PathName]) -> list[Path]:
    files = []
    for given in [paths] if isinstance(paths, PathName) else paths:
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        found = (
            list(data_files(path, set())) if path.is_dir() and not is_checkpoint(path) else [path]
        )
        if not found:
            raise FormatError(f"{path}: holds no {KINDS} files")
        files += found
    return without_aliases(files)


def open_file(path: Path) -> File:
    if is_checkpoint(path):
        return mapped_checkpoint(path)
    with blaming(path):
        if container := folder_container(path):
            return container(path)
        if not path.is_file():
            raise Refusal("is a broken link, or not a regular file")
        with path.open("rb") as handle:
            head = handle.read(8)
        if not head:
            raise Refusal("is empty")
        if head.startswith(b"PK") and path.suffix != ".npz" and zarrs.is_zipped_zarr(path):
            return zarrs.Zarr(path)
        for signatures, container in CONTAINER_SIGNATURES.items():
            if head.startswith(signatures):
                return container(path)
        if path.suffix.lower() in (".h5", ".hdf5"):  # its signature may follow a user block
            return Hdf5(path)
        raise Refusal(f"unknown kind of file: not {KINDS}")


def opened_in_turn(paths: Sequence[Path], cleanup: ExitStack) -> Generator[File, None, None]:
    with progress("scanning", len(paths), "file") as bar:
        for path in paths:
            yield (file := cleanup.enter_context(closing(open_file(path))))
            file.close()  # there may be thousands
            bar.update()


def scan(source: Source, format: str | None, cleanup: ExitStack) -> Scan:
    """A source's episodes, from its headers and flags. `cleanup` closes its files."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {sorted(FORMATS)}, not {format!r}")
    if isinstance(source, Mapping):
        raise TypeError("source is one mapping; to read it as an episode, put it in a list")
    items: Iterator[Any] = iter([source] if isinstance(source, PathName | Buffer) else source)
    if (head := next(items, None)) is None:
        raise ValueError("the source is empty: it has no paths and no episodes")
    items, paths = chain([head], items), []
    files: Iterator[File]
    if isinstance(head, PathName):
        paths = find_files(items)
        files = cleanup.enter_context(closing(opened_in_turn(paths, cleanup)))
    elif format not in (None, "gpubuf"):
        raise ValueError(f"format={format!r} is for files; buffers and episodes are aligned")
    else:
        files = (Stored([b]) for b in items) if isinstance(head, Buffer) else iter([Spool(items)])
    first = next(files)
    name = format or recognise(first)

    def checked(file: File) -> File:
        if format is None and (other := recognise(file)) != name:
            raise FormatError(f"mixed formats: {first.path} is {name}, but {file.path} is {other}")
        return file

    entries = list(FORMATS[name].scan(chain([first], map(checked, files))))
    where = str(first.path) + " and the files after it" * (len(paths) > 1)
    return Scan(where, name, paths, entries)
