"""A buffer as plain data, besides its tracks: a description and cursors. And the way back."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from gpubuf._store import choice
from gpubuf._store.ledger import next_eras, rounds
from gpubuf._store.storage import Storage
from gpubuf._store.summary import live_units
from gpubuf._store.transfer import opening_flags
from gpubuf._store.writer import Writer
from gpubuf.checkpoint.folder import Json, Tensors
from gpubuf.checkpoint.tracks import tracks_of
from gpubuf.fields import BOUNDARY_FLAGS, AnyField, Field, Image, Store, portable
from gpubuf_kernels.dtypes import to_numpy

SAVED_LINEAGE = 256  # saves further back are kept aside, like those of another run


def describe(storage: Storage) -> Json:
    fields = []
    for name, field in storage.fields.items():
        entry: Json = {"name": name, "shape": list(field.shape), "store": portable(field.store)}
        if isinstance(field, Image):
            fields.append(entry | {"layout": field.layout, "max_bytes": field.max_bytes})
        else:
            fields.append(entry | {"dtype": str(field.dtype).removeprefix("torch.")})
    return {
        "fields": fields,
        "capacity": storage.capacity,
        "num_envs": storage.ledger.envs,
        "origin": storage.ledger.origin,
        "store": portable(storage.store),
        "frozen": storage.device.frozen,
        "lineage": storage.lineage[-SAVED_LINEAGE:],
    }


def described_fields(description: Json, keep_stores: bool) -> dict[str, AnyField]:
    fields: dict[str, AnyField] = {}
    for entry in description["fields"]:
        shape, store = entry["shape"], entry["store"] if keep_stores else None
        if "layout" in entry:
            options = {"layout": entry["layout"], "max_bytes": entry["max_bytes"]}
            fields[entry["name"]] = Image(shape, store=store, **options)
        else:
            fields[entry["name"]] = Field(shape, vars(torch)[entry["dtype"]], store=store)
    return fields


def cursors_of(storage: Storage) -> Tensors:
    """Copies of all that is kept for each env."""
    ledger = storage.ledger
    arrays = {"head": ledger.head, "oldest": ledger.oldest, "closed": ledger.closed}
    if ledger.episodic:
        first = ledger.episodes(ledger.oldest)[:, 0]
        arrays["episode_first"] = torch.where(ledger.oldest < ledger.head, first, -1)
    cursors = {name: to_numpy(array).copy() for name, array in arrays.items()}
    if len(ledger.eras):
        cursors["eras"] = ledger.eras
    for number, ring in enumerate(storage.rings.values()):
        if ring.archive:
            low, high = live_units(storage, ring.archive)
            cursors |= {f"{number}/first_unit": low, f"{number}/end_unit": high}
    return cursors


class Restoration:
    """A storage being put together: write the chunks of its tracks in order, then `finish`."""

    def __init__(
        self,
        description: Json,
        cursors: Tensors,
        device: Any,
        store: Store | None = None,
        mapped: Collection[str] = (),
    ) -> None:
        self._description, self._cursors = description, cursors
        eras = cursors.get("eras", np.zeros((0, description["num_envs"] + 1), np.int64))
        self.storage = Storage(
            described_fields(description, keep_stores=store is None),
            description["num_envs"],
            description["capacity"],
            store or description["store"],
            choice.device_for(device),
            description["origin"],
            next_eras(eras, cursors["oldest"], cursors["head"]),
            mapped,
        )
        self.storage.lineage = list(description.get("lineage", ()))
        ledger = self.storage.ledger
        self._opens = np.zeros(ledger.capacity if ledger.episodic else 0, bool)
        self.tracks = tracks_of(self.storage, cursors, torch.from_numpy(self._opens[:, None]))

    def write(self, name: str, chunk: Tensors) -> None:
        with self.storage.device.lock, self.storage.device:
            self.tracks[name].unpack(chunk)

    def finish(self) -> Storage:
        storage, cursors = self.storage, self._cursors
        ledger, head = storage.ledger, cursors["head"].copy()
        with storage.device.lock, storage.device:
            ledger.resume(cursors["oldest"].copy(), cursors.get("episode_first", head).copy())
            if ledger.episodic:
                self._replay()
            ledger.head.copy_(torch.from_numpy(head))
            ledger.gained = ledger.ring
            for number, ring in enumerate(storage.rings.values()):
                if ring.archive:
                    end = torch.tensor(cursors[f"{number}/end_unit"], device="cpu")
                    ring.archive.cursor.copy_(end)
        storage.device.frozen = self._description["frozen"]
        return storage

    def _replay(self) -> None:
        """Account for the live steps once more, which also writes their boundary flags anew."""
        storage, ledger, oldest = self.storage, self.storage.ledger, self._cursors["oldest"]
        flags = {name: ring for name, ring in storage.rings.items() if name in BOUNDARY_FLAGS}
        accountant = Writer(storage.device, ledger.cursors, flags)
        lengths = (self._cursors["head"] - oldest) // ledger.envs
        for steps, envs in rounds(lengths, min(1 << 20, 4096 * ledger.envs)):
            rows = oldest[envs] % ledger.capacity + steps * ledger.envs
            opens = torch.from_numpy(self._opens.take(rows, mode="wrap"))
            accountant.append(opening_flags(storage, opens), len(steps), envs, None, None, 0)
        ledger.end_episode(self._cursors["closed"])
