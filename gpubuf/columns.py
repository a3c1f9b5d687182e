"""One field's ring: how its rows lie in memory, and how kernels reach them."""

from math import prod
from typing import Any

import numpy as np
import torch

from gpubuf import memory
from gpubuf.backend import Backend
from gpubuf.fields import AnyField, Image, Store
from gpubuf.ledger import Ledger
from gpubuf_kernels import archive, twin
from gpubuf_kernels.arrays import NUMPY, Array, to_numpy
from gpubuf_kernels.types import NO_WRAP, Form, Member, Read, Write


def stored_shape(field: AnyField) -> tuple[int, ...]:
    """Frames are stored planar: they are transposed once, and read many times."""
    return field.planar_shape if isinstance(field, Image) else field.shape


def is_compressed(field: AnyField) -> bool:
    return isinstance(field, Image) and field.max_bytes is not None


class Column:
    """The rows of one field, `[capacity, *stored_shape]`."""

    def __init__(
        self,
        field: AnyField,
        source: Any,
        staged: bool,
        ledger: Ledger,
        member: Member | None = None,
    ) -> None:
        self.field = field
        self.source = source
        self._readable = source if member is None else member
        self.staged = staged  # the rows are on the host, out of the device's reach
        self.ledger = ledger
        self.backend: Backend = ledger.backend
        self.shape = stored_shape(field)
        self.interleaved = isinstance(field, Image) and field.layout == "HWC"
        channels = self.shape[0] if isinstance(field, Image) else 0
        self.as_stored = Form(ledger.capacity, prod(self.shape), channels=channels)
        self.as_added = self.as_stored._replace(interleave=self.interleaved and channels > 1)
        self.stamps: Array = None  # [capacity]: when each row was last written back, if any was

    def planar(self, values: Array) -> Array:
        """A view of values as added, in the stored order of axes."""
        return values.swapaxes(-1, -3).swapaxes(-1, -2) if self.interleaved else values

    def run(self, ids: np.ndarray) -> np.ndarray | None:
        """A view of the rows, if they lie one after another in a host array."""
        if not isinstance(self.source, np.ndarray) or (np.diff(ids) != 1).any():
            return None
        rows = self.source[ids[0] % len(self.source) :][: len(ids)]
        return rows if len(rows) == len(ids) else None

    def read(self, ids: Array, out: Array, form: Form) -> Read:
        """The gather's job for these ids."""
        if not self.staged:
            return self._readable, ids, out, form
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


class CompressedColumn(Column):
    """Frames in an archive. Only its bytes follow `store`; its index lies where kernels run."""

    def __init__(
        self, field: AnyField, geometry: archive.Geometry, store: Store, ledger: Ledger
    ) -> None:
        backend = ledger.backend
        staged = memory.is_staged(store, backend)
        self.layout = archive.layout(geometry)
        self._xp = NUMPY if staged else backend.xp
        self._kernels = twin if staged else backend.kernels
        zeros = NUMPY.zeros if staged else backend.state
        data = memory.allocate(*self.layout["data"], store, backend)
        index, cursor = zeros(*self.layout["index"]), zeros(*self.layout["cursor"])
        super().__init__(field, archive.Archive(data, index, cursor, geometry), staged, ledger)

    def append(self, frames: Array, lanes: slice, mask: Array) -> Array:
        """Encode planar frames [L, n, ...]. Returns each env's oldest id whose bytes remain."""
        xp, ledger = self._xp, self.ledger
        if self.staged:
            self.backend.refuse_capture("a store on disk is written by the host")
        head, floor = xp.asarray(ledger.head), xp.copy(xp.asarray(ledger.oldest))
        kept = None if mask is None else xp.asarray(mask)
        self._kernels.encode(self.source, xp.asarray(frames), head[lanes], floor[lanes], kept)
        return self.backend.xp.asarray(floor)

    def live_units(self) -> tuple[np.ndarray, np.ndarray]:
        """For each env, the first unit that is still needed, and the next to be written."""
        oldest, head = self._xp.asarray(self.ledger.oldest), self._xp.asarray(self.ledger.head)
        first = archive.first_unit(self.source, oldest, head)
        return to_numpy(first), to_numpy(self.source.cursor).copy()

    def ratio(self) -> float:
        """The live frames' raw bytes over the bytes that hold them, their index included."""
        first, end = self.live_units()
        count, index_row = self.ledger.count(), 8 * self.layout["index"][0][1]
        used = int((end - first).sum()) * self.source.geometry.unit + count * index_row
        return count * self.field.nbytes / used if count else float("nan")

    # Checkpoints copy the archive as it is. Unit u of env e has the id `u * envs + e` there.

    def _rows(self, part: str, ids: np.ndarray) -> tuple[Array, Array]:
        array, geometry = getattr(self.source, part), self.source.geometry
        if part == "data":
            ids = ids % geometry.envs * geometry.units + ids // geometry.envs % geometry.units
        return array, self._xp.asarray(ids % len(array))

    def read_part(self, part: str, ids: np.ndarray) -> np.ndarray:
        array, rows = self._rows(part, ids)
        out = self._xp.empty((len(ids), array.shape[1]), self.layout[part][1])
        self._kernels.gather([(array, rows, out, Form(len(array), array.shape[1]))])
        return to_numpy(out)

    def write_part(self, part: str, ids: np.ndarray, values: np.ndarray) -> None:
        array, rows = self._rows(part, ids)
        self._kernels.scatter([(array, self._xp.asarray(values)[None])], rows, 1)

    def resume(self, end_units: np.ndarray) -> None:
        self.source.cursor[:] = self._xp.asarray(end_units)
