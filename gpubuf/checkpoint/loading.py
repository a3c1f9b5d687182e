"""Opening a checkpoint."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpubuf._store import choice
from gpubuf._store.rings import Ring
from gpubuf._store.storage import Storage
from gpubuf._store.transfer import transfer
from gpubuf._threads import ahead, progress
from gpubuf.checkpoint.extra import decode
from gpubuf.checkpoint.folder import Folder, Json, Tensors, entries
from gpubuf.checkpoint.history import History, SavedChunk
from gpubuf.checkpoint.runs import Runs
from gpubuf.checkpoint.saving import remember
from gpubuf.checkpoint.state import Restoration, described_fields
from gpubuf.checkpoint.tracks import Track
from gpubuf.errors import FormatError
from gpubuf.fields import ACCOUNTED, Image, Store
from gpubuf_kernels.dtypes import NUMPY_DTYPES

READERS = 4
MAPPED_FROM_BYTES = 64  # smaller rows cost less to load than to keep a map of


def load(
    path: str | os.PathLike[str],
    device: Any = None,
    store: Store | None = None,
    mmap: bool = False,
    verify: bool = True,
    rank: int = 0,
    world_size: int = 1,
) -> Storage:
    """This rank's share of a checkpoint: its own shard, or envs dealt out from all of them."""
    if mmap and store is not None:
        raise ValueError("mmap=True leaves the steps in the checkpoint, so it takes no store=")
    if not (verify or mmap):
        raise ValueError("verify=False needs mmap=True: any other load reads every byte anyway")
    folder = Folder(path)

    def attempt(shards: list[Json]) -> Storage:
        if len(shards) == world_size:
            storage = _load_shard(folder, shards[rank], device, store, mmap, verify)
        elif mmap:
            raise ValueError(f"mmap=True needs the {len(shards)} ranks that saved {folder.path}")
        else:
            storage = _deal(folder, shards, rank, world_size, device, store)
        if entry := shards[rank if len(shards) == world_size else 0].get("extra"):
            storage.extra = decode(entry["value"], folder.read(entry))
        return storage

    return _while_saves_go_on(folder, attempt)


def _while_saves_go_on(folder: Folder, attempt: Callable[[list[Json]], Storage]) -> Storage:
    """A save that ends meanwhile removes chunks. The newer checkpoint is then loaded instead."""
    while True:
        shards = folder.shards()
        try:
            return attempt(shards)
        except (FormatError, FileNotFoundError):
            if folder.shards() == shards:
                raise


def _load_shard(
    folder: Folder, shard: Json, device: Any, store: Store | None, mmap: bool, verify: bool = True
) -> Storage:
    mapped = {
        f"{number}/rows": name
        for number, (name, field) in enumerate(described_fields(shard, keep_stores=False).items())
        if mmap and field.nbytes >= MAPPED_FROM_BYTES and name not in ACCOUNTED
        if shard["tracks"].get(f"{number}/rows")
    }
    restoration = Restoration(shard, folder.read(shard["cursors"]), device, store, mapped.values())
    storage, tracks = restoration.storage, restoration.tracks
    with storage.device.lock, storage.device:
        history = History.begin(storage, tracks)

    def read(job: tuple[str, Json]) -> tuple[str, Json, Tensors]:
        return *job, folder.read(job[1], verify or job[0] not in mapped)

    jobs = ((name, entry) for name in tracks for entry in shard["tracks"][name])
    with progress("loading", sum(entry["bytes"] for entry in entries(shard))) as bar:
        for name, entry, chunk in ahead(read, jobs, READERS):
            track, values = tracks[name], chunk["values"]
            if (values.shape[1:], values.dtype) != (track.shape, NUMPY_DTYPES[track.dtype]):
                raise FormatError(f"the chunk {folder.path / entry['file']} does not fit its field")
            if name in mapped:
                _map(storage.rings[mapped[name]], track, chunk)
            else:
                restoration.write(name, chunk)
            history.chunks[name].append(SavedChunk.of(folder, entry, chunk, storage.ledger.envs))
            bar.update(entry["bytes"])
    restoration.finish()
    remember(storage, folder, shard, history)
    storage.mapped = mmap
    storage.device.frozen |= mmap
    return storage


def _map(ring: Ring, track: Track, chunk: Tensors) -> None:
    """Point a ring's rows at the chunk's live ones."""
    assert ring.addresses is not None
    ids, values = Runs.in_chunk(chunk).ids(), chunk["values"]
    live = np.flatnonzero(track.holds(ids))
    ring.chunks.append(values)
    ring.addresses.numpy()[ids[live] % track.capacity] = values.ctypes.data + live * track.row_bytes


def _deal(
    folder: Folder, shards: list[Json], rank: int, world_size: int, device: Any, store: Store | None
) -> Storage:
    """A new storage with this rank's run of all the shards' envs, each with its step numbers."""
    envs = [
        (number, env) for number, shard in enumerate(shards) for env in range(shard["num_envs"])
    ]
    if len(envs) < world_size:
        raise ValueError(f"{folder.path} holds {len(envs)} envs, too few for {world_size} ranks")
    mine = np.array(envs[rank * len(envs) // world_size : (rank + 1) * len(envs) // world_size])
    fields = described_fields(shards[0], keep_stores=store is None)
    for number, (name, field) in enumerate(fields.items()):
        if isinstance(field, Image) and field.max_bytes:
            each = max(-(-s["fields"][number]["max_bytes"] // s["num_envs"]) for s in shards)
            fields[name] = replace(field, max_bytes=each * len(mine))
    ring = max(shard["capacity"] // shard["num_envs"] for shard in shards)
    store = store or shards[0]["store"]
    storage = Storage(fields, len(mine), ring * len(mine), store, choice.device_for(device))
    sources = [
        (_load_shard(folder, shards[number], "cpu", None, mmap=True), mine[mine[:, 0] == number, 1])
        for number in np.unique(mine[:, 0])
    ]
    transfer(storage, sources, {})
    storage.lineage = [*shards[0].get("lineage", ()), *(s["cursors"]["file"] for s in shards)]
    storage.device.frozen = all(shard["frozen"] for shard in shards)
    return storage
