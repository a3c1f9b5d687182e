"""Moving rows out of rings and into them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpubuf_kernels.archive import Archive
from gpubuf_kernels.arrays import NUMPY, Array, arrays_of, to_tensor
from gpubuf_kernels.twin.codec import decode
from gpubuf_kernels.types import Form, Member, Placement, Read, Write

# Frames are fetched, converted and scaled this many elements a thread at a time, so that each pass
# after the first finds them in the cache.
CHUNK_ELEMENTS = 1 << 18
THREADED_ROWS = 4096  # from here on, records outgrow the cache, and torch's threads pay


def gather(reads: Sequence[Read], place: Placement | None = None) -> None:
    """Fill each output with its source's rows at the ids, converted as its form says."""
    fetched: dict[int, Array] = {}  # by the ids that members share
    for source, ids, out, form in reads:
        if form.channels:
            _gather_frames(source, ids, out, form, place)
            continue
        values = out
        if place is not None:
            xp = arrays_of(ids)
            values = xp.empty((*ids.shape, form.width), xp.dtype_of(out))
        if type(source) is not Member:
            shape = *ids.shape, *source.shape[1:]
            arrays_of(ids).take(source, ids % len(source), values.reshape(shape))
        else:
            if (known := fetched.get(id(ids))) is None:
                known = fetched[id(ids)] = _locate(source, ids)
            _extract(source, known, values)
        if form.padded:
            arrays_of(ids).bits(values)[ids < 0] = 0
        if place is not None:
            values = xp.bits(values).reshape(form.outer, -1, form.inner * form.width)
            xp.bits(out).reshape(form.outer, place.total, -1)[:, place.select(values.shape[1])] = (
                values
            )


def _locate(member: Member, ids: np.ndarray) -> Array:
    """What the fields that are read at these ids share: whole records, or else the rows."""
    rows = NUMPY.wrap(ids, len(member.records)).ravel()
    if len(rows) >= THREADED_ROWS:
        return rows
    return member.records.take(rows, 0, None, "clip").view(member.layout)


def _extract(member: Member, located: Array, out: np.ndarray) -> None:
    values = np.frombuffer(out, member.rows.dtype)
    if located.dtype.names:
        values[...] = located[member.key]
    elif values.itemsize == 1:  # torch is slow to select single bytes
        values[...] = member.rows[located]
    else:
        source, target = (
            torch.from_numpy(a[:, None].view(np.uint8)) for a in (member.rows, values)
        )
        torch.index_select(source, 0, torch.from_numpy(located), out=target)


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

    # Half floats are computed in float32 and rounded once.
    exact = torch.promote_types(frames.dtype, torch.float32) if form.divisor else frames.dtype
    direct = targets is None and exact == frames.dtype
    compressed, fetch = isinstance(source, Archive), _fetcher(source, ids.reshape(-1), form)
    if direct and not (form.divisor or form.interleave or form.padded or compressed):
        return fetch(slice(None), frames[: len(ids)].view(-1, form.width))

    elements = CHUNK_ELEMENTS * torch.get_num_threads() * (4 if compressed else 1)
    chunk = min(len(ids), max(1, elements // (planes * pixels)))
    fetched = frames.new_empty((chunk * form.stack, form.width), dtype=torch.uint8)
    planar, work = (
        fetched.view(chunk, planes, pixels),
        frames.new_empty((chunk, *shape), dtype=exact),
    )
    # Given a plain number, CUDA would multiply by its reciprocal and round differently.
    divisor = frames.new_full((), form.divisor, dtype=exact)
    for start in range(0, len(ids), chunk):
        stop = min(start + chunk, len(ids))
        if (rows := stop - start) < chunk:
            fetched, planar, work = fetched[: rows * form.stack], planar[:rows], work[:rows]
        fetch(slice(start * form.stack, stop * form.stack), fetched)
        # The output is written once, by the last step that the form needs.
        result = frames[start:stop] if direct else work
        _arrange(planar, work if form.divisor else result, form.interleave)
        if form.shift:
            torch.add(work.div_(divisor), form.shift, out=result)
        elif form.divisor:
            torch.div(work, divisor, out=result)
        if form.padded:
            result.index_fill_(0, to_tensor(xp.nonzero(ids[start:stop, 0] < 0)), 0)
        if targets is not None:
            frames.index_copy_(0, targets[start:stop], work.to(frames.dtype))
        elif not direct:
            frames[start:stop] = work


def _fetcher(source: Any, ids: Array, form: Form) -> Callable[[slice, torch.Tensor], Any]:
    """A function that puts the frames of a slice of the ids into uint8 [n, width].

    Padding gets some frame or none, for the caller to zero.
    """
    xp = arrays_of(ids)
    if isinstance(source, Archive):
        if form.padded:
            ids = xp.where(ids < 0, ids.max(), ids)
        if ids[0] < 0:
            return lambda part, out: None
        shape = -1, form.channels, form.width // form.channels
        return lambda part, out: decode(source, ids[part], xp.asarray(out.view(shape)))
    rows = ids % len(source)
    if not isinstance(source, np.ndarray | torch.Tensor):
        return lambda part, out: xp.take(source, rows[part], xp.asarray(out))
    table, index = to_tensor(source).view(len(source), -1), to_tensor(rows)
    return lambda part, out: torch.index_select(table, 0, index[part], out=out)  # on all threads


def _arrange(planar: torch.Tensor, out: torch.Tensor, interleave: bool) -> None:
    if not interleave:
        out.copy_(planar)
        return
    for plane, target in zip(planar.unbind(1), out.unbind(2), strict=True):
        target.copy_(plane)  # twice as fast as one transposing copy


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
