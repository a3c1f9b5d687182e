"""Each field's ring: where its rows lie, and how kernels reach them."""

from math import prod
from pathlib import Path

import numpy as np
import torch

from gpubuf._store import memory
from gpubuf._store.device import Device
from gpubuf.fields import ACCOUNTED, AnyField, Image, Store
from gpubuf_kernels.codec import archive
from gpubuf_kernels.move.gather import Frames, Read
from gpubuf_kernels.move.write import Write


def stored_shape(field: AnyField) -> tuple[int, ...]:
    """Frames are stored planar: they are transposed once, and read many times."""
    return field.planar_shape if isinstance(field, Image) else field.shape


class Ring:
    """One field's steps: raw `rows`, a compressed `archive`, or the `addresses` of mapped rows.

    It takes no memory until `allocate`.

    Args:
        store: the buffer's, or None if this field's rows stay in a checkpoint.
    """

    def __init__(
        self, name: str, field: AnyField, envs: int, rows: int, store: Store | None, device: Device
    ) -> None:
        self.field, self._capacity, self._device = field, rows, device
        self.rows: torch.Tensor | None = None  # uint8 [capacity, bytes]
        self.archive: archive.Archive | None = None
        self.addresses: torch.Tensor | None = None  # [capacity]
        self.chunks: list[np.ndarray] = []  # the memory that those addresses lie in
        self.stamps: torch.Tensor | None = None  # [capacity]: when each row was last overwritten
        self.interleaved = isinstance(field, Image) and field.layout == "HWC" and field.shape[2] > 1

        store = store and (field.store or store)
        if name in ACCOUNTED and isinstance(store, Path) and not device.on_host:
            store = "device"  # kernels compute with these few bytes
        # Whether the steps are on the host, out of the device's reach.
        self.staged = not device.on_host and not isinstance(store, str)
        self._geometry, nbytes = None, rows * field.nbytes
        if isinstance(field, Image) and field.max_bytes:
            try:
                self._geometry = archive.plan(field.planar_shape, envs, rows, field.max_bytes)
            except ValueError as error:
                raise ValueError(f"field {name!r}: {error}") from None
            parts = archive.layout(self._geometry).values()
            nbytes = sum(prod(shape) * dtype.itemsize for shape, dtype in parts)
        self.need = memory.Need(name, store, nbytes) if store else None

    def allocate(self) -> None:
        device = self._device
        if self.need is None:
            self.addresses = Device().state(self._capacity)
        elif self._geometry is None:
            shape = self._capacity, self.field.nbytes
            self.rows = memory.allocate(shape, self.need.store, device)
        else:
            # Only the bytes follow the store. Their index lies where the codec runs.
            data, *rest = archive.layout(self._geometry).values()
            index, cursor = ((Device() if self.staged else device).state(*part) for part in rest)
            rows = memory.allocate(data[0], self.need.store, device)
            self.archive = archive.Archive(rows, index, cursor, self._geometry)

    def frames(self, interleaved: bool) -> Frames | None:
        """What the gather must do to give whole uint8 frames, unless a plain copy does."""
        if not interleaved and self.archive is None:
            return None
        channels, height, width = stored_shape(self.field)
        return Frames(channels, height, width, height, width, interleaved)

    def read(self, view: int, frames: Frames | None) -> Read:
        read = Read(self.field.nbytes, -1, view, frames=frames)
        return read._replace(ring=self.rows, addresses=self.addresses, archive=self.archive)

    def write(self, values: int, finals: int, staged: int = -1) -> Write:
        channels = self.field.shape[2] if self.interleaved else 0
        write = Write(self.field.nbytes, values, finals, channels, staged=staged)
        return write._replace(ring=self.rows, addresses=self.addresses, archive=self.archive)
