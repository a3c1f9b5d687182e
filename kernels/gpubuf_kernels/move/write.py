"""Adding steps and overwriting them. Each is one launch, so it happens whole or not at all."""

from typing import NamedTuple

from gpubuf_kernels.codec.archive import Archive
from gpubuf_kernels.core.structs import Bytes, Flag, Ints, ShortInts
from gpubuf_kernels.ledger.cursors import Cursors

SIZE, LANES, LENGTH, SKIP, ENVS, MASK, FIRST, LAST, VALUES = range(9)
"""The words of `Append`.

It adds LENGTH steps to each of LANES envs, whose int64 numbers lie at the address ENVS, or to the
first so many if that is 0. MASK is the address of a bool for each, or 0. If SKIP is not 0, the envs
first drop their steps and pass over that many. FIRST and LAST are the addresses of the flags
`[LENGTH, LANES]`, or 0. Those of the VALUES follow, and then those of the final observations, where
0 stands for zeros.

SIZE counts the given rows: `LENGTH * LANES`, or twice as many if there are final observations.
The envs' rings must hold all their new steps, except that a ring of one takes a step and a final.
"""

TARGETS, POSITIONS, HEADS, FLOORS, COUNTS, STAGED = range(0, 48, 8)
"""Places in `work`.

For each given row there is its row in the rings, and its position `lane * SIZE / LANES + k` if it
is its env's k-th new step; both are -1 if it is dropped. For each lane there is its head and oldest
id before the call, and how many steps it gains. Frames to be encoded follow, by position.
"""


class Write(NamedTuple):
    """One field's values `[rows, width]`."""

    width: int  # bytes
    values: int  # the word with their address
    finals: int  # the same for the rows after the first `LENGTH * LANES`
    channels: int  # unless 0, the values are interleaved frames, and are stored planar
    ring: Bytes | None = None
    archive: Archive | None = None
    addresses: Ints | None = None  # of each row of a ring that lies in pieces; only for the twin
    staged: int = -1  # with an archive, the place in `work` where frames wait for the encoder
    stamps: ShortInts | None = None  # [capacity]: the epoch in which each row was last overwritten


class Append(NamedTuple):
    """Write steps at the heads, and account for them.

    A boundary shows in "is_first" and "is_last" alike, so the accounting writes those rings.
    """

    cursors: Cursors
    first: Flag  # the form of the given flags
    last: Flag
    writes: tuple[Write, ...]
    work: int  # bytes for each padded row
    single: bool  # whether LENGTH is always 1


class Overwrite(NamedTuple):
    """Replace fields of the steps with some public ids, of which the last occurrence wins.

    Words: the count, the address of the ids, and those of the values.
    """

    cursors: Cursors
    epoch: ShortInts  # [1]
    writes: tuple[Write, ...]  # the stamps of the first also settle repeated ids
