"""One field's ring: how its rows lie in memory, and how kernels reach them."""

from math import prod
from typing import Any

import torch

from gpubuf import memory
from gpubuf.backend import Backend
from gpubuf.fields import AnyField, Image, Store
from gpubuf.ledger import Ledger
from gpubuf_kernels import twin
from gpubuf_kernels.arrays import NUMPY, Array, to_numpy
from gpubuf_kernels.types import NO_WRAP, Form, Read, Write


def stored_shape(field: AnyField) -> tuple[int, ...]:
    """Frames are stored planar: they are transposed once, and read many times."""
    return field.planar_shape if isinstance(field, Image) else field.shape


class Column:
    """The rows of one field, `[capacity, *stored_shape]`."""

    def __init__(self, field: AnyField, source: Any, staged: bool, ledger: Ledger) -> None:
        self.field = field
        self.source = source
        self.staged = staged  # the rows are on the host, out of the device's reach
        self.ledger = ledger
        self.backend: Backend = ledger.backend
        self.shape = stored_shape(field)
        self.interleaved = isinstance(field, Image) and field.layout == "HWC"
        channels = self.shape[0] if isinstance(field, Image) else 0
        self.as_stored = Form(ledger.capacity, prod(self.shape), channels=channels)
        self.as_added = self.as_stored._replace(interleave=self.interleaved and channels > 1)
        self.stamps: Array = None  # [capacity]: when each row was last written back, if any was

    @classmethod
    def allocate(cls, field: AnyField, store: Store, ledger: Ledger) -> "Column":
        shape = (ledger.capacity, *stored_shape(field))
        rows = memory.allocate(shape, field.dtype, store, ledger.backend)
        return cls(field, rows, memory.is_staged(store, ledger.backend), ledger)

    @staticmethod
    def bytes_for(field: AnyField, envs: int, capacity: int) -> int:
        return capacity * field.nbytes

    def planar(self, values: Array) -> Array:
        """A view of values as added, in the stored order of axes."""
        return values.swapaxes(-1, -3).swapaxes(-1, -2) if self.interleaved else values

    def read(self, ids: Array, out: Array, form: Form) -> Read:
        """The gather's job for these ids."""
        if not self.staged:
            return self.source, ids, out, form
        # Only the batch's own bytes cross the bus; the device then converts them as usual.
        self.backend.refuse_capture("a store on disk is read by the host")
        xp = self.backend.xp
        wanted = to_numpy(ids).reshape(-1)
        rows = NUMPY.empty((len(wanted), *self.shape), self.field.dtype)
        twin.gather([(self.source, wanted, rows, self.as_stored._replace(padded=form.padded))])
        places = xp.where(ids < 0, -1, xp.arange(len(wanted)).reshape(ids.shape))
        return xp.asarray(rows), places, out, form._replace(capacity=NO_WRAP)

    def write(self, values: Array, ids: Array, mask: Array) -> Write | None:
        """The scatter's job for stored-order values [L, n, ...], or None if they are written."""
        if not self.staged:
            return self.source, values
        self.backend.refuse_capture("a store on disk is written by the host")
        kept = None if mask is None else to_numpy(mask)
        twin.scatter([(self.source, to_numpy(values))], to_numpy(ids), self.ledger.envs, kept)
        return None

    def stamp(self, epoch: Array, count: int) -> Write:
        """The scatter's job that marks `count` rows as written back during `epoch` [1]."""
        if self.stamps is None:
            self.stamps = self.backend.state(self.ledger.capacity, torch.int32)
        return self.stamps, self.backend.xp.zeros((1, count), torch.int32) + epoch
