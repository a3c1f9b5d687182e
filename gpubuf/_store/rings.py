"""Each field's ring: where its rows lie, and how kernels reach them."""

from collections.abc import Collection, Mapping
from math import prod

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
    """One field's steps: raw `rows`, a compressed `archive`, or the `addresses` of mapped rows."""

    def __init__(self, field: AnyField, staged: bool) -> None:
        self.field = field
        self.staged = staged  # whether the steps are on the host, out of the device's reach
        self.rows: torch.Tensor | None = None  # uint8 [capacity, bytes]
        self.archive: archive.Archive | None = None
        self.addresses: torch.Tensor | None = None  # [capacity]
        self.chunks: list[np.ndarray] = []  # the memory that those addresses lie in
        self.stamps: torch.Tensor | None = None  # [capacity]: when each row was last overwritten
        self.interleaved = isinstance(field, Image) and field.layout == "HWC" and field.shape[2] > 1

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
        return Write(
            self.field.nbytes,
            values,
            finals,
            channels,
            self.rows,
            self.archive,
            self.addresses,
            staged,
        )


class Allocation:
    """The rings that a buffer needs. `mapped` names fields whose rows lie in a checkpoint."""

    def __init__(
        self,
        fields: Mapping[str, AnyField],
        envs: int,
        capacity: int,
        store: Store,
        device: Device,
        mapped: Collection[str],
    ) -> None:
        self._fields, self._capacity, self._device = fields, capacity, device
        self._geometries = {name: _geometry(name, f, envs, capacity) for name, f in fields.items()}
        self.needs: dict[str, memory.Need] = {}
        for name, field in fields.items():
            place = field.store or store
            if name in ACCOUNTED and memory.is_staged(place, device):
                place = "device"  # kernels compute with these few bytes
            nbytes = capacity * field.nbytes
            if geometry := self._geometries[name]:
                nbytes = sum(
                    prod(s) * dtype.itemsize for s, dtype in archive.layout(geometry).values()
                )
            if name not in mapped:
                self.needs[name] = memory.Need(name, place, nbytes)

    def rings(self) -> dict[str, Ring]:
        return {name: self._ring(name, field) for name, field in self._fields.items()}

    def _ring(self, name: str, field: AnyField) -> Ring:
        device = self._device
        if name not in self.needs:
            ring = Ring(field, not device.on_host)
            ring.addresses = Device().state(self._capacity)
            return ring
        store = self.needs[name].store
        ring = Ring(field, memory.is_staged(store, device))
        if geometry := self._geometries[name]:
            # Only the bytes follow `store`. Their index lies where the codec runs.
            layout, state = archive.layout(geometry), (Device() if ring.staged else device).state
            data = memory.allocate(layout["data"][0], store, device)  # type: ignore[arg-type]
            ring.archive = archive.Archive(
                data, state(*layout["index"]), state(*layout["cursor"]), geometry
            )
        else:
            ring.rows = memory.allocate((self._capacity, field.nbytes), store, device)
        return ring


def _geometry(name: str, field: AnyField, envs: int, capacity: int) -> archive.Geometry | None:
    if not isinstance(field, Image) or field.max_bytes is None:
        return None
    try:
        return archive.plan(field.planar_shape, envs, capacity, field.max_bytes)
    except ValueError as error:
        raise ValueError(f"field {name!r}: {error}") from None
