"""Writing a checkpoint."""

import os
import uuid
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from gpubuf.buffer import Buffer
from gpubuf.checkpoint.extra import encode
from gpubuf.checkpoint.folder import Folder, Json, Tensors
from gpubuf.checkpoint.history import History, SavedChunk, difference
from gpubuf.checkpoint.state import cursors_of, describe, tracks_of
from gpubuf.work import ahead, progress

WRITERS = 3  # while one waits for the disk, the others copy and checksum


def save(buffer: Buffer, path: str | os.PathLike[str], extra: Any = None) -> None:
    folder = Folder(path)
    with folder.saving():
        shard, history = write_shard(buffer, folder, extra)
        folder.commit([shard])
        buffer.saves[folder.path] = history


def write_shard(buffer: Buffer, folder: Folder, extra: Any) -> tuple[Json, History]:
    """Write the chunks that the folder lacks. Nothing names them until the shard is committed.

    Adding waits meanwhile, so the shard is one moment. Sampling goes on between chunks.
    """
    token, guard = uuid.uuid4().hex, buffer.backend.guard
    extras: Tensors = {}
    encoded = encode(buffer.extra if extra is None else extra, extras)
    with buffer.writing:
        with guard():
            cursors = cursors_of(buffer)
            tracks = tracks_of(buffer, cursors)
            earlier = buffer.saves.get(folder.path)
            changes = {name: difference(folder, earlier, name, tracks[name]) for name in tracks}
            history = History.begin(buffer, tracks)

        def blocks() -> Iterator[tuple[str, np.ndarray]]:
            for name, (_, patched, low) in changes.items():
                size = tracks[name].chunk_rows
                patches = (patched[start : start + size] for start in range(0, len(patched), size))
                yield from ((name, ids) for ids in chain(patches, tracks[name].blocks(low)))

        def packed() -> Iterator[tuple[int, str, np.ndarray, Tensors]]:
            for number, (name, ids) in enumerate(blocks(), 2):
                with guard():
                    chunk = tracks[name].pack(ids)
                yield number, name, ids, chunk

        def write(job: tuple[int, str, np.ndarray, Tensors]) -> tuple[str, SavedChunk]:
            number, name, ids, chunk = job
            entry = folder.write(token, number, chunk)
            return name, SavedChunk.of(folder, entry, ids, buffer.num_envs)

        total = 0
        for name, (kept, patched, low) in changes.items():
            history.chunks[name].extend(kept)
            total += (len(patched) + tracks[name].count(low)) * tracks[name].row_bytes
        with progress("saving", total) as bar:
            for name, chunk in ahead(write, packed(), WRITERS):
                history.chunks[name].append(chunk)
                bar.update(chunk.rows * tracks[name].row_bytes)
        shard = describe(buffer)
    shard["cursors"] = folder.write(token, 0, cursors)
    if encoded is not None:
        shard["extra"] = folder.write(token, 1, extras) | {"value": encoded}
    shard["tracks"] = {name: [c.entry for c in chunks] for name, chunks in history.chunks.items()}
    return shard, history
