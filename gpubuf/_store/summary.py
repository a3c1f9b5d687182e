"""What a buffer holds, for people to read. The caller holds the lock."""

from collections.abc import Iterator

import numpy as np

from gpubuf._store.episodes import episodes_of, returns_of
from gpubuf._store.storage import Storage
from gpubuf.fields import Image
from gpubuf_kernels.codec.archive import Archive, first_unit
from gpubuf_kernels.dtypes import to_numpy


def live_units(storage: Storage, archive: Archive) -> tuple[np.ndarray, np.ndarray]:
    """For each env, the first unit that is still needed, and the next to be written."""
    ledger, place = storage.ledger, archive.cursor.device
    first = first_unit(archive, ledger.oldest.to(place), ledger.head.to(place))
    return to_numpy(first), to_numpy(archive.cursor).copy()


def compression_ratio(storage: Storage, name: str) -> float:
    """The live frames' raw bytes over the bytes that hold them, their index included."""
    ring, count = storage.rings[name], int(storage.ledger.lengths().sum())
    assert ring.archive is not None
    first, end = live_units(storage, ring.archive)
    used = int((end - first).sum()) * ring.archive.geometry.unit
    used += count * ring.archive.entries[0].nbytes
    return count * ring.field.nbytes / used if count else float("nan")


def spread(values: np.ndarray) -> str:
    parts = {"mean": values.mean(), "min": values.min(), "median": np.median(values)}
    return ", ".join(f"{name} {v:,.6g}" for name, v in (parts | {"max": values.max()}).items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def contents(storage: Storage) -> Iterator[str]:
    """A line for each field, then the episodes."""
    filled = storage.ledger.lengths().any()
    for name, field in storage.fields.items():
        kind = f"Image {field.layout}" if isinstance(field, Image) else str(field.dtype)
        parts = [f"{name!r}: {kind.removeprefix('torch.')} {list(field.shape)}"]
        if storage.rings[name].addresses is not None:
            parts.append("mapped from its checkpoint")
        elif (store := field.store or storage.store) != "device":
            parts.append(f"in {store}")
        if storage.rings[name].archive and filled:
            parts.append(f"compressed {compression_ratio(storage, name):.1f} times")
        yield ", ".join(parts)
    if storage.ledger.episodic and filled:
        episodes = episodes_of(storage)
        count = len(episodes.lengths)
        yield f"{counted(count, 'episode')}: {spread(to_numpy(episodes.lengths))} steps"
        if "reward" in storage.fields:
            returns = returns_of(storage, episodes).reshape(count, -1).sum(1)
            yield f"returns: {spread(to_numpy(returns))}"
