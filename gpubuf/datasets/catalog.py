"""From paths to runs: find the files, open them and recognise their format."""

import itertools
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from types import ModuleType

from gpubuf.datasets import (
    d4rl,
    dreamer,
    dreamerv3,
    exorl,
    macaw,
    maniskill,
    minari,
    ogbench,
    robomimic,
    storm,
    vd4rl,
)
from gpubuf.datasets.align import Run
from gpubuf.datasets.arrow import Arrow
from gpubuf.datasets.columns import File, blaming
from gpubuf.datasets.hdf5 import Hdf5
from gpubuf.datasets.npz import Npz
from gpubuf.datasets.pickles import OPENERS, Pickle
from gpubuf.errors import FormatError
from gpubuf.work import progress

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

# Each has matches(file) and scan(files). The first that matches wins.
FORMATS: dict[str, ModuleType] = {
    "storm": storm,
    "vd4rl": vd4rl,
    "dreamerv3": dreamerv3,
    "exorl": exorl,
    "dreamer": dreamer,
    "ogbench": ogbench,
    "macaw": macaw,
    "d4rl": d4rl,
    "minari": minari,
    "robomimic": robomimic,
    "maniskill": maniskill,
}
SIGNATURES: dict[tuple[bytes, ...], type[File]] = {
    (b"PK",): Npz,
    (b"\x89HDF",): Hdf5,
    (b"ARROW1", b"PAR1"): Arrow,
    (b"\x80", *OPENERS): Pickle,
}
DATA_FILE = re.compile(r".*\.(npz|h5|hdf5?|arrow|parquet|(pkl|pickle)(\.xz|\.gz)?)", re.I | re.S)
PICKLE_BYTES = 96 << 20  # of unpickled arrays kept from the scan, to save loading them twice


def natural(path: Path) -> list[str | int]:
    """A sort key under which 9 comes before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))]


def walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The data files in and below a folder. Hidden files and those of other kinds are strays."""
    if (real := folder.resolve()) in seen:  # links can form a loop
        return
    seen.add(real)
    with blaming(folder):
        entries = sorted(sorted(folder.iterdir()), key=natural)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from walk(entry, seen)
        elif DATA_FILE.fullmatch(entry.name):
            yield entry


def find_files(paths: Paths) -> list[Path]:
    files = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        found = list(walk(path, set())) if path.is_dir() else [path]
        if not found:
            hint = "; a checkpoint opens with Buffer.load" * (path / "manifest.json").exists()
            raise FormatError(f"{path}: holds no npz, hdf5, pickle, Arrow or Parquet files{hint}")
        files += found
    if not files:
        raise ValueError("the list of paths is empty")
    return files


def open_file(path: Path) -> File:
    if not path.is_file():
        raise FormatError(f"{path}: is a broken link, or not a regular file")
    with blaming(path):
        with path.open("rb") as handle:
            head = handle.read(8)
        if not head:
            raise FormatError(f"{path}: is empty")
        for signatures, container in SIGNATURES.items():
            if head.startswith(signatures):
                return container(path)
        if path.suffix.lower() in (".h5", ".hdf5"):  # its signature may follow a user block
            return Hdf5(path)
    raise FormatError(f"{path}: unknown kind of file: not npz, hdf5, pickle, Arrow or Parquet")


def recognise(file: File) -> str:
    for name, module in FORMATS.items():
        if module.matches(file):
            return name
    keys = list(dict.fromkeys(key.split("/")[0] for key in [*file.columns, *file.groups]))
    cause = f"unknown format; it holds {keys[:12]}" if keys else "is empty: it holds no arrays"
    raise FormatError(f"{file.path}: {cause}")


def open_in_turn(paths: list[Path]) -> Generator[File, None, None]:
    """Each file is open while it is described, and closed after: there may be thousands."""
    held = 0
    with progress("scanning", len(paths), "file") as bar:
        for path in paths:
            file = open_file(path)
            try:
                yield file
            finally:
                held += file.nbytes if isinstance(file, Pickle) else 0
                if not (isinstance(file, Pickle) and (held <= PICKLE_BYTES or len(paths) == 1)):
                    file.close()
            bar.update()


def scan(paths: list[Path], format: str | None) -> tuple[str, list[Run]]:
    """The format of the files, and their episodes. Reads headers and flags, but few payloads."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {sorted(FORMATS)}, not {format!r}")
    with closing(open_in_turn(paths)) as files:
        first = next(files)
        name = format or recognise(first)

        def checked(file: File) -> File:
            if format is None and (other := recognise(file)) != name:
                raise FormatError(
                    f"mixed formats: {first.path} is {name}, but {file.path} is {other}"
                )
            # The two share their keys but not their alignment, so nothing else would fail.
            if name == "dreamer" and dreamerv3.matches(file):
                raise FormatError(f"{file.path}: is a DreamerV3 chunk; its format is 'dreamerv3'")
            return file

        return name, list(FORMATS[name].scan(map(checked, itertools.chain([first], files))))
