"""The frame encoder in Triton, and the device functions that decode.

Encoding takes four launches, as each needs what all programs of the one before wrote:

1. `_enter` cuts frames into blocks, and finds the first block in each bucket of each group.
2. `_match` finds every block's source, and so every record's size.
3. `_place` sums the sizes, and updates the index, the cursors and the oldest ids.
4. `_write` fills in the records.

A block's *ordinal* orders it in its group. It is `depth * blocks + block` for the steps being
added, and the pointer for a literal already stored, which is always less.
"""

import torch
import triton
import triton.language as tl

from .. import archive as formats
from ..archive import Archive, env_batches, groups_spanned
from .codec_format import (
    BLOCK,
    LITERALS_SHIFT,
    OFFSET_SHIFT,
    RAW_KEY_SHIFT,
    block_rows,
    decode_runs,
    decode_tile,
    index_row,
    load_channel,
    read_index,
    ring_row,
    word_at,
)

__all__ = ["decode_runs", "decode_tile", "encode"]

MULTIPLIER = tl.constexpr(formats.MULTIPLIER)
TILE = tl.constexpr(512)
STEP_TILE = tl.constexpr(128)
WARPS = 16  # a thread for each block; with 8, `_match` spills registers on sm_90

# Columns of `records`, which carries each step's numbers from launch to launch.
TABLE, LITERALS, START, KEY, DEPTH, COLUMNS = (tl.constexpr(column) for column in range(6))

# Neither a call's length nor the alignment of one env's views may cause a compilation.
_kernel = triton.jit(
    do_not_specialize=[
        *("head", "oldest", "mask", "frames"),
        *("step_stride", "env_stride", "groups", "length"),
    ]
)


def encode(
    archive: Archive,
    frames: torch.Tensor,
    head: torch.Tensor,
    oldest: torch.Tensor,
    mask: torch.Tensor | None,
) -> None:
    """See `twin.codec.encode`. `head` and `oldest` are contiguous."""
    if len(frames):
        for batch in env_batches(archive.geometry, len(head)):
            chosen = None if mask is None else mask[batch].contiguous()
            _launch(archive, frames[:, batch], head[batch], oldest[batch], chosen)


def _launch(
    archive: Archive,
    frames: torch.Tensor,
    head: torch.Tensor,
    oldest: torch.Tensor,
    mask: torch.Tensor | None,
) -> None:
    data, index, cursor, g = archive
    length, count, *_, width = frames.shape
    steps = count * length
    source = (frames, *frames.stride(), width)
    if not g.period:
        _copy_plain[(steps,)](data, cursor, head, oldest, mask, *source, length, g)
        return

    groups = groups_spanned(g, length)
    blocks = head.new_empty((steps, g.blocks, g.channels))
    firsts = head.new_full((count * groups, 1 << g.hash_bits), 2**31 - 1, dtype=torch.int32)
    sources, ranks = (firsts.new_empty((steps, g.blocks)) for _ in range(2))
    records = head.new_empty((steps, COLUMNS.value))
    state = (data, index, cursor, head, oldest, mask)
    _enter[(count * (g.period - 1 + length),)](
        *state, blocks, firsts, *source, groups, length, g, num_warps=WARPS
    )
    _match[(steps,)](
        *state, blocks, firsts, sources, ranks, records, groups, length, g, num_warps=WARPS
    )
    _place[(count,)](index, cursor, head, oldest, mask, records, length, g)
    _write[(steps,)](
        data, cursor, head, mask, blocks, sources, ranks, records, length, g, num_warps=WARPS
    )


@_kernel
def _copy_plain(
    data, cursor, head, oldest, mask,
    frames, step_stride: tl.int64, env_stride: tl.int64, channel_stride, row_stride, column_stride,
    W: tl.constexpr, length: tl.int64, G: tl.constexpr,
):  # fmt: skip
    i, t = tl.program_id(0) // length, tl.program_id(0) % length
    if _skipped(mask, i) | (t < length - G.units):
        return
    id = tl.load(head + i) + t * G.envs
    env, step = id % G.envs, id // G.envs
    frame = frames + t * step_stride + i * env_stride
    unit = data + ring_row(env, step % G.units, 0, G) * G.unit
    for first in range(0, G.unit, TILE):
        byte = first + tl.arange(0, TILE).to(tl.int64)
        pixel = byte % G.pixels
        at = byte // G.pixels * channel_stride + pixel // W * row_stride + pixel % W * column_stride
        tl.store(unit + byte, tl.load(frame + at, byte < G.unit), byte < G.unit)
    if t == length - 1:
        tl.store(cursor + env, step + 1)
        tl.atomic_max(oldest + i, id - (G.slots - 1) * G.envs)


@_kernel
def _enter(
    data, index, cursor, head, oldest, mask, blocks, firsts,
    frames, step_stride: tl.int64, env_stride: tl.int64, channel_stride, row_stride, column_stride,
    W: tl.constexpr, groups: tl.int64, length: tl.int64, G: tl.constexpr,
):  # fmt: skip
    # Negative steps are those already stored in the open group.
    i = tl.program_id(0) // (G.period - 1 + length)
    t = tl.program_id(0) % (G.period - 1 + length) - (G.period - 1)
    id = tl.load(head + i)
    age = _stored(index, id, tl.load(oldest + i), G) + t
    if _skipped(mask, i) | (age < 0):
        return
    buckets = firsts + (i * groups + age // G.period << G.hash_bits)
    if t < 0:
        _enter_literals(data, index, cursor, id + t * G.envs, t == -1, buckets, G)
    else:
        frame = frames + t * step_stride + i * env_stride
        lane = tl.arange(0, BLOCK)[None, :]
        for first in range(0, G.blocks, TILE):
            block = first + tl.arange(0, TILE)
            inside = block < G.blocks
            pixel = block[:, None] * BLOCK + lane
            at = (pixel // W).to(tl.int64) * row_stride + (pixel % W).to(tl.int64) * column_stride
            own = blocks + ((i * length + t) * G.blocks + block) * G.channels
            hashes = tl.zeros([TILE], tl.int64)
            for channel in range(G.channels):
                values = tl.load(frame + at, pixel < G.pixels, 0)
                run = tl.sum(values.to(tl.int64) << lane * 8, 1)
                tl.store(own + channel, run, inside)
                hashes = _mix(hashes, run)
                at += channel_stride
            ordinal = (age % G.period).to(tl.int32) * G.blocks + block
            tl.atomic_min(buckets + _bucket(hashes, G), ordinal, inside, "relaxed")


@triton.jit
def _enter_literals(data, index, cursor, id, newest, buckets, G: tl.constexpr):
    env = id % G.envs
    key, _, literals, _, _ = read_index(index, id, G)
    _, following, _, _, _ = read_index(index, id + G.envs, G)
    end = tl.where(newest, (tl.load(cursor + env) - key).to(tl.int32), following)
    first = end - literals
    while first < end:  # the interpreter's `range` takes only constants
        pointer = first + tl.arange(0, TILE)
        rows = ring_row(env, key % G.units, pointer, G)
        bucket = _bucket_of(data, rows, pointer < end, G)
        tl.atomic_min(buckets + bucket, pointer, pointer < end, "relaxed")
        first += TILE


@_kernel
def _match(
    data, index, cursor, head, oldest, mask, blocks, firsts, sources, ranks, records,
    groups: tl.int64, length: tl.int64, G: tl.constexpr,
):  # fmt: skip
    """Sets `sources` to an ordinal, or -1 if unchanged, and `ranks` to the literals before."""
    step = tl.program_id(0).to(tl.int64)
    i, t = step // length, step % length
    if _skipped(mask, i):
        return
    id = tl.load(head + i)
    age = _stored(index, id, tl.load(oldest + i), G) + t
    depth = (age % G.period).to(tl.int32)
    buckets = firsts + (i * groups + age // G.period << G.hash_bits)
    key_id = id + (t - depth) * G.envs
    key, _, _, _, _ = read_index(index, key_id, G)  # of use only if `depth > t`
    origin = (step - depth) * G.blocks  # the row of `blocks` for ordinal 0

    changes, literals = 0, 0
    for first in range(0, G.blocks, TILE):
        block = first + tl.arange(0, TILE)
        inside = block < G.blocks
        own, ordinal = step * G.blocks + block, depth * G.blocks + block
        if depth > t:
            rows = block_rows(data, index, key_id, block, inside, G)
            changed = inside & ~_equal(blocks, own, data, rows, inside, G)
        else:
            after_key = inside & (ordinal >= G.blocks)
            changed = inside & ~_equal(blocks, own, blocks, origin + block, after_key, G)

        source = tl.load(buckets + _bucket_of(blocks, own, changed, G), changed, 0)
        earlier, stored = changed & (source < ordinal), source < (depth - t) * G.blocks
        rows = ring_row(id % G.envs, key % G.units, source, G)
        found = _equal(blocks, own, data, rows, earlier & stored, G)
        found |= _equal(blocks, own, blocks, origin + source, earlier & ~stored, G)
        literal = (changed & ~found).to(tl.int32)
        tl.store(sources + own, tl.where(changed, tl.where(found, source, ordinal), -1), inside)
        tl.store(ranks + own, literals + tl.cumsum(literal, 0) - literal, inside)
        changes += tl.sum(changed.to(tl.int32))
        literals += tl.sum(literal)

    table = tl.cdiv((G.header + changes) * G.word, G.unit)
    raw = table + literals >= G.blocks
    record = records + step * COLUMNS
    tl.store(record + TABLE, tl.where(raw, 0, table))
    tl.store(record + LITERALS, tl.where(raw, G.blocks, literals))
    tl.store(record + DEPTH, depth)


@_kernel
def _place(index, cursor, head, oldest, mask, records, length: tl.int64, G: tl.constexpr):
    i = tl.program_id(0).to(tl.int64)
    if _skipped(mask, i):
        return
    id, low = tl.load(head + i), tl.load(oldest + i)
    stored_key, _, _, stored_raw, _ = read_index(index, _previous(id, G), G)
    end = tl.load(cursor + id % G.envs)
    records += i * length * COLUMNS

    first = tl.zeros_like(i)
    while first < length:
        t = first + tl.arange(0, STEP_TILE)
        record, inside = records + t * COLUMNS, t < length
        literals = tl.load(record + LITERALS, inside, 0)
        size = tl.load(record + TABLE, inside, 0) + literals
        start = end + tl.cumsum(size, 0) - size
        end += tl.sum(size)
        tl.store(record + START, start, inside)
        tl.debug_barrier()
        depth = tl.load(record + DEPTH, inside, 0)
        key_record, added = record - depth * COLUMNS, inside & (depth <= t)
        key = tl.where(added, tl.load(key_record + START, added), stored_key)
        raw_key = tl.where(added, tl.load(key_record + TABLE, added) == 0, stored_raw).to(tl.int64)
        tl.store(record + KEY, key, inside)
        packed = start - key << OFFSET_SHIFT | literals << LITERALS_SHIFT | depth
        row, lasting = index_row(index, id + t * G.envs, G), inside & (t >= length - G.slots)
        tl.store(row, key, lasting)
        tl.store(row + 1, packed | raw_key << RAW_KEY_SHIFT, lasting)
        first += STEP_TILE
    tl.debug_barrier()

    # Bisect for the first step whose group is whole. Most calls evict nothing: ask that first.
    newest = id + (length - 1) * G.envs
    low = tl.maximum(low, newest - (G.slots - 1) * G.envs)
    doubtful = tl.where(_intact(index, low, end, G), 0, (newest - low) // G.envs)
    while doubtful > 0:
        half = doubtful // 2
        intact = _intact(index, low + half * G.envs, end, G)
        low += tl.where(intact, 0, half + 1) * G.envs
        doubtful = tl.where(intact, half, doubtful - half - 1)
    tl.store(cursor + id % G.envs, end)
    tl.store(oldest + i, low)


@_kernel
def _write(
    data, cursor, head, mask, blocks, sources, ranks, records, length: tl.int64, G: tl.constexpr
):
    step = tl.program_id(0).to(tl.int64)
    i, t = step // length, step % length
    if _skipped(mask, i):
        return
    env, record = tl.load(head + i) % G.envs, records + step * COLUMNS
    table, depth = tl.load(record + TABLE), tl.load(record + DEPTH)
    start, key = tl.load(record + START), tl.load(record + KEY)
    # Later steps of this launch own the place of the record's first `lost` units.
    lost = tl.load(cursor + env) - G.units - start
    start %= G.units
    units = data.to(tl.pointer_type(tl.int64))
    per_mask: tl.constexpr = 8 * G.word

    changes = 0
    for first in range(0, G.blocks, TILE):
        block = first + tl.arange(0, TILE)
        inside = block < G.blocks
        own, ordinal = step * G.blocks + block, depth * G.blocks + block
        source = tl.load(sources + own, inside, -1)
        place = tl.where(table == 0, block, table + tl.load(ranks + own, inside, 0))
        literal = inside & (place >= lost) & tl.where(table == 0, True, source == ordinal)
        for channel in range(G.channels):
            run = load_channel(blocks, own, channel, literal, G)
            tl.store(units + ring_row(env, start, place, G) * G.channels + channel, run, literal)

        if table > 0:
            changed = source >= 0
            added = changed & (source >= (depth - t) * G.blocks)
            owner = record + (source // G.blocks - depth) * COLUMNS
            owner_table = tl.load(owner + TABLE, added, 0)
            rank = tl.load(ranks + (step - depth) * G.blocks + source, added, 0)
            pointer = tl.where(owner_table == 0, source % G.blocks, owner_table + rank)
            pointer = tl.where(added, tl.load(owner + START, added, 0) - key + pointer, source)
            ones = changed.to(tl.int32)
            word = G.header + changes + tl.cumsum(ones, 0) - ones
            _store_words(data, env, start, lost, word, pointer, changed, G)

            bits = tl.reshape(ones, [TILE // per_mask, per_mask])
            flags, counts = tl.sum(bits << tl.arange(0, per_mask)[None, :], 1), tl.sum(bits, 1)
            before = changes + tl.cumsum(counts, 0) - counts
            entry = (first // per_mask + tl.arange(0, TILE // per_mask)) * 2
            _store_words(data, env, start, lost, entry, flags, entry < G.header, G)
            _store_words(data, env, start, lost, entry + 1, before, entry < G.header, G)
            changes += tl.sum(counts)

    padded = (table * (G.unit // G.word)).to(tl.int32)
    for first in range(0, G.unit // G.word, TILE):
        word = G.header + changes + first + tl.arange(0, TILE)
        _store_words(data, env, start, lost, word, tl.zeros_like(word), word < padded, G)


@triton.jit
def _store_words(data, env, start, lost, word, values, mask, G: tl.constexpr):
    lasting = word // (G.unit // G.word) >= lost
    tl.store(word_at(data, env, start, 0, word, G), values, mask & lasting)


@triton.jit
def _skipped(mask, i):
    if mask is None:
        return i < 0
    else:
        return tl.load(mask + i) == 0


@triton.jit
def _previous(id, G: tl.constexpr):
    """The id before, or some id if there is none."""
    return tl.maximum(id - G.envs, 0)


@triton.jit
def _stored(index, head, oldest, G: tl.constexpr):
    """How many steps an env's open group holds. It stays open only while its key is live."""
    _, _, _, _, depth = read_index(index, _previous(head, G), G)
    stored = (depth.to(tl.int64) + 1) % G.period
    return tl.where(head - stored * G.envs >= oldest, stored, 0)


@triton.jit
def _intact(index, id, cursor, G: tl.constexpr):
    return tl.load(index_row(index, id, G)) >= cursor - G.units


@triton.jit
def _equal(units, rows, others, other_rows, mask, G: tl.constexpr):
    """Whether two blocks are equal; false outside `mask`."""
    equal = mask
    for channel in range(G.channels):
        run = load_channel(units, rows, channel, mask, G)
        equal &= run == load_channel(others, other_rows, channel, mask, G)
    return equal


@triton.jit
def _bucket_of(units, rows, mask, G: tl.constexpr):
    hashes = tl.zeros_like(rows)
    for channel in range(G.channels):
        hashes = _mix(hashes, load_channel(units, rows, channel, mask, G))
    return _bucket(hashes, G)


@triton.jit
def _mix(hashes, run):
    hashes = (hashes ^ run) * MULTIPLIER
    return hashes ^ hashes >> 32


@triton.jit
def _bucket(hashes, G: tl.constexpr):
    return hashes * MULTIPLIER >> 64 - G.hash_bits & (1 << G.hash_bits) - 1
