"""The twin of `encode_gpu`. It encodes one frame after another."""

from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf_kernels.codec.archive import (
    BLOCK,
    LITERALS_SHIFT,
    MULTIPLIER,
    OFFSET_SHIFT,
    RAW_KEY_SHIFT,
)
from gpubuf_kernels.codec.decode_twin import byte_of, decode_blocks, group_at, read_index
from gpubuf_kernels.core.basics_twin import (
    address_of,
    array,
    copy,
    fill,
    helper,
    ints,
    prefetch,
    uint16s,
    uint32s,
    wrapping_product,
)
from gpubuf_kernels.core.structs import Ints, ShortInts
from gpubuf_kernels.ledger.cursors import Cursors
from gpubuf_kernels.move.write import COUNTS, FLOORS, HEADS, LANES, SIZE, Write

MEMO_BYTES = 32 << 20
EMPTY = -1  # a bucket; those below it name the block `EMPTY - 1 - entry` of the frame at hand


class _Memo(NamedTuple):
    """What is known of the envs' open groups. Envs that share a seat work it out anew each time."""

    seats: int
    next_ids: Ints  # [seats]: the step that a seat is ready for
    buckets: ShortInts  # [seats, 2^hash_bits]: pointers to literals
    keys: Ints  # [seats, channels, blocks]: the key's frame
    frame: Ints  # [channels, blocks]: the frame at hand, if it needs padding
    changes: Ints  # [3, blocks]: for each changed block, its number, its source and its bucket


@helper
def _bucket(g, runs, pitch):
    """For the block whose channels lie `pitch` words apart."""
    hash = 0
    for channel in range(g.channels):
        hash = wrapping_product(hash ^ ints(runs)[channel * pitch], MULTIPLIER, 0)
        hash ^= hash >> 32
    return wrapping_product(hash, MULTIPLIER, 0) >> 64 - g.hash_bits & (1 << g.hash_bits) - 1


@helper
def _equal(g, runs, other, pitch):
    """Whether a frame's block equals one whose channels lie `pitch` words apart."""
    channel = 0
    while channel < g.channels and ints(runs)[channel * g.blocks] == ints(other)[channel * pitch]:
        channel += 1
    return channel == g.channels


@helper
def _enter(g, buckets, group, first, count):
    """Note stored literals, unless their buckets have an earlier one."""
    for pointer in range(first, first + count):
        bucket = _bucket(g, byte_of(group, pointer * g.unit), 1)
        if buckets[bucket] == 0xFFFFFFFF:
            buckets[bucket] = pointer


@helper
def _put_word(g, group, offset, word, value):
    address = byte_of(group, offset * g.unit + word * g.word)
    if g.word == 2:
        uint16s(address)[0] = value
    else:
        uint32s(address)[0] = value


@helper
def _columns(g, changes):
    return ints(changes), ints(changes + 8 * g.blocks), ints(changes + 16 * g.blocks)


@helper
def _match(g, frame, key_frame, depth, buckets, group, changes):
    """Find the changed blocks and their sources. Returns their count, and how many are new."""
    blocks, sources, entered = _columns(g, changes)
    for block in range(g.blocks):
        sources[block] = not depth
    for channel in range(0, g.channels * g.blocks, g.blocks):
        for block in range(g.blocks):
            sources[block] |= ints(frame)[channel + block] ^ ints(key_frame)[channel + block]
    count = literals = 0
    for block in range(g.blocks):
        blocks[count] = block
        count += sources[block] != 0
    for change in range(count):
        entered[change] = bucket = _bucket(g, frame + blocks[change] * BLOCK, g.blocks)
        prefetch(address_of(buckets) + 4 * bucket)
    for change in range(count):
        runs, bucket = frame + blocks[change] * BLOCK, entered[change]
        source = np.int64(np.int32(buckets[bucket]))
        if source >= 0:
            found = _equal(g, runs, byte_of(group, source * g.unit), 1)
        else:
            earlier = frame + blocks[max(EMPTY - 1 - source, 0)] * BLOCK
            found = source != EMPTY and _equal(g, runs, earlier, g.blocks)
        if source == EMPTY:
            buckets[bucket] = EMPTY - 1 - change
        sources[change] = source if found else EMPTY - 1 - change
        literals += not found
    return count, literals


@helper
def _put_block(g, group, pointer, runs):
    unit = ints(byte_of(group, pointer * g.unit))
    for channel in range(g.channels):
        unit[channel] = ints(runs)[channel * g.blocks]


@helper
def _write_record(g, frame, buckets, group, offset, changes, count, table):
    """A table of 0 units makes it raw."""
    blocks, sources, entered = _columns(g, changes)
    for block in range(0 if table else g.blocks):
        _put_block(g, group, offset + block, frame + block * BLOCK)
    literal = offset + table
    for change in range(count):
        if sources[change] == EMPTY - 1 - change:
            sources[change] = literal if table else offset + blocks[change]
            if np.int32(buckets[entered[change]]) == EMPTY - 1 - change:
                buckets[entered[change]] = sources[change]
            if table:
                _put_block(g, group, literal, frame + blocks[change] * BLOCK)
            literal += 1
        elif sources[change] < 0:
            sources[change] = sources[EMPTY - 1 - sources[change]]
    if not table:
        return
    change = 0
    for entry in range(0, g.header, 2):
        first, changed = entry * 4 * g.word, 0
        _put_word(g, group, offset, entry + 1, change)
        while change < count and blocks[change] < first + 8 * g.word:
            changed, change = changed | 1 << blocks[change] - first, change + 1
        _put_word(g, group, offset, entry, changed)
    for change in range(table * g.unit // g.word - g.header):
        _put_word(g, group, offset, g.header + change, sources[change] if change < count else 0)


@helper
def _encode(archive, memo, id, floor, frame):
    g = archive.geometry
    env, plane = id % g.envs, g.blocks * BLOCK
    seat, end = env % memo.seats, archive.cursor[env]
    buckets = uint32s(address_of(memo.buckets) + (4 * seat << g.hash_bits))
    key_frame = address_of(memo.keys) + seat * g.channels * plane
    if g.pixels % BLOCK:
        for channel in range(g.channels):
            copy(address_of(memo.frame) + channel * plane, frame + channel * g.pixels, g.pixels)
        frame = address_of(memo.frame)
    key, _, _, raw_key, depth = read_index(archive, id - g.envs)
    depth = (depth + 1) % g.period
    if id - depth * g.envs < floor:  # a group stays open only while its key is live
        depth = 0
    if not depth:
        key = end
        copy(key_frame, frame, g.channels * plane)
    group = group_at(archive, env, key)
    if not depth or memo.next_ids[seat] != id:
        fill(address_of(buckets), 4 << g.hash_bits, 255)
        for back in range(depth, 0, -1):
            literals = read_index(archive, id - back * g.envs)[2]
            after = read_index(archive, id - (back - 1) * g.envs)[1] if back > 1 else end - key
            _enter(g, buckets, group, after - literals, literals)
        if depth:
            decode_blocks(archive, id - depth * g.envs, key_frame)

    changes = address_of(memo.changes)
    count, literals = _match(g, frame, key_frame, depth, buckets, group, changes)
    table = ((g.header + count) * g.word + g.unit - 1) // g.unit
    if table + literals >= g.blocks:
        table, literals = 0, g.blocks
    _write_record(g, frame, buckets, group, end - key, changes, count, table)
    raw_key = raw_key if depth else np.int64(not table)
    row = 2 * (id % (g.slots * g.envs))
    packed = end - key << OFFSET_SHIFT | literals << LITERALS_SHIFT | raw_key << RAW_KEY_SHIFT
    archive.entries[row], archive.entries[row + 1] = key, packed | depth
    archive.cursor[env], memo.next_ids[seat] = end + table + literals, id + g.envs


def _encode_lanes(given, call, work, first, stop):
    cursors, write, memo = given[0]
    archive, size = write.archive, call[SIZE]
    g = archive.geometry
    for lane in range(call[LANES]):
        head, count = ints(array(work, size, HEADS))[lane], ints(array(work, size, COUNTS))[lane]
        frames = array(work, size, write.staged) + lane * (size // call[LANES]) * write.width
        env = head % g.envs
        for step in range(count):
            id, frame = head + step * g.envs, frames + step * write.width
            if g.period:
                _encode(archive, memo, id, ints(array(work, size, FLOORS))[lane], frame)
            else:
                copy(group_at(archive, env, id // g.envs)[0], frame, g.unit)
                archive.cursor[env] = id // g.envs + 1
        if count:
            oldest = max(cursors.oldest[env], cursors.head[env] - g.slots * g.envs)
            while g.period and read_index(archive, oldest)[0] < archive.cursor[env] - g.units:
                oldest += g.envs
            cursors.oldest[env] = oldest
    return 0


def encoder(cursors: Cursors, write: Write) -> tuple[Any, ...]:
    """The stage that encodes a field's staged frames."""
    assert write.archive is not None
    g = write.archive.geometry
    seats = min(g.envs, max(1, MEMO_BYTES // ((4 << g.hash_bits) + write.width)))

    def zeros(*shape: int) -> torch.Tensor:
        return torch.from_numpy(np.zeros(shape, np.int64))

    buckets = zeros(seats, 1 << g.hash_bits >> 1)
    frames = zeros(seats, g.channels, g.blocks), zeros(g.channels, g.blocks)
    memo = _Memo(seats, zeros(seats), buckets, *frames, zeros(3, g.blocks))
    return _encode_lanes, cursors, write, memo
