"""Moving rows out of rings and into them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpubuf_kernels.archive import Archive
from gpubuf_kernels.arrays import NUMPY, Array, arrays_of, to_tensor
from gpubuf_kernels.twin.codec import decode
from gpubuf_kernels.types import Form, Member, Placement, Read, Write

# Frames are fetched, converted and scaled this many elements at a time, so that each pass after
# the first finds them in the cache.
CHUNK_ELEMENTS = 1 << 20


def gather(reads: Sequence[Read], place: Placement | None = None) -> None:
    """Fill each output with its source's rows at the ids, converted as its form says."""
    fetched: dict[int, Array] = {}  # whole records, by the ids that fields share
    for source, ids, out, form in reads:
        if form.channels:
            _gather_frames(source, ids, out, form, place)
            continue
        values = out
        if place is not None:
            xp = arrays_of(ids)
            values = xp.empty((*ids.shape, form.width), xp.dtype_of(out))
        if type(source) is not Member:
            arrays_of(ids).take(
                source, _rows(ids, len(source)), values.reshape(*ids.shape, *source.shape[1:])
            )
        elif len(reads) == 1:
            np.frombuffer(values, source.rows.dtype)[...] = source.rows[
                _rows(ids, len(source.rows)).ravel()
            ]
        else:
            if (records := fetched.get(id(ids))) is None:
                rows = _rows(ids, len(source.records)).ravel()
                records = fetched[id(ids)] = NUMPY.take(source.records, rows).view(source.layout)
            np.frombuffer(values, source.rows.dtype)[...] = records[source.key]
        if form.padded:
            arrays_of(ids).bits(values)[ids < 0] = 0
        if place is not None:
            values = xp.bits(values).reshape(form.outer, -1, form.inner * form.width)
            xp.bits(out).reshape(form.outer, place.total, -1)[:, place.select(values.shape[1])] = (
                values
            )


def _rows(ids: Array, capacity: int) -> Array:
    return ids - ids // capacity * capacity  # NumPy vectorises this division, but not `%`


def _gather_frames(
    source: Any, ids: Array, out: Array, form: Form, place: Placement | None
) -> None:
    xp = arrays_of(ids)
    ids = ids.reshape(-1, form.stack)
    planes, pixels = form.stack * form.channels, form.width // form.channels
    shape = (pixels, planes) if form.interleave else (planes, pixels)
    frames = to_tensor(out).view(-1, *shape)
    targets = None
    if place is not None and form.outer == 1 and place.rows is None:
        frames = frames[place.offset * form.inner :]
    elif place is not None:
        targets = to_tensor(xp.arange(len(frames))).view(form.outer, place.total, form.inner)
        batch = len(ids) // (form.outer * form.inner)
        targets = targets[:, place.select(batch)].reshape(-1)

    chunk = min(len(ids), max(1, CHUNK_ELEMENTS // (planes * pixels)))
    row = (form.channels, pixels) if isinstance(source, Archive) else source.shape[1:]
    planar = xp.empty((chunk * form.stack, *row), torch.uint8)
    # Half floats are computed in float32 and rounded once.
    exact = torch.promote_types(frames.dtype, torch.float32) if form.divisor else frames.dtype
    scratch = frames.new_empty((chunk, *shape), dtype=exact)
    # Given a plain number, CUDA would multiply by its reciprocal and round differently.
    divisor = frames.new_full((), form.divisor, dtype=exact)
    for start in range(0, len(ids), chunk):
        part = ids[start : start + chunk]
        span = slice(start, start + len(part))
        fetched = planar[: len(part) * form.stack]
        _fetch(source, part.reshape(-1), fetched, form)
        raw = to_tensor(fetched).view(-1, planes, pixels)
        work = scratch[: len(part)]
        # The output is written once, by the last step that the form needs.
        direct = targets is None and exact == frames.dtype
        result = frames[span] if direct else work
        (work if form.divisor else result).copy_(raw.mT if form.interleave else raw)
        if form.shift:
            torch.add(work.div_(divisor), form.shift, out=result)
        elif form.divisor:
            torch.div(work, divisor, out=result)
        if form.padded:
            result.index_fill_(0, to_tensor(xp.nonzero(part[:, 0] < 0)), 0)
        if targets is not None:
            frames.index_copy_(0, targets[span], work.to(frames.dtype))
        elif not direct:
            frames[span] = work


def _fetch(source: Any, ids: Array, out: Array, form: Form) -> None:
    """Planar bytes. Padding gets some frame or none, for the caller to zero."""
    xp = arrays_of(ids)
    if not isinstance(source, Archive):
        xp.take(source, ids % len(source), out)
    elif not form.padded:
        decode(source, ids, out)
    elif (live := ids.max()) >= 0:
        decode(source, xp.where(ids < 0, live, ids), out)


def scatter(writes: Sequence[Write], ids: Array, envs: int, mask: Array = None) -> None:
    """Store `values[l, i]` at the id `ids[i] + l * envs`, where `mask[i]` is true.

    No two of those ids may share a row.
    """
    xp = arrays_of(ids)
    length = len(writes[0][1])
    kept = slice(None) if mask is None else xp.nonzero(mask)
    rows = (ids[kept] + xp.arange(0, length * envs, envs)[:, None]) % len(writes[0][0])
    for ring, values in writes:
        xp.bits(ring)[rows] = xp.bits(values)[:, kept]
