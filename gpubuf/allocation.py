"""Deciding where each field's ring lies, and allocating them all or none."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import torch

from gpubuf import memory
from gpubuf.backend import Backend
from gpubuf.columns import Column, CompressedColumn, stored_shape
from gpubuf.fields import BOUNDARY_FLAGS, OUTCOMES, AnyField, Image, Store
from gpubuf.ledger import Ledger
from gpubuf_kernels import archive
from gpubuf_kernels.arrays import NUMPY_DTYPES
from gpubuf_kernels.types import Member

# A small read costs the CPU a cache miss whatever its size, so fields up to this size share a
# record. 1,024 rows of four fields, out of 8 million, took 25 µs that way and 55 µs apart.
PACKED_BYTES = 256


def allocate(
    fields: Mapping[str, AnyField],
    envs: int,
    capacity: int,
    store: Store,
    backend: Backend,
    origin: int | None,
    sources: Mapping[str, Any],
) -> tuple[Ledger, dict[str, Column], int]:
    """The ledger, each field's column, and their bytes. `sources` are host rows that exist."""
    episodic = any(flag in fields for flag in BOUNDARY_FLAGS)
    new = {name: field for name, field in fields.items() if name not in sources}
    stores = {name: field.store or store for name, field in new.items()}
    for name in OUTCOMES:  # samplers compute with these few bytes, so kernels must reach them
        if name in stores and memory.is_staged(stores[name], backend):
            stores[name] = "device"
    geometries = {name: _geometry(name, field, envs, capacity) for name, field in new.items()}
    needs = [
        memory.Need(name, stores[name], _bytes(field, geometries[name], capacity))
        for name, field in new.items()
    ]
    needs.append(memory.Need("(index)", "device", Ledger.bytes_for(envs, capacity, episodic)))
    memory.check_room(needs, backend)

    def column(name: str, field: AnyField, ledger: Ledger, members: dict[str, Member]) -> Column:
        if name in sources:
            return Column(field, sources[name], not backend.on_host, ledger)
        if (geometry := geometries[name]) is not None:
            return CompressedColumn(field, geometry, stores[name], ledger)
        shape = (capacity, *stored_shape(field))
        if name in members:
            rows = members[name].rows.view((NUMPY_DTYPES[field.dtype], shape[1:]))
            return Column(field, rows, False, ledger, members[name])
        rows = memory.allocate(shape, field.dtype, stores[name], backend)
        return Column(field, rows, memory.is_staged(stores[name], backend), ledger)

    def everything() -> tuple[Ledger, dict[str, Column], int]:
        in_memory = {name: new[name] for name in new if stores[name] in ("device", "host")}
        members = _pack(in_memory, capacity) if backend.on_host else {}
        ledger = Ledger(backend, envs, capacity, episodic, origin)
        columns = {name: column(name, field, ledger, members) for name, field in fields.items()}
        return ledger, columns, sum(need.nbytes for need in needs)

    try:
        return everything()
    except (MemoryError, torch.OutOfMemoryError) as error:
        cause = str(error).split(". ")[0]
    raise memory.too_big(needs, cause)  # out here, no traceback keeps the allocated part alive


def _geometry(name: str, field: AnyField, envs: int, capacity: int) -> archive.Geometry | None:
    if not isinstance(field, Image) or field.max_bytes is None:
        return None
    try:
        return archive.plan(field.planar_shape, envs, capacity, field.max_bytes)
    except ValueError as error:
        raise ValueError(f"field {name!r}: {error}") from None


def _bytes(field: AnyField, geometry: archive.Geometry | None, capacity: int) -> int:
    if geometry is None:
        return capacity * field.nbytes
    return sum(prod(shape) * dtype.itemsize for shape, dtype in archive.layout(geometry).values())


def _pack(fields: Mapping[str, AnyField], capacity: int) -> dict[str, Member]:
    small = {
        name: field.nbytes
        for name, field in fields.items()
        if not isinstance(field, Image) and field.nbytes <= PACKED_BYTES
    }
    if len(small) < 2:
        return {}
    keys = {name: f"f{number}" for number, name in enumerate(small)}
    record = np.dtype([(keys[name], f"V{size}") for name, size in small.items()])
    records = np.empty(capacity, f"V{record.itemsize}")
    return {
        name: Member(records, record, key, records.view(record)[key]) for name, key in keys.items()
    }
