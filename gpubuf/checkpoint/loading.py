"""Opening a checkpoint."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpubuf.buffer import BLOCK_BYTES, Buffer
from gpubuf.checkpoint.extra import decode
from gpubuf.checkpoint.folder import Folder, Json, Tensors, entries
from gpubuf.checkpoint.history import History, SavedChunk
from gpubuf.checkpoint.mapped import MappedRows
from gpubuf.checkpoint.state import Restoration, described_fields, ids_of
from gpubuf.columns import is_compressed, stored_shape
from gpubuf.errors import FormatError
from gpubuf.fields import OUTCOMES, Image, Store
from gpubuf.work import ahead, progress
from gpubuf_kernels.arrays import NUMPY_DTYPES

READERS = 3
MAPPED_FROM_BYTES = 64  # smaller rows cost less to load than to keep a map of


def load(
    path: str | os.PathLike[str],
    *,
    device: Any = None,
    store: Store | None = None,
    mmap: bool = False,
    rank: int = 0,
    world_size: int = 1,
) -> Buffer:
    """This rank's share of a checkpoint: its own shard, or envs dealt out from all of them."""
    if mmap and store is not None:
        raise ValueError("mmap=True leaves the steps in the checkpoint, so it takes no store=")
    folder = Folder(path)

    def attempt(shards: list[Json]) -> Buffer:
        if len(shards) == world_size:
            buffer = _load_shard(folder, shards[rank], device, store, mmap)
        elif mmap:
            raise ValueError(f"mmap=True needs the {len(shards)} ranks that saved {folder.path}")
        else:
            buffer = _deal(folder, shards, rank, world_size, device, store)
        if entry := shards[rank if len(shards) == world_size else 0].get("extra"):
            buffer.extra = decode(entry["value"], folder.read(entry))
        return buffer

    return _while_saves_go_on(folder, attempt)


def _while_saves_go_on(folder: Folder, attempt: Callable[[list[Json]], Buffer]) -> Buffer:
    """A save that ends meanwhile removes chunks. The newer checkpoint is then loaded instead."""
    while True:
        shards = folder.shards()
        try:
            return attempt(shards)
        except (FormatError, FileNotFoundError):
            if folder.shards() == shards:
                raise


def _load_shard(
    folder: Folder, shard: Json, device: Any, store: Store | None, mmap: bool
) -> Buffer:
    envs = shard["num_envs"]
    capacity = shard["capacity"] // envs * envs
    sources, mapped = {}, {}
    for number, (name, field) in enumerate(described_fields(shard, keep_stores=False).items()):
        large = field.nbytes >= MAPPED_FROM_BYTES and name not in OUTCOMES
        if mmap and large and not is_compressed(field) and shard["tracks"][f"{number}/rows"]:
            rows = MappedRows(capacity, stored_shape(field), field.dtype)
            sources[name] = mapped[f"{number}/rows"] = rows
    restoration = Restoration(shard, folder.read(shard["cursors"]), device, store, sources)
    buffer, tracks = restoration.buffer, restoration.tracks
    with buffer.backend.guard():
        history = History.begin(buffer, tracks)

    def read(job: tuple[str, Json]) -> tuple[str, Json, Tensors]:
        return *job, folder.read(job[1])

    jobs = ((name, entry) for name in tracks for entry in shard["tracks"][name])
    with progress("loading", sum(entry["bytes"] for entry in entries(shard))) as bar:
        for name, entry, chunk in ahead(read, jobs, READERS):
            track, ids, values = tracks[name], ids_of(chunk), chunk["values"]
            if (values.shape[1:], values.dtype) != (track.shape, NUMPY_DTYPES[track.dtype]):
                raise FormatError(f"the chunk {folder.path / entry['file']} does not fit its field")
            if name in mapped:
                live = np.flatnonzero(track.holds(ids))
                mapped[name].map(ids[live] % capacity, values, live)
            else:
                restoration.write(name, ids, values)
            history.chunks[name].append(SavedChunk.of(folder, entry, ids, envs))
            bar.update(entry["bytes"])
    restoration.finish()
    buffer.saves[folder.path] = history
    buffer.frozen |= mmap
    return buffer


def _deal(
    folder: Folder, shards: list[Json], rank: int, world_size: int, device: Any, store: Store | None
) -> Buffer:
    """A new buffer with this rank's run of all the shards' envs, each with its step numbers."""
    envs = [
        (number, env) for number, shard in enumerate(shards) for env in range(shard["num_envs"])
    ]
    if len(envs) < world_size:
        raise ValueError(f"{folder.path} holds {len(envs)} envs, too few for {world_size} ranks")
    mine = envs[rank * len(envs) // world_size : (rank + 1) * len(envs) // world_size]
    fields = described_fields(shards[0], keep_stores=store is None)
    for number, (name, field) in enumerate(fields.items()):
        if isinstance(field, Image) and field.max_bytes:
            each = max(-(-s["fields"][number]["max_bytes"] // s["num_envs"]) for s in shards)
            fields[name] = replace(field, max_bytes=each * len(mine))
    ring = max(shard["capacity"] // shard["num_envs"] for shard in shards)
    options = {"num_envs": len(mine), "device": device, "store": store or shards[0]["store"]}
    buffer = Buffer(fields, ring * len(mine), **options)
    for number in dict.fromkeys(number for number, _ in mine):
        source = _load_shard(folder, shards[number], "cpu", None, mmap=True)
        pairs = [(env, target) for target, (shard, env) in enumerate(mine) if shard == number]
        _copy_envs(source, buffer, pairs)
    buffer.frozen = all(shard["frozen"] for shard in shards)
    return buffer


def _copy_envs(source: Buffer, target: Buffer, pairs: Sequence[tuple[int, int]]) -> None:
    old, new, names = source.ledger, target.ledger, list(source.fields)
    block = max(1, BLOCK_BYTES // sum(field.nbytes for field in source.fields.values()))
    backend = target.backend
    for env, slot in pairs:
        ids = np.arange(0, old.head[env] - old.oldest[env], old.envs) + old.oldest[env]
        head = new.origin + int(old.oldest[env] - old.origin) // old.envs * new.envs + slot
        lane = slice(slot, slot + 1)
        with backend.guard():
            new.restart(backend.xp.zeros(1) + head, lane)
            for start in range(0, len(ids), block):
                part = ids[start : start + block, None]
                values = dict(zip(names, source.storage.read(names, part), strict=True))
                # The ledger knows boundaries that the flags do not show.
                opens = backend.xp.asarray(old.episodes(part)[0] == part) if old.episodic else None
                target.storage.append(backend.upload(values), len(part), slot, None, opens)
            if old.episodic and len(ids):
                new.cursors.closed[lane] = bool(old.cursors.closed[env])
                lost = int(ids[0] - old.episodes(ids[:1])[0][0]) // old.envs
                if lost and int(new.oldest[slot]) == head:
                    new.cursors.bounds[new.cursors.episode_of[head % new.capacity], 0] -= (
                        lost * new.envs
                    )
