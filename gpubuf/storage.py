"""All the fields' rings together: one gather reads them, and one scatter writes them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gpubuf import memory
from gpubuf.backend import Backend
from gpubuf.columns import Column, CompressedColumn, plan_column
from gpubuf.fields import BOUNDARY_FLAGS, OUTCOMES, AnyField, Store
from gpubuf.ledger import Ledger
from gpubuf_kernels.arrays import Array, to_numpy
from gpubuf_kernels.types import Write


class Storage:
    """Callers hold the backend's guard, and pass checked arrays of the backend's kind."""

    def __init__(
        self,
        fields: Mapping[str, AnyField],
        envs: int,
        capacity: int,
        store: Store,
        backend: Backend,
        origin: int | None = None,
        sources: Mapping[str, Any] | None = None,
    ) -> None:
        """`sources` gives host rows that already exist for some fields, in place of new rings."""
        self.backend = backend
        sources = sources or {}
        episodic = any(flag in fields for flag in BOUNDARY_FLAGS)
        stores = {name: field.store or store for name, field in fields.items()}
        for name in OUTCOMES:  # samplers compute with these few bytes, so kernels must reach them
            if name in stores and memory.is_staged(stores[name], backend):
                stores[name] = "device"
        plans = {
            n: plan_column(n, f, envs, capacity) for n, f in fields.items() if n not in sources
        }
        needs = [memory.Need(name, stores[name], nbytes) for name, (nbytes, _) in plans.items()]
        needs.append(memory.Need("(index)", "device", Ledger.bytes_for(envs, capacity, episodic)))
        memory.check_room(needs, backend)
        self.nbytes = sum(need.nbytes for need in needs)
        try:
            self.ledger = Ledger(backend, envs, capacity, episodic, origin)
            self.columns = {
                name: Column(field, sources[name], not backend.on_host, self.ledger)
                if name in sources
                else plans[name][1](stores[name], self.ledger)
                for name, field in fields.items()
            }
        except (MemoryError, torch.OutOfMemoryError) as error:
            self.__dict__.clear()  # the traceback must not keep the allocated part alive
            raise memory.too_big(needs, str(error).split(". ")[0]) from None
        self.borrowed = bool(sources)
        self.compressed = {
            name: column
            for name, column in self.columns.items()
            if isinstance(column, CompressedColumn)
        }
        self.epoch = backend.state(1, torch.int32)  # grows with each checkpoint
        # Each ring as [slot, env, ...] with the axes as added, where a lockstep write is one copy.
        self._grids = {
            name: _grid(column, envs)
            for name, column in self.columns.items()
            if backend.on_host and isinstance(column.source, np.ndarray)
        }
        self._gridded = len(self._grids) == len(fields)

    def append(
        self,
        values: dict[str, Array],
        length: int,
        env: int | None,
        mask: Array,
        first: Array = None,
    ) -> None:
        """Add `length` steps, at most a ring's worth, to one env or all: values [L, n, ...].

        A single step may come without its first axis. `first` [L, n] stands in for "is_first".
        """
        ledger = self.ledger
        slot = ledger.slot
        lockstep = self._gridded and mask is None and env is None and slot is not None
        try:
            if lockstep and slot + length <= ledger.ring:  # type: ignore[operator]
                span = slice(slot, slot + length)  # type: ignore[operator]
                for name, grid in self._grids.items():
                    grid[span] = values[name]
            else:
                self._write(
                    values, length, slice(None) if env is None else slice(env, env + 1), mask
                )
        except KeyboardInterrupt:
            # Half-written rows may have held the oldest steps, and a save is likely to follow.
            ledger.evict(ledger.head + (length * ledger.envs - ledger.capacity))
            raise
        last = None
        if ledger.episodic:
            truth = self.backend.xp.truth
            if first is None and "is_first" in values:
                first = truth(values["is_first"]).reshape(length, -1)
            if "is_last" in values:
                last = truth(values["is_last"]).reshape(length, -1)
        ledger.advance(length, env, mask, first, last)

    def _write(self, values: dict[str, Array], length: int, lanes: slice, mask: Array) -> None:
        heads = self.ledger.head[lanes]
        leading, floors = (length, len(heads)), []
        for name, column in self.compressed.items():
            frames = column.planar(values[name].reshape(leading + column.field.shape))
            floors.append(column.append(frames, lanes, mask))
        raw = {name: value for name, value in values.items() if name not in self.compressed}
        self._scatter(raw, leading, heads, mask, [])
        for floor in floors:
            self.ledger.evict(floor)

    def overwrite(self, values: dict[str, Array], ids: Array, mask: Array) -> None:
        """Replace some fields of the steps `ids` [n], where `mask` is true."""
        stamps = [self.columns[name].stamp(self.epoch, len(ids)) for name in values]
        self._scatter(values, (1, len(ids)), ids, mask, stamps)

    def _scatter(
        self,
        values: dict[str, Array],
        leading: tuple[int, int],
        ids: Array,
        mask: Array,
        writes: list[Write],
    ) -> None:
        for name, value in values.items():
            column = self.columns[name]
            value = column.planar(value.reshape(leading + column.field.shape))
            if (write := column.write(value, ids, mask)) is not None:
                writes.append(write)
        if writes:
            self.backend.kernels.scatter(writes, ids, self.ledger.envs, mask)

    def read(self, names: Iterable[str], ids: Array, as_stored: bool = False) -> list[Array]:
        """Fields at live, contiguous ids of any shape, as they were added."""
        reads = []
        for name in names:
            column = self.columns[name]
            shape = column.shape if as_stored else column.field.shape
            out = self.backend.xp.empty((*ids.shape, *shape), column.field.dtype)
            reads.append(column.read(ids, out, column.as_stored if as_stored else column.as_added))
        if reads and 0 not in ids.shape:
            self.backend.kernels.gather(reads)
        return [out for _, _, out, _ in reads]

    def read_to_host(self, name: str, ids: np.ndarray) -> np.ndarray:
        """One field in stored order."""
        return to_numpy(self.read([name], self.backend.xp.asarray(ids), as_stored=True)[0])

    def restore(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        """Write back what `read_to_host` gave."""
        rows, places = self.backend.upload({"rows": values[None], "ids": ids}).values()
        if (write := self.columns[name].write(rows, places, None)) is not None:
            self.backend.kernels.scatter([write], places, self.ledger.envs)


def _grid(column: Column, envs: int) -> np.ndarray:
    grid = column.source.reshape(-1, envs, *column.shape)
    return np.moveaxis(grid, 2, -1) if column.interleaved else grid
