"""Pickling and copying: a checkpoint's data, held in memory."""

from copy import deepcopy

import torch

from gpubuf.buffer import Buffer
from gpubuf.checkpoint.folder import VERSION, Json, Tensors
from gpubuf.checkpoint.state import Restoration, cursors_of, describe, ids_of, tracks_of
from gpubuf.errors import FormatError


def snapshot(buffer: Buffer) -> tuple[int, str, Json, Tensors, dict[str, list[Tensors]]]:
    """The arguments of `from_snapshot`."""
    with buffer.writing, buffer.backend.guard():
        cursors = cursors_of(buffer)
        chunks = {
            name: [deepcopy(track.pack(ids)) for ids in track.blocks(track.low)]
            for name, track in tracks_of(buffer, cursors).items()
        }
        return VERSION, str(buffer.device), describe(buffer), cursors, chunks


def from_snapshot(
    version: int, device: str, description: Json, cursors: Tensors, chunks: dict[str, list[Tensors]]
) -> Buffer:
    """Stored pickles name this function, so it must keep its place and its arguments."""
    if version != VERSION:
        raise FormatError(f"this pickled Buffer has format version {version}, not {VERSION}")
    present = (torch.device(device).index or 0) < torch.cuda.device_count() or device == "cpu"
    restoration = Restoration(description, cursors, device if present else None)
    for name, track_chunks in chunks.items():
        for chunk in track_chunks:
            restoration.write(name, ids_of(chunk), chunk["values"])
    return restoration.finish()
