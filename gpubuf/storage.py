"""All the fields' rings together: one gather reads them, and one scatter writes them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gpubuf.allocation import allocate
from gpubuf.backend import Backend
from gpubuf.columns import CompressedColumn
from gpubuf.fields import AnyField, Store
from gpubuf.lockstep import Lockstep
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
        self.ledger, self.columns, self.nbytes = allocate(
            fields, envs, capacity, store, backend, origin, sources or {}
        )
        self.borrowed = bool(sources)
        self.compressed = {
            name: column
            for name, column in self.columns.items()
            if isinstance(column, CompressedColumn)
        }
        self.epoch = backend.state(1, torch.int32)  # grows with each checkpoint
        plain = backend.on_host and not self.borrowed and not self.compressed
        self.lockstep = Lockstep(self.ledger, self.columns) if plain else None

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
        together = self.lockstep if mask is None and env is None and first is None else None
        if together is not None and together.write(values, length):
            return together.settle()
        try:
            self._write(values, length, slice(None) if env is None else slice(env, env + 1), mask)
        except KeyboardInterrupt:
            ledger.abandon(length)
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
        """One field in stored order. It may be a view of the ring."""
        if (run := self.columns[name].run(ids)) is not None:
            return run
        return to_numpy(self.read([name], self.backend.xp.asarray(ids), as_stored=True)[0])

    def restore(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        """Write back what `read_to_host` gave."""
        if (run := self.columns[name].run(ids)) is not None:
            run[...] = values
            return
        rows, places = self.backend.upload({"rows": values[None], "ids": ids}).values()
        if (write := self.columns[name].write(rows, places, None)) is not None:
            self.backend.kernels.scatter([write], places, self.ledger.envs)
