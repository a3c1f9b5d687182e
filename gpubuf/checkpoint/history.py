"""What a buffer remembers of a checkpoint, so that the next save writes only the difference."""

from typing import NamedTuple

import numpy as np

from gpubuf._store.storage import Storage
from gpubuf.checkpoint.folder import Folder, Json, Tensors
from gpubuf.checkpoint.runs import Runs
from gpubuf.checkpoint.tracks import Track
from gpubuf_kernels.dtypes import to_numpy

SPARE_CHUNKS = 32


class SavedChunk(NamedTuple):
    entry: Json
    fingerprint: tuple[int, int] | None
    rows: int
    newest: np.ndarray  # [E]: the chunk is dead once each env's oldest id is past this

    @classmethod
    def of(cls, folder: Folder, entry: Json, chunk: Tensors, envs: int) -> "SavedChunk":
        runs = Runs.in_chunk(chunk)
        return cls(entry, folder.fingerprint(entry), runs.size, runs.newest(envs))


class History(NamedTuple):
    epoch: int  # rows stamped later than this were written back after the save
    highs: dict[str, np.ndarray]
    chunks: dict[str, list[SavedChunk]]

    @classmethod
    def begin(cls, storage: Storage, tracks: dict[str, Track]) -> "History":
        epoch = int(storage.writers[0].epoch)
        for writer in storage.writers:
            writer.epoch += 1
        highs = {name: track.high for name, track in tracks.items()}
        return cls(epoch, highs, {name: [] for name in tracks})


class Difference(NamedTuple):
    """How to bring one track's chunks up to date."""

    kept: list[SavedChunk]
    patched: np.ndarray  # ids that were saved, and have been written back since
    low: np.ndarray  # [E]: where the unsaved ids begin


def difference(folder: Folder, history: History | None, name: str, track: Track) -> Difference:
    everything = Difference([], np.zeros(0, np.int64), track.low)
    if history is None:
        return everything
    kept = [chunk for chunk in history.chunks[name] if (chunk.newest >= track.low).any()]
    if any(folder.fingerprint(chunk.entry) != chunk.fingerprint for chunk in kept):
        return everything
    low, patched = np.maximum(history.highs[name], track.low), everything.patched
    if track.stamps is not None:
        rows = np.flatnonzero(to_numpy(track.stamps > history.epoch))
        oldest = track.low[rows % len(low)]
        patched = oldest + (rows - oldest) % len(track.stamps)
        patched = patched[patched < low[rows % len(low)]]
    # Dead and superseded rows, and tiny files, may pile up only so far.
    live = track.size(track.low)
    stored = sum(chunk.rows for chunk in kept) + len(patched) + track.size(low)
    crowded = len(kept) > SPARE_CHUNKS + 2 * live // track.chunk_rows
    return everything if stored > 2 * live or crowded else Difference(kept, patched, low)
