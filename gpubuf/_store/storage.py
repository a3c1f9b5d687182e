"""All the fields' rings together, and the ledger that says what they hold."""

import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gpubuf._store import memory, signals
from gpubuf._store.device import Array, Device, Launch
from gpubuf._store.ledger import MOST_EPISODIC, Ledger
from gpubuf._store.rings import Ring, stored_shape
from gpubuf._store.writer import Writer, part_of
from gpubuf.fields import BOUNDARY_FLAGS, AnyField, Store
from gpubuf_kernels.move.gather import ADDRESSES, Gather

BLOCK_BYTES = 32 << 20
"""Long jobs work on this much at a time."""

MOST_STEPS = 4096
"""For each env in one launch, whose accounting walks through them."""


class Storage:
    """Changes take the lock themselves, and checked values. For reads, the caller holds it.

    Args:
        capacity: as the user gave it. Each env's ring gets an equal share.
        origin, eras: those of a restored ledger.
        mapped: the fields whose rows stay in a checkpoint.
    """

    def __init__(
        self,
        fields: Mapping[str, AnyField],
        envs: int,
        capacity: int,
        store: Store,
        device: Device,
        origin: int | None = None,
        eras: np.ndarray | None = None,
        mapped: Collection[str] = (),
    ) -> None:
        self.fields, self.capacity, self.store, self.device = fields, capacity, store, device
        self.mapped = False  # whether it was opened where it lies, and so is frozen for good
        self.extra: Any = None  # the trainer's state that is saved with it
        self.saves: dict[Any, Any] = {}  # by folder: the checkpoints that a later save can build on
        self.lineage: list[str] = []  # the saved shards that it has gone on from, oldest first
        self.shaping = {*BOUNDARY_FLAGS, "terminated"}  # the fields that valid starts depend on
        self.named_episodes = False  # whether a sampler has a subset
        # Finds the `make_way(envs, mask)` of whoever is recording, to be told of others' steps.
        self.recording: Callable[[], Any] = lambda: None
        self._paused = False
        self._resumed = threading.Condition(device.lock)  # type: ignore[arg-type]
        self._readers: dict[tuple[str, bool], Launch] = {}

        rows = capacity // envs * envs
        episodic = any(flag in fields for flag in BOUNDARY_FLAGS)
        self.rings = {
            name: Ring(name, field, envs, rows, None if name in mapped else store, device)
            for name, field in fields.items()
        }
        needs = [ring.need for ring in self.rings.values() if ring.need]
        needs.append(memory.Need("(index)", "device", Ledger.bytes_for(envs, rows, episodic)))
        memory.check_room(needs, device)
        if episodic and rows > MOST_EPISODIC:
            raise ValueError(f"with episodes, capacity can be at most 2^32, not {capacity}")
        self.nbytes = sum(need.nbytes for need in needs)
        try:
            with device.lock, device:
                for name in fields:
                    self.rings[name].allocate()
                self.ledger = Ledger(device, envs, rows, self.rings, origin, eras)
        except (MemoryError, torch.OutOfMemoryError) as error:
            # Whoever handles the error must get back what was allocated before it.
            self.rings.clear()
            traceback.clear_frames(error.__traceback__)
            raise memory.too_big(needs, str(error).split(". ")[0]) from None

        cursors = self.ledger.cursors
        reachable = {name: ring for name, ring in self.rings.items() if not ring.staged}
        with device.lock, device:
            self.writers = [Writer(device, cursors, reachable)]
        self._host: Ledger | None = None  # a copy of the cursors, for the rings that are staged
        if staged := {name: ring for name, ring in self.rings.items() if ring.staged}:
            self._host = host = Ledger(Device(), envs, rows, {}, self.ledger.origin, eras)
            self.writers.append(Writer(host.device, host.cursors, staged))

    def permit_change(self, frozen_too: bool = False) -> None:
        """Call this with the lock, before entering the device. It waits for a save to end."""
        device = self.device
        device.note_change()
        while self._paused:
            self._resumed.wait()
        if not frozen_too and (device.frozen or self.mapped):
            raise RuntimeError(
                "a buffer loaded with mmap=True is frozen for good; load it without"
                if self.mapped
                else "the buffer is frozen; set buffer.frozen = False to change it"
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold back other threads' changes, and let sampling go on. The caller defers signals."""
        with self.device.lock:
            if self.device.inherited:
                self.device.note_change()
            while self._paused:
                self._resumed.wait()
            self._paused = True
        try:
            yield
        finally:
            with self.device.lock:
                self._paused = False
                self._resumed.notify_all()

    def append(
        self,
        values: Mapping[str, Array],
        length: int | None = None,
        envs: Array | None = None,
        mask: Array | None = None,
        finals: Mapping[str, Array] | None = None,
        skip: int = 0,
        recorded: bool = False,
    ) -> None:
        """Add one step `[n, ...]`, or steps `[length, n, ...]`, to all envs or to `envs` [n].

        `values` may give boundary flags that are not fields. `mask` [n] picks among the envs.
        Wherever "is_last" is set, `finals` become one more step. With `skip`, the envs first drop
        their steps and pass over that many. `length` is at most `block_length`.
        """
        device, ledger = self.device, self.ledger
        with device.lock:
            self.permit_change()
            if not recorded and (make_way := self.recording()):
                make_way(envs, mask)
            with device:
                ledger.begin_change(2 * (length or 1))
                if self._host is None:
                    self.writers[0].append(values, length, envs, mask, finals, skip)
                else:
                    with self._on_both_sides() as (near, far):
                        far.append(values, length, envs, mask, finals, skip)
                        near.append(values, length, envs, mask, finals, skip)
                ledger.end_change()

    @contextmanager
    def _on_both_sides(self) -> Iterator[list[Writer]]:
        """The writers, for a change that the host and the device each make a part of."""
        host, ledger = self._host, self.ledger
        assert host is not None
        self.device.refuse_capture("a store on disk is written by the host")
        with signals.deferred():
            host.head.copy_(ledger.head)
            host.oldest.copy_(ledger.oldest)
            try:
                yield self.writers
            finally:  # whatever the host has overwritten is gone
                floor = host.oldest.to(self.device.place).clamp_max(ledger.head)
                ledger.oldest.clamp_min_(floor)

    def block_length(self, lanes: int, finals: bool = False) -> int:
        """The most steps that one `append` should take for each of so many envs."""
        step_bytes = lanes * sum(field.nbytes for field in self.fields.values())
        return max(1, min(MOST_STEPS, self.ledger.ring // (1 + finals), BLOCK_BYTES // step_bytes))

    def extend(
        self,
        values: Mapping[str, Array],
        length: int,
        envs: Array | None,
        finals: Mapping[str, Array] | None = None,
    ) -> None:
        """`append` for any length. An interruption leaves the steps that came first."""
        ledger = self.ledger
        block = self.block_length(ledger.envs if envs is None else len(envs), bool(finals))
        # The step before the oldest one kept is written too: it may end an episode. Passing over
        # the others forgets which episode they continue.
        skip = 0 if finals or self.named_episodes else max(0, length - ledger.ring - 1)
        with self.device.lock:
            self.permit_change()
            for start in range(skip, length, block):
                some, ends = (part_of(d, slice(start, start + block)) for d in (values, finals))
                self.append(some, min(block, length - start), envs, None, ends, skip)
                skip = 0

    def overwrite(self, ids: Array, count: int, values: Mapping[str, Array]) -> None:
        """Replace some fields of the steps with `count` public ids."""
        with self.device.lock:
            self.permit_change(frozen_too=True)
            with self.device:
                if not any(self.rings[name].staged for name in values):
                    return self.writers[0].overwrite(ids, count, values)
                with self._on_both_sides() as writers:
                    for writer in writers:
                        writer.overwrite(ids, count, values)

    def end_episode(self, mask: Array | None) -> None:
        with self.device.lock:
            self.permit_change(frozen_too=True)
            with self.device:
                self.ledger.end_episode(mask)

    def clear(self) -> None:
        with self.device.lock:
            self.permit_change()
            with self.device, signals.deferred():
                self.ledger.clear()

    def read(self, names: Iterable[str], ids: torch.Tensor) -> list[torch.Tensor]:
        """Fields at live ids of any shape, as they were added. They lie where state does."""
        return [self.read_one(name, ids).to(self.device.place) for name in names]

    def read_one(self, name: str, ids: torch.Tensor, as_stored: bool = False) -> torch.Tensor:
        """The result lies where the field's kernels run."""
        ring = self.rings[name]
        device = self.writers[ring.staged].device
        shape = stored_shape(ring.field) if as_stored else ring.field.shape
        out = torch.empty((*ids.shape, *shape), dtype=ring.field.dtype, device=device.place)
        key = name, ring.interleaved and not as_stored
        if count := ids.numel():
            if key not in self._readers:
                read = ring.read(0, ring.frames(key[1]))._replace(out=ADDRESSES)
                self._readers[key] = device.prepare(Gather((read,)))
            index = ids.to(device.place).contiguous()
            index = index if ring.archive else index % self.ledger.capacity
            self._readers[key](count, index.data_ptr(), count, 0, 0, out.data_ptr())
        return out
