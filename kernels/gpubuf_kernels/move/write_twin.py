"""The twins of `write_gpu`."""

from functools import cache
from typing import Any

from gpubuf_kernels.codec.encode_twin import encoder
from gpubuf_kernels.core.basics_twin import address_of, array, copy_row, fill, helper, ints
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.ledger.account_twin import account
from gpubuf_kernels.ledger.cursors_twin import live
from gpubuf_kernels.move.pixels_twin import shuffled_planes, transpose
from gpubuf_kernels.move.write import LANES, LENGTH, POSITIONS, TARGETS, Append, Overwrite, Write

CLAIMED = -1  # below every epoch


@helper
def _places(write, work, size):
    """Each given row's place, and the address of the first."""
    if write.staged < 0:
        return ints(array(work, size, TARGETS)), address_of(write.ring)
    return ints(array(work, size, POSITIONS)), array(work, size, write.staged)


@cache
def _scatter_stage(shuffled: int) -> Any:
    """`shuffled` is 0 for rows that are copied as they are."""
    interleaved = shuffled > 0

    def scatter(given, call, work, row, stop):
        write = given[0][0]
        width, (places, ring) = write.width, _places(write, work, call[0])
        plain = call[0] if write.finals == write.values else call[LANES] * call[LENGTH]
        while row < stop:
            place, count = places[row], 1
            values, first = (call[write.values], 0) if row < plain else (call[write.finals], plain)
            target, source = ring + place * width, values + (row - first) * width
            pieced = place >= 0 and address_of(write.addresses) != 0
            if pieced:
                target = write.addresses[place]
            if place < 0:
                pass
            elif not values:
                fill(target, width, 0)
            elif interleaved:
                transpose(source, target, width // write.channels, write.channels, shuffled, False)
            else:
                limit = 0 if pieced else min(stop, first + plain)
                while row + count < limit and places[row + count] == place + count:
                    count += 1
                copy_row(target, source, count * width)
            row += count
        return 0

    return scatter


def _scatters(writes: tuple[Write, ...]) -> list[tuple[Any, ...]]:
    return [(_scatter_stage(shuffled_planes(write.channels)), write) for write in writes]


def _cost(writes: tuple[Write, ...]) -> int:
    return 2 * sum(write.width for write in writes)


def append(struct: Append) -> Program:
    encoders = [encoder(struct.cursors, w) for w in struct.writes if w.archive is not None]
    cost = _cost(struct.writes)
    return Program([(account, struct)], _scatters(struct.writes), encoders, cost, 0, struct.work)


def _claim(given, call, work, first, stop):
    cursors, stamps = given[0][0], given[0][1].stamps
    for row in range(stop - 1, first - 1, -1):
        id = live(cursors, ints(call[1])[row])
        won = id >= 0 and stamps[id % cursors.capacity] != CLAIMED
        ints(work)[row] = id % cursors.capacity if won else -1
        if won:
            stamps[id % cursors.capacity] = CLAIMED
    return 0


def _stamp(given, call, work, first, stop):
    epoch, stamps = given[0][0].epoch, given[0][1].stamps
    for row in range(first, stop):
        if ints(work)[row] >= 0:
            stamps[ints(work)[row]] = epoch[0]
    return 0


def overwrite(struct: Overwrite) -> Program:
    stamps = [(_stamp, struct, write) for write in struct.writes]
    head = [(_claim, struct.cursors, struct.writes[0])]
    return Program(head, _scatters(struct.writes), stamps, _cost(struct.writes), 0, 8)
