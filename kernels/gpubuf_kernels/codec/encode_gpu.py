"""The frame encoder in Triton: the last phases of an append.

Each needs what all programs of the one before wrote:

1. The hash tables are emptied, of which each group has one.
2. `_enter` finds the first block in each bucket.
3. `_match` finds every block's source, and so every record's size.
4. `_place` sums the sizes, and updates the index, the cursors and the oldest ids.
5. `_write` fills in the records.

A block's *ordinal* orders it in its group. It is `depth * blocks + block` for the steps being
added, and the pointer for a literal already stored, which is always less.
"""

# Triton grows tuples in static loops, which mypy takes for a change of type.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from gpubuf_kernels.codec import archive
from gpubuf_kernels.codec.blocks_gpu import bucket_of, equal, given_blocks, stored_blocks
from gpubuf_kernels.codec.decode_gpu import (
    LITERALS_SHIFT,
    OFFSET_SHIFT,
    RAW_KEY_SHIFT,
    block_rows,
    index_row,
    read_index,
    ring_row,
    word_at,
)
from gpubuf_kernels.core.basics_gpu import array, ints, items, pointer, wait_for
from gpubuf_kernels.ledger.account_gpu import COUNTS, FLOORS, HEADS, LANES, SIZE

TILE = tl.constexpr(128)  # a thread for each block; with more, `_match` spills registers
CLEARED = tl.constexpr(8192)  # buckets that a program empties

# Columns of `records`, which carries each step's numbers from phase to phase.
TABLE, LITERALS, START, KEY, DEPTH, COLUMNS = (tl.constexpr(column) for column in range(6))


def encoder_sizes(g: archive.Geometry, size: int, lanes: int) -> tuple[int, int]:
    """The programs of `encode`, and the bytes that it needs after the staged frames."""
    if not g.period:
        return size, 0
    buckets = lanes * ((size // lanes + 2 * g.period - 2) // g.period) << g.hash_bits
    programs = -(-buckets // CLEARED.value) + lanes * g.period + 3 * size
    return programs, 8 * size * (COLUMNS.value + g.blocks) + 4 * buckets


@triton.jit
def encode(at, call, work, turn, before, A: tl.constexpr, W: tl.constexpr):
    """The phases after the first `before` turns. Returns the turn at which they end."""
    G: tl.constexpr = W.archive.geometry
    data, cursor, oldest = at[W.archive.data], at[W.archive.cursor], at[A.cursors.oldest]
    size, lanes = tl.cast(call[SIZE], tl.int64), tl.cast(call[LANES], tl.int64)
    length = size // lanes
    given = (work, size, length, array(work, size, W.staged, tl.uint8))
    if G.period == 0:
        after = before + size
        if (turn >= before) & (turn < after):
            wait_for(at, before)
            _copy_plain(data, cursor, oldest, given, turn - before, G)
    else:
        index, groups = at[W.archive.entries], (length + 2 * G.period - 2) // G.period
        records = array(work, size, A.work)
        sources = pointer(records + size * COLUMNS, tl.int32)
        ranks = sources + size * G.blocks
        firsts = ranks + size * G.blocks
        entering = before + tl.cdiv(lanes * groups << G.hash_bits, CLEARED)
        matching = entering + size + lanes * (G.period - 1)
        placing = matching + size
        writing = placing + lanes
        after = writing + size
        if (turn >= before) & (turn < entering):
            wait_for(at, before)
            bucket = items(turn - before, CLEARED)
            tl.store(firsts + bucket, 2**31 - 1, bucket < lanes * groups << G.hash_bits)
        if (turn >= entering) & (turn < matching):
            wait_for(at, entering)
            _enter(data, index, cursor, given, firsts, groups, turn - entering, G)
        if (turn >= matching) & (turn < placing):
            wait_for(at, matching)
            _match(data, index, given, firsts, groups, sources, ranks, records, turn - matching, G)
        if (turn >= placing) & (turn < writing):
            wait_for(at, placing)
            _place(index, cursor, oldest, given, records, turn - placing, G)
        if (turn >= writing) & (turn < after):
            wait_for(at, writing)
            _write(data, cursor, given, sources, ranks, records, turn - writing, G)
    return after


@triton.jit
def _lane(work, size, lane):
    """An env's head and oldest id before the call, and how many steps it gains."""
    head = tl.load(array(work, size, HEADS) + lane)
    floor = tl.load(array(work, size, FLOORS) + lane)
    return head, floor, tl.load(array(work, size, COUNTS) + lane)


@triton.jit
def _copy_plain(data, cursor, oldest, given, step, G: tl.constexpr):
    work, size, length, frames = given
    t = step % length
    head, _, count = _lane(work, size, step // length)
    if (t < count) & (t >= count - G.units):
        id = head + t * G.envs
        env, number = id % G.envs, id // G.envs
        unit = data + ring_row(env, number % G.units, 0, G) * G.unit
        for first in range(0, G.unit, TILE):
            byte = first + tl.arange(0, TILE)
            values = tl.load(frames + step * G.unit + byte, byte < G.unit)
            tl.store(unit + byte, values, byte < G.unit)
        if t == count - 1:
            tl.store(cursor + env, number + 1)
            tl.atomic_max(oldest + env, id - (G.slots - 1) * G.envs)


@triton.jit
def _enter(data, index, cursor, given, firsts, groups, program, G: tl.constexpr):
    work, size, length, frames = given
    # Negative steps are those already stored in the open group.
    lane = program // (G.period - 1 + length)
    t = program % (G.period - 1 + length) - (G.period - 1)
    head, floor, count = _lane(work, size, lane)
    age = _stored(index, head, floor, G) + t
    if (age >= 0) & (t < count) & (count > 0):
        buckets = firsts + (lane * groups + age // G.period << G.hash_bits)
        if t < 0:
            _enter_literals(data, index, cursor, head + t * G.envs, t == -1, buckets, G)
        else:
            for first in range(0, G.blocks, TILE):
                block = first + tl.arange(0, TILE)
                own = given_blocks(frames, lane * length + t, block, block < G.blocks, G)
                ordinal = (age % G.period).to(tl.int32) * G.blocks + block
                tl.atomic_min(buckets + bucket_of(own, G), ordinal, block < G.blocks, "relaxed")


@triton.jit
def _enter_literals(data, index, cursor, id, newest, buckets, G: tl.constexpr):
    env = id % G.envs
    key, _, literals, _, _ = read_index(index, id, G)
    _, following, _, _, _ = read_index(index, id + G.envs, G)
    end = tl.where(newest, (tl.load(cursor + env) - key).to(tl.int32), following)
    first = end - literals
    while first < end:  # the interpreter's `range` takes only constants
        literal = first + tl.arange(0, TILE)
        block = stored_blocks(data, ring_row(env, key % G.units, literal, G), literal < end, G)
        tl.atomic_min(buckets + bucket_of(block, G), literal, literal < end, "relaxed")
        first += TILE


@triton.jit
def _match(data, index, given, firsts, groups, sources, ranks, records, step, G: tl.constexpr):
    """Sets `sources` to an ordinal, or -1 if unchanged, and `ranks` to the literals before."""
    work, size, length, frames = given
    lane, t = step // length, step % length
    head, floor, count = _lane(work, size, lane)
    if t >= count:
        return
    age = _stored(index, head, floor, G) + t
    depth = (age % G.period).to(tl.int32)
    buckets = firsts + (lane * groups + age // G.period << G.hash_bits)
    key_id = head + (t - depth) * G.envs
    key, _, _, _, _ = read_index(index, key_id, G)  # of use only if `depth > t`

    changes, literals = 0, 0
    for first in range(0, G.blocks, TILE):
        block = first + tl.arange(0, TILE)
        inside, ordinal = block < G.blocks, depth * G.blocks + block
        own = given_blocks(frames, step, block, inside, G)
        if depth > t:
            rows = block_rows(data, index, key_id, block, inside, G)
            changed = inside & ~equal(own, stored_blocks(data, rows, inside, G), inside)
        else:
            after_key = inside & (ordinal >= G.blocks)
            key_blocks = given_blocks(frames, step - depth, block, after_key, G)
            changed = inside & ~equal(own, key_blocks, after_key)

        source = tl.load(buckets + bucket_of(own, G), changed, 0)
        earlier, stored = changed & (source < ordinal), source < (depth - t) * G.blocks
        rows = ring_row(head % G.envs, key % G.units, source, G)
        found = equal(own, stored_blocks(data, rows, earlier & stored, G), earlier & stored)
        owner, new = step - depth + source // G.blocks, earlier & ~stored
        found |= equal(own, given_blocks(frames, owner, source % G.blocks, new, G), new)
        literal = (changed & ~found).to(tl.int32)
        source = tl.where(changed, tl.where(found, source, ordinal), -1)
        tl.store(sources + step * G.blocks + block, source, inside)
        rank = literals + tl.cumsum(literal, 0) - literal
        tl.store(ranks + step * G.blocks + block, rank, inside)
        changes += tl.sum(changed.to(tl.int32))
        literals += tl.sum(literal)

    table = tl.cdiv((G.header + changes) * G.word, G.unit)
    raw = table + literals >= G.blocks
    record = records + step * COLUMNS
    tl.store(record + TABLE, tl.where(raw, 0, table))
    tl.store(record + LITERALS, tl.where(raw, G.blocks, literals))
    tl.store(record + DEPTH, depth)


@triton.jit
def _place(index, cursor, oldest, given, records, lane, G: tl.constexpr):
    work, size, length, _ = given
    id, _, count = _lane(work, size, lane)
    if count == 0:
        return
    low = tl.load(oldest + id % G.envs)
    stored_key, _, _, stored_raw, _ = read_index(index, _previous(id, G), G)
    end = tl.load(cursor + id % G.envs)
    records += lane * length * COLUMNS
    tl.debug_barrier()  # that index row may be among those written below

    first = tl.zeros_like(lane)
    while first < count:
        t = first + tl.arange(0, TILE)
        record, inside = records + t * COLUMNS, t < count
        literals = tl.load(record + LITERALS, inside, 0)
        units = tl.load(record + TABLE, inside, 0) + literals
        start = end + tl.cumsum(units, 0) - units
        end += tl.sum(units)
        tl.store(record + START, start, inside)
        tl.debug_barrier()
        depth = tl.load(record + DEPTH, inside, 0)
        key_record, added = record - depth * COLUMNS, inside & (depth <= t)
        key = tl.where(added, tl.load(key_record + START, added), stored_key)
        raw_key = tl.where(added, tl.load(key_record + TABLE, added) == 0, stored_raw).to(tl.int64)
        tl.store(record + KEY, key, inside)
        packed = start - key << OFFSET_SHIFT | literals << LITERALS_SHIFT | depth
        row, lasting = index_row(index, id + t * G.envs, G), inside & (t >= count - G.slots)
        tl.store(row, key, lasting)
        tl.store(row + 1, packed | raw_key << RAW_KEY_SHIFT, lasting)
        first += TILE
    tl.debug_barrier()

    # Bisect for the first step whose group is whole. Most calls evict nothing: ask that first.
    newest = id + (count - 1) * G.envs
    low = tl.maximum(low, newest - (G.slots - 1) * G.envs)
    doubtful = tl.where(_intact(index, low, end, G), 0, (newest - low) // G.envs)
    while doubtful > 0:
        half = doubtful // 2
        intact = _intact(index, low + half * G.envs, end, G)
        low += tl.where(intact, 0, half + 1) * G.envs
        doubtful = tl.where(intact, half, doubtful - half - 1)
    tl.store(cursor + id % G.envs, end)
    tl.store(oldest + id % G.envs, low)


@triton.jit
def _write(data, cursor, given, sources, ranks, records, step, G: tl.constexpr):
    work, size, length, frames = given
    t = step % length
    head, _, count = _lane(work, size, step // length)
    if t >= count:
        return
    env, record = head % G.envs, records + step * COLUMNS
    table, depth = tl.load(record + TABLE), tl.load(record + DEPTH)
    start, key = tl.load(record + START), tl.load(record + KEY)
    # Later steps of this launch own the place of the record's first `lost` units.
    lost = tl.load(cursor + env) - G.units - start
    start %= G.units
    per_mask: tl.constexpr = 8 * G.word

    changes = 0
    for first in range(0, G.blocks, TILE):
        block = first + tl.arange(0, TILE)
        inside = block < G.blocks
        own, ordinal = step * G.blocks + block, depth * G.blocks + block
        source = tl.load(sources + own, inside, -1)
        place = tl.where(table == 0, block, table + tl.load(ranks + own, inside, 0))
        literal = inside & (place >= lost) & tl.where(table == 0, True, source == ordinal)
        runs, unit = given_blocks(frames, step, block, literal, G), ring_row(env, start, place, G)
        for channel in tl.static_range(G.channels):
            tl.store(ints(data) + unit * G.channels + channel, runs[channel], literal)

        if table > 0:
            changed = source >= 0
            added = changed & (source >= (depth - t) * G.blocks)
            owner = record + (source // G.blocks - depth) * COLUMNS
            owner_table = tl.load(owner + TABLE, added, 0)
            rank = tl.load(ranks + (step - depth) * G.blocks + source, added, 0)
            target = tl.where(owner_table == 0, source % G.blocks, owner_table + rank)
            target = tl.where(added, tl.load(owner + START, added, 0) - key + target, source)
            ones = changed.to(tl.int32)
            word = G.header + changes + tl.cumsum(ones, 0) - ones
            _store_words(data, env, start, lost, word, target, changed, G)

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
