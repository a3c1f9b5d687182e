"""Writing a checkpoint."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from gpubuf._store import signals
from gpubuf._store.storage import Storage
from gpubuf._threads import ahead, progress
from gpubuf.checkpoint.extra import decode, encode
from gpubuf.checkpoint.folder import Folder, Json, Tensors
from gpubuf.checkpoint.history import History, SavedChunk, difference
from gpubuf.checkpoint.runs import in_blocks
from gpubuf.checkpoint.state import cursors_of, describe
from gpubuf.checkpoint.tracks import tracks_of

WRITERS = 3  # while one waits for the disk, the others copy and checksum


def save(storage: Storage, path: str | os.PathLike[str], extra: Any, overwrite: bool) -> None:
    folder = Folder(path)
    # A handler that saves must not meet this save halfway, so it runs afterwards.
    with signals.deferred() as allow_interrupt, storage.paused(), folder.saving():
        shard, history = write_shard(storage, folder, extra, allow_interrupt)
        replace(folder, [shard], overwrite or all(continued(storage, folder)))
        remember(storage, folder, shard, history)


def continued(storage: Storage, folder: Folder) -> list[bool]:
    """For each shard in the folder, whether this storage has gone on from it."""
    return [shard["cursors"]["file"] in storage.lineage for shard in folder.shards_if_any()]


def replace(folder: Folder, shards: list[Json], dispensable: bool) -> None:
    """Commit the shards. Unless the folder's checkpoint is dispensable, it is kept aside."""
    aside = None if dispensable else folder.keep_aside()
    folder.commit(shards)
    if aside:
        warnings.warn(
            f"{folder.path} held a checkpoint that this buffer does not continue. It is now in "
            f"{aside}. Pass overwrite=True to delete such checkpoints instead.",
            stacklevel=4,
        )


def remember(storage: Storage, folder: Folder, shard: Json, history: History) -> None:
    storage.saves[folder.path] = history
    storage.lineage.append(shard["cursors"]["file"])


def write_shard(
    storage: Storage, folder: Folder, extra: Any, allow_interrupt: Callable[[], None]
) -> tuple[Json, History]:
    """Write the chunks that the folder lacks. Nothing names them until the shard is committed.

    The caller has paused the storage, so the shard is one moment. Sampling goes on between chunks.
    """
    token, device = uuid.uuid4().hex, storage.device
    extras: Tensors = {}
    encoded = encode(storage.extra if extra is None else extra, extras)
    if extra is not None:  # as it is now: a state dict's tensors go on changing
        storage.extra = decode(encoded, extras)
    with device.lock, device:
        cursors = cursors_of(storage)
        tracks = tracks_of(storage, cursors)
        earlier = storage.saves.get(folder.path)
        changes = {name: difference(folder, earlier, name, tracks[name]) for name in tracks}
        history = History.begin(storage, tracks)

    def chunks() -> Iterator[tuple[str, Tensors]]:
        for name, (_, patched, low) in changes.items():
            track = tracks[name]
            for runs in chain(in_blocks(patched, track.chunk_rows), track.blocks(low)):
                allow_interrupt()
                with device.lock, device:
                    chunk = track.pack(runs)
                yield name, chunk

    def write(job: tuple[int, tuple[str, Tensors]]) -> tuple[str, SavedChunk]:
        number, (name, chunk) = job
        entry = folder.write(token, number, chunk)
        return name, SavedChunk.of(folder, entry, chunk, storage.ledger.envs)

    total = 0
    for name, (kept, patched, low) in changes.items():
        history.chunks[name].extend(kept)
        total += (len(patched) + tracks[name].size(low)) * tracks[name].row_bytes
    with progress("saving", total) as bar:
        for name, chunk in ahead(write, enumerate(chunks(), 2), WRITERS):
            history.chunks[name].append(chunk)
            bar.update(chunk.rows * tracks[name].row_bytes)
    shard = describe(storage)
    shard["cursors"] = folder.write(token, 0, cursors)
    if encoded is not None:
        shard["extra"] = folder.write(token, 1, extras) | {"value": encoded}
    shard["tracks"] = {name: [c.entry for c in saved] for name, saved in history.chunks.items()}
    return shard, history
