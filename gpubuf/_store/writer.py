"""Handing checked values to the kernels that write them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from gpubuf._store.device import Array, Device, Launch
from gpubuf._store.rings import Ring
from gpubuf.fields import BOUNDARY_FLAGS
from gpubuf_kernels.ledger.cursors import Cursors
from gpubuf_kernels.move.write import STAGED, VALUES, Append, Overwrite

MOST_BUCKETS = 1 << 24  # in the hash tables of one launch of the GPU's encoder


def part_of(values: Mapping[str, Array] | None, index: Any) -> dict[str, Array]:
    return {name: array[index] for name, array in (values or {}).items()}


class Writer:
    """Writes the rings that one device can reach. Its caller holds the lock."""

    def __init__(self, device: Device, cursors: Cursors, rings: Mapping[str, Ring]) -> None:
        self.device, self.cursors, self.rings = device, cursors, rings
        self.epoch = device.state(1, torch.int32)  # grows with each checkpoint
        self._written = [name for name in rings if name not in BOUNDARY_FLAGS]
        self._names = [*BOUNDARY_FLAGS, *self._written]
        self._no_finals = [None] * len(self._written)
        self._widths = [1] * 4 + [rings[name].field.nbytes for name in self._written] * 2
        hash_bits = [ring.archive.geometry.hash_bits for ring in rings.values() if ring.archive]
        self._most_lanes = max(1, MOST_BUCKETS >> max(hash_bits, default=0))
        self._overwrites: dict[tuple[str, ...], Launch] = {}

    def _appending(self, single: bool) -> Launch:
        writes, work, count = [], STAGED, len(self._written)
        for word, name in enumerate(self._written, VALUES):
            ring = self.rings[name]
            writes.append(ring.write(word, word + count, work if ring.archive else -1))
            work += ring.field.nbytes if ring.archive else 0
        cursors = self.cursors
        first, last = (flag._replace(ring=None) for flag in (cursors.is_first, cursors.is_last))
        return self.device.prepare(Append(cursors, first, last, tuple(writes), work, single))

    @cached_property
    def _add(self) -> Launch:
        return self._appending(single=True)

    @cached_property
    def _extend(self) -> Launch:
        return self._appending(single=False)

    def append(
        self,
        values: Mapping[str, Array],
        length: int | None,
        envs: Array | None,
        mask: Array | None,
        finals: Mapping[str, Array] | None,
        skip: int,
    ) -> None:
        """See `Storage.append`."""
        lanes = self.cursors.envs if envs is None else len(envs)
        if lanes > self._most_lanes:
            envs = torch.arange(lanes, device=self.device.place) if envs is None else envs
            for start in range(0, lanes, self._most_lanes):
                part = slice(start, start + self._most_lanes)
                index = part if length is None else (slice(None), part)
                some, ends = part_of(values, index), part_of(finals, index)
                chosen = None if mask is None else mask[part]
                self.append(some, length, envs[part], chosen, ends, skip)
            return
        arrays = [envs, mask, *map(values.get, self._names)]
        arrays += map(finals.get, self._written) if finals else self._no_finals
        launch, length = (self._add, 1) if length is None else (self._extend, length)
        size = length * lanes * (2 if finals else 1)
        self.device.run(launch, (size, lanes, length, skip), arrays, self._widths)

    def overwrite(self, ids: Array, count: int, values: Mapping[str, Array]) -> None:
        """Replace fields of the steps with `count` public ids."""
        names = tuple(name for name in values if name in self.rings)
        if not names:
            return
        rings = [self.rings[name] for name in names]
        if names not in self._overwrites:
            for ring in rings:
                if ring.stamps is None:
                    ring.stamps = self.device.state(self.cursors.capacity, torch.int32)
            writes = tuple(
                ring.write(word, word)._replace(stamps=ring.stamps)
                for word, ring in enumerate(rings, 2)
            )
            struct = Overwrite(self.cursors, self.epoch, writes)
            self._overwrites[names] = self.device.prepare(struct)
        widths = [8, *(ring.field.nbytes for ring in rings)]
        self.device.run(self._overwrites[names], (count,), [ids, *map(values.get, names)], widths)
