"""The frame codec in array operations. docs/compression-format.md defines its terms.

A block is handled as C int64 values, one a channel.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..archive import (
    BLOCK,
    LITERALS_SHIFT,
    MAX_BLOCKS,
    MAX_PERIOD,
    MULTIPLIER,
    OFFSET_SHIFT,
    RAW_KEY_SHIFT,
    Archive,
    Geometry,
    env_batches,
    groups_spanned,
)
from ..arrays import NUMPY_DTYPES, Array, arrays_of, to_tensor

_WORDS = {2: torch.int16, 4: torch.int32}
_CHUNK_BYTES = 1 << 21  # of frames encoded at a time, so that temporaries stay in the cache


class _Rows(NamedTuple):
    """Index rows, unpacked."""

    key: Array
    offset: Array
    literals: Array
    raw_key: Array
    depth: Array


def decode(archive: Archive, ids: Array, out: Array) -> None:
    """Writes the frames of live `ids` [N] to `out`, contiguous uint8 [N, C, H, W]."""
    g, xp, count = archive.geometry, arrays_of(ids), len(ids)
    if not count:
        return
    if not g.period:
        out[...] = _read(archive, _ring_rows(g, ids % g.envs, ids // g.envs)).reshape(out.shape)
        return
    planes = _view(_read_blocks(archive, ids), torch.int64).swapaxes(1, 2)
    if g.pixels % BLOCK:
        padded = _view(xp.contiguous(planes).reshape(-1), torch.uint8)
        out[...] = padded.reshape(count, g.channels, -1)[..., : g.pixels].reshape(out.shape)
    else:
        _view(out.reshape(count, g.channels, g.pixels), torch.int64)[...] = planes


def encode(archive: Archive, frames: Array, head: Array, oldest: Array, mask: Array) -> None:
    """Appends `frames`, uint8 [L, n, C, H, W], to the envs whose next ids are `head` [n].

    `mask` is None or bool [n]. Raises `oldest` [n] past the steps that no longer fit, and leaves
    advancing `head` to the caller.
    """
    g, xp = archive.geometry, arrays_of(head)
    chosen = xp.arange(len(head)) if mask is None else xp.nonzero(mask)
    append = _append_records if g.period else _append_plain
    for batch in env_batches(g, len(chosen)):
        envs = chosen[batch]
        # Each chunk hashes its open groups again, so it should not be much shorter than one.
        length = max(g.period, 1, _CHUNK_BYTES // (len(envs) * g.channels * g.pixels))
        for start in range(0, len(frames), length):
            chunk = frames[start : start + length, batch if mask is None else envs].swapaxes(0, 1)
            first = head[envs] + start * g.envs
            append(archive, chunk, first, oldest[envs])
            oldest[envs] = _oldest_intact(archive, oldest[envs], first + chunk.shape[1] * g.envs)


def _read_blocks(archive: Archive, ids: Array) -> Array:
    """uint8 [N, blocks, unit]: the blocks of live steps."""
    g, xp = archive.geometry, arrays_of(ids)
    env, rows = ids % g.envs, _read_index(archive, ids)
    # Tables are read at their greatest length; whatever follows a shorter one is passed over.
    span = xp.arange(_table_units(g, g.blocks))
    starts = xp.concatenate([rows.key[None], (rows.key + rows.offset)[None]])[..., None]
    tables = _read(archive, _ring_rows(g, env[:, None], starts + span))
    key, own = _view(tables.reshape(2, len(ids), -1), _WORDS[g.word])
    body = slice(g.header, g.header + g.blocks)
    in_order = xp.cast(xp.arange(g.blocks), _WORDS[g.word])

    raw = rows.literals == g.blocks
    masks = xp.contiguous(own[:, : g.header : 2] * ~raw[:, None])
    changed = _unpack_bits(_view(masks.reshape(-1), torch.uint8)).reshape(len(ids), -1)
    spots = xp.nonzero(xp.contiguous(changed[:, : g.blocks]).reshape(-1))
    counts = xp.search(spots, xp.arange(len(ids) + 1) * g.blocks - 1)
    sources = _ranges(xp.arange(len(ids)) * own.shape[1] + g.header, counts[1:] - counts[:-1])
    pointers = xp.contiguous(key[:, body])
    pointers[rows.raw_key == 1] = in_order
    pointers.reshape(-1)[spots] = xp.take(own.reshape(-1), sources)
    pointers[raw] = in_order

    units = xp.cast(pointers, torch.int64)
    units &= (1 << 8 * g.word) - 1
    start = (rows.key + rows.offset * raw) % g.units
    units += (env * g.units + start)[:, None]
    # Few groups straddle the end of a ring, and a remainder for every block would be slow.
    late = xp.nonzero(start + rows.offset + g.blocks > g.units)
    if len(late):
        units[late] -= (units[late] >= (env[late, None] + 1) * g.units) * g.units
    return _read(archive, units)


def _append_plain(archive: Archive, frames: Array, head: Array, oldest: Array) -> None:
    """Stores `frames` [n, L, C, H, W] as they are, each in the unit that its step number names."""
    g, xp, length = archive.geometry, arrays_of(head), frames.shape[1]
    env, kept = head % g.envs, xp.arange(max(0, length - g.units), length)
    rows = _ring_rows(g, env[:, None], head[:, None] // g.envs + kept)
    _write(archive, rows.reshape(-1), frames[:, -g.units :].reshape(-1, g.unit))
    archive.cursor[env] = head // g.envs + length


def _append_records(archive: Archive, frames: Array, head: Array, oldest: Array) -> None:
    """Stores `frames` [n, L, C, H, W] as records, and indexes them."""
    g, xp = archive.geometry, arrays_of(head)
    count, length = frames.shape[:2]
    env, step = head % g.envs, xp.arange(length)
    cursor = archive.cursor[env]

    # A group stays open only while its key is live: a checkpoint holds no other index rows.
    last = _read_index(archive, head - g.envs)
    stored = (last.depth + 1) % g.period
    stored *= head - stored * g.envs >= oldest
    age = stored[:, None] + step
    depth = age % g.period
    key_step = xp.maximum(step - depth + 1, 0)  # along an axis that starts with the stored key
    key_at = (xp.arange(count)[:, None], key_step)

    planes = _planes(g, frames)
    resumed = xp.nonzero(stored > 0)
    if len(resumed):
        stored_key = _read_blocks(archive, (head - stored * g.envs)[resumed])
        planes[resumed, 0] = _view(stored_key, torch.int64).swapaxes(1, 2)
    changed = (planes[:, 1:] != planes[key_at]).any(2) | (depth == 0)[..., None]
    changed = changed.reshape(-1, g.blocks)

    # A draft of each record has room for the longest table and every block; `keep` trims it.
    room = _table_units(g, g.blocks)
    draft = xp.empty((count, length, room + g.blocks, g.channels))
    for channel in range(g.channels):
        draft[:, :, room:, channel] = planes[:, 1:, channel]
    draft = draft.reshape(-1, g.channels)
    spots = xp.nonzero(changed.reshape(-1))
    frame = spots // g.blocks
    drafted = spots + (frame + 1) * room

    groups = groups_spanned(g, length)
    group = (xp.arange(count)[:, None] * groups + age // g.period).reshape(-1)
    known, known_env, known_pointers = _dictionary(archive, head, stored, cursor - last.key)
    source = _first_equal(
        g,
        xp.concatenate([known, xp.take(draft, drafted)]),
        xp.concatenate([known_env * groups, xp.take(group, frame)]),
        count * groups,
        len(known),
    )
    keep = xp.zeros((count * length, room + g.blocks), torch.bool)
    keep.reshape(-1)[drafted] = source == xp.arange(len(known), len(known) + len(spots))
    changes, literals = changed.sum(1), keep.sum(1)
    table = _table_units(g, changes)
    raw = table + literals >= g.blocks
    table[raw], literals[raw], keep[raw, room:] = 0, g.blocks, True
    keep[:, :room] = xp.arange(room) < table[:, None]

    sizes = (table + literals).reshape(count, length)
    ends = cursor[:, None] + sizes.cumsum(1)
    key = xp.concatenate([last.key[:, None], ends - sizes], 1)[key_at]
    raw_key = xp.concatenate([last.raw_key[:, None] == 1, raw.reshape(count, -1)], 1)[key_at]
    offset = ends - sizes - key

    kept = xp.nonzero(keep.reshape(-1))
    owner = kept // keep.shape[1]
    place = xp.empty(len(draft))  # of each kept unit, from the start of its group
    place[kept] = relative = _ranges(offset.reshape(-1), sizes.reshape(-1))
    pointers = xp.take(xp.concatenate([known_pointers, xp.take(place, drafted)]), source)
    draft.reshape(len(keep), -1)[:, : room * g.channels] = _tables(g, changed, changes, pointers)

    # Units and rows that this very call would overwrite are left out.
    units, owner_env = xp.take(key.reshape(-1), owner) + relative, owner // length
    lasting = xp.nonzero(units >= xp.take(ends[:, -1] - g.units, owner_env))
    rows = _ring_rows(g, xp.take(env, owner_env), units)
    values = _view(xp.take(draft, xp.take(kept, lasting)), torch.uint8)
    _write(archive, xp.take(rows, lasting), values)
    packed = offset << OFFSET_SHIFT | literals.reshape(count, -1) << LITERALS_SHIFT | depth
    packed |= xp.cast(raw_key, torch.int64) << RAW_KEY_SHIFT
    slots = (head[:, None] + step[-g.slots :] * g.envs) % len(archive.index)
    archive.index[slots, 0], archive.index[slots, 1] = key[:, -g.slots :], packed[:, -g.slots :]
    archive.cursor[env] = ends[:, -1]


def _planes(g: Geometry, frames: Array) -> Array:
    """int64 [n, 1 + L, C, blocks]: a frame of zeros, then `frames` [n, L, C, H, W], padded."""
    count, length = frames.shape[:2]
    padded = arrays_of(frames).zeros((count, 1 + length, g.channels, g.blocks * BLOCK), torch.uint8)
    padded[:, 1:, :, : g.pixels] = frames.reshape(count, length, g.channels, g.pixels)
    return _view(padded, torch.int64)


def _dictionary(
    archive: Archive, head: Array, stored: Array, size: Array
) -> tuple[Array, Array, Array]:
    """The literals [K, C] of open groups that hold `stored` [n] steps in `size` [n] units.

    With them come their envs [K], as positions in `head`, and their pointers [K].
    """
    g, xp = archive.geometry, arrays_of(head)
    owner = _repeat(xp.arange(len(head)), stored)
    ids = head[owner] + _ranges(-stored, stored) * g.envs
    rows = _read_index(archive, ids)
    end = size[owner]  # a record ends where the next one starts
    end[:-1] = xp.where(owner[1:] == owner[:-1], rows.offset[1:], end[:-1])
    pointers = _ranges(end - rows.literals, rows.literals)
    units = _repeat(rows.key, rows.literals) + pointers
    literals = _read(archive, _ring_rows(g, _repeat(ids % g.envs, rows.literals), units))
    return _view(literals, torch.int64), _repeat(owner, rows.literals), pointers


def _first_equal(g: Geometry, blocks: Array, group: Array, groups: int, start: int) -> Array:
    """For each of `blocks[start:]`, the first block of its group and bucket if equal, or itself."""
    xp = arrays_of(blocks)
    hashes = xp.zeros(len(blocks))
    for channel in range(g.channels):
        hashes ^= blocks[:, channel]
        hashes *= MULTIPLIER
        hashes ^= hashes >> 32
    bucket = (hashes * MULTIPLIER >> 64 - g.hash_bits) & (1 << g.hash_bits) - 1
    bucket += group << g.hash_bits

    order = xp.cast(xp.arange(len(blocks)), torch.int32)
    firsts = xp.empty(groups << g.hash_bits, torch.int32)
    to_tensor(firsts).scatter_reduce_(
        0, to_tensor(bucket), to_tensor(order), "amin", include_self=False
    )
    first = xp.cast(xp.take(firsts, bucket[start:]), torch.int64)
    difference = xp.take(blocks, first) ^ blocks[start:]
    for channel in range(1, g.channels):
        difference[:, 0] |= difference[:, channel]
    return xp.where(difference[:, 0] == 0, first, order[start:])


def _tables(g: Geometry, changed: Array, changes: Array, pointers: Array) -> Array:
    """int64 [N, ...]: tables at full length, for `changed` [N, blocks] with row sums `changes`."""
    xp, count, dtype = arrays_of(changed), len(changed), _WORDS[g.word]
    bits = xp.zeros((count, g.header // 2 * g.word * 8), torch.bool)
    bits[:, : g.blocks] = changed
    # Each product gathers eight flags in its top byte: as bits, and as their sum.
    flags = _view(bits, torch.int64)
    masks = xp.cast(flags * 0x0102040810204080 >> 56, torch.uint8)
    sums = flags * 0x0101010101010101 >> 56

    words = xp.zeros((count, _table_units(g, g.blocks) * g.unit // g.word), dtype)
    words[:, : g.header : 2] = _view(masks, dtype)
    words[:, 1 : g.header : 2] = xp.cast((sums.cumsum(1) - sums)[:, :: g.word], dtype)
    spots = _ranges(xp.arange(count) * words.shape[1] + g.header, changes)
    words.reshape(-1)[spots] = xp.cast(pointers, dtype)
    return _view(words, torch.int64)


def _oldest_intact(archive: Archive, oldest: Array, head: Array) -> Array:
    """The first ids from `oldest` on that still have their slot and their whole group."""
    g, xp = archive.geometry, arrays_of(head)
    low = xp.maximum(oldest, head - g.slots * g.envs)
    if not g.period:
        return low
    floor = archive.cursor[head % g.envs] - g.units
    # Keys ascend, and the newest group always fits. Each round passes over at least one group.
    ahead = xp.arange(4 * MAX_PERIOD) * g.envs
    while (archive.index[low % len(archive.index), 0] < floor).any():
        ids = low[:, None] + xp.minimum(ahead, (head - low - g.envs)[:, None])
        low = low + (archive.index[ids % len(archive.index), 0] < floor[:, None]).sum(1) * g.envs
    return low


def _read_index(archive: Archive, ids: Array) -> _Rows:
    key, packed = arrays_of(ids).take(archive.index, ids % len(archive.index)).T
    return _Rows(
        key,
        packed >> OFFSET_SHIFT,
        packed >> LITERALS_SHIFT & MAX_BLOCKS,
        packed >> RAW_KEY_SHIFT & 1,
        packed & MAX_PERIOD - 1,
    )


def _table_units(g: Geometry, changes: Array) -> Array:
    return ((g.header + changes) * g.word + g.unit - 1) // g.unit


def _ring_rows(g: Geometry, env: Array, units: Array) -> Array:
    # NumPy divides by a constant several times faster than it takes a remainder.
    return units + (env - units // g.units) * g.units


def _read(archive: Archive, rows: Array) -> Array:
    store = arrays_of(archive.data)
    return arrays_of(rows).asarray(store.take(archive.data, store.asarray(rows)))


def _write(archive: Archive, rows: Array, units: Array) -> None:
    store = arrays_of(archive.data)
    archive.data[store.asarray(rows)] = store.asarray(units)


def _unpack_bits(octets: Array) -> Array:
    """bool [8 N] from uint8 [N], lowest bit first."""
    copies = arrays_of(octets).cast(octets, torch.int64) * 0x0101010101010101
    return _view(copies & 0x8040201008040201 - (1 << 64), torch.uint8) != 0


def _ranges(starts: Array, counts: Array) -> Array:
    """`range(start, start + count)` for each pair, joined."""
    shifts = _repeat(starts + counts - counts.cumsum(0), counts)
    return shifts + arrays_of(starts).arange(len(shifts))


def _repeat(values: Array, counts: Array) -> Array:
    if isinstance(values, np.ndarray):
        return values.repeat(counts)
    return values.repeat_interleave(counts)


def _view(array: Array, dtype: torch.dtype) -> Array:
    return array.view(NUMPY_DTYPES[dtype] if isinstance(array, np.ndarray) else dtype)
