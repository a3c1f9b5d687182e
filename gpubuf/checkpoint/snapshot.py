"""Pickling and copying: a checkpoint's data, held in memory."""

from copy import deepcopy
from typing import Any

import torch

from gpubuf._store import signals
from gpubuf._store.storage import Storage
from gpubuf.checkpoint.folder import VERSION, Json, Tensors
from gpubuf.checkpoint.state import Restoration, cursors_of, describe
from gpubuf.checkpoint.tracks import tracks_of
from gpubuf.errors import FormatError


def snapshot(storage: Storage) -> tuple[int, str, Json, Tensors, dict[str, list[Tensors]]]:
    """The arguments of `from_snapshot`."""
    with signals.deferred(), storage.device.lock, storage.device:
        cursors = cursors_of(storage)
        chunks = {
            name: [deepcopy(track.pack(runs)) for runs in track.blocks(track.low)]
            for name, track in tracks_of(storage, cursors).items()
        }
        return VERSION, str(storage.device.target), describe(storage), cursors, chunks


def from_snapshot(
    version: int, device: str, description: Json, cursors: Tensors, chunks: dict[str, list[Tensors]]
) -> Any:
    """Stored pickles name this function, so it keeps its place, its arguments and its result.

    That result is a `Buffer`, which makes this the one import that points up.
    """
    from gpubuf.buffer import buffer_of

    if version != VERSION:
        raise FormatError(f"this pickled Buffer has format version {version}, not {VERSION}")
    present = (torch.device(device).index or 0) < torch.cuda.device_count() or device == "cpu"
    restoration = Restoration(description, cursors, device if present else None)
    for name, track_chunks in chunks.items():
        for chunk in track_chunks:
            restoration.write(name, chunk)
    return buffer_of(restoration.finish())
