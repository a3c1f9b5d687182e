"""The twins of `decode_gpu`."""

import numpy as np

from gpubuf_kernels.codec.archive import (
    BLOCK,
    LITERALS_SHIFT,
    MAX_BLOCKS,
    MAX_PERIOD,
    OFFSET_SHIFT,
    RAW_KEY_SHIFT,
)
from gpubuf_kernels.core.basics_twin import (
    LINE,
    address_of,
    copy,
    helper,
    prefetch,
    trailing_zeros,
    uint16s,
    uint32s,
)


@helper
def read_index(archive, id):
    """A step's key, offset, literals, whether its key is raw, and depth."""
    row = 2 * (id % (archive.geometry.slots * archive.geometry.envs))
    packed = archive.entries[row + 1]
    literals, raw_key = packed >> LITERALS_SHIFT & MAX_BLOCKS, packed >> RAW_KEY_SHIFT & 1
    return archive.entries[row], packed >> OFFSET_SHIFT, literals, raw_key, packed & MAX_PERIOD - 1


@helper
def group_at(archive, env, key):
    """The address of a group's first unit, the bytes from there to the ring's end, and its size."""
    g = archive.geometry
    start = key % g.units
    first = address_of(archive.data) + (env * g.units + start) * g.unit
    return first, (g.units - start) * g.unit, g.units * g.unit


@helper
def byte_of(group, byte):
    """The address of a byte of a group, which may wrap around its ring."""
    first, left, ring = group
    return first + byte if byte < left else first + byte - ring


@helper
def word_of(group, g, offset, word):
    """A word of the record that lies `offset` units into a group."""
    address = byte_of(group, offset * g.unit + word * g.word)
    return np.int64(uint16s(address)[0]) if g.word == 2 else np.int64(uint32s(address)[0])


@helper
def _place(target, g, block, unit):
    if g.channels == 3:  # a loop of unknown length would take twice as long
        for channel in range(3):
            copy(target + (channel * g.blocks + block) * BLOCK, unit + channel * BLOCK, BLOCK)
        return
    channel = 0
    while channel < g.channels:
        copy(target + (channel * g.blocks + block) * BLOCK, unit + channel * BLOCK, BLOCK)
        channel += 1


@helper
def decode_blocks(archive, id, target):
    """Write a live step's planes, each padded to whole blocks."""
    g = archive.geometry
    key, offset, literals, raw_key, depth = read_index(archive, id)
    group, raw = group_at(archive, id % g.envs, key), literals == g.blocks
    # The step's own bytes are the ones least likely to be in the cache.
    for byte in range(0, g.header * g.word + literals * (g.unit + g.word) * (not raw), LINE):
        prefetch(byte_of(group, offset * g.unit + byte))
    if raw or raw_key:
        for block in range(g.blocks):
            _place(target, g, block, byte_of(group, (offset * raw + block) * g.unit))
    else:
        for block in range(g.blocks):
            pointer = word_of(group, g, 0, g.header + block)
            _place(target, g, block, byte_of(group, pointer * g.unit))
    word = g.header
    for entry in range(0, g.header if depth and not raw else 0, 2):
        changed = word_of(group, g, offset, entry)
        while changed:
            unit = byte_of(group, word_of(group, g, offset, word) * g.unit)
            _place(target, g, entry * 4 * g.word + trailing_zeros(changed), unit)
            changed, word = changed & changed - 1, word + 1


@helper
def decode(archive, id, room):
    """The address of a live step's planar frame. `room` has space for its blocks."""
    g = archive.geometry
    if not g.period:
        return group_at(archive, id % g.envs, id // g.envs)[0]
    decode_blocks(archive, id, room)
    if g.pixels % BLOCK:
        for channel in range(1, g.channels):
            target, source = room + channel * g.pixels, room + channel * g.blocks * BLOCK
            for pixel in range(g.pixels):  # one by one, since they overlap
                copy(target + pixel, source + pixel, 1)
    return room
