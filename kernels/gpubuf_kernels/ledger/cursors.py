"""Which steps are alive, and which episode each belongs to."""

from typing import NamedTuple

from gpubuf_kernels.core.structs import Bytes, Flag, Ints, ShortInts, Size


class Cursors(NamedTuple):
    """Step s of env e has the id `origin + s * envs + e`, and is alive from `oldest` to `head`.

    Users see *public* ids. They are the same, until a buffer is loaded or copied: each such event
    begins an *era*, whose steps are shifted to ids that no other copy gives out.
    """

    envs: int
    capacity: Size
    origin: Size
    head: Ints  # [E]: the id that the next step gets
    oldest: Ints  # [E]: the oldest live id
    closed: Bytes  # [E]: whether a boundary follows the newest step
    episode: Ints  # [E]: the newest episode, numbered as steps are: it grows by E
    episode_of: ShortInts | None  # [capacity]: a step's row in `bounds`, unsigned
    bounds: Ints | None  # [capacity, 2]: an episode's first id, and the id after its last step
    eras: Ints | None  # [era_count, E + 1]: each env's first id in an era, then the era's shift
    era_count: Size
    is_first: Flag
    is_last: Flag
    terminated: Flag
    truncated: Flag


class Close(NamedTuple):
    """Put a boundary after the newest step of some envs.

    Words: the envs' number, and the address of a bool mask [E], or 0 for all.
    """

    cursors: Cursors


class Translate(NamedTuple):
    """Turn ids into public ones, or public ones into live ids and -1.

    Words: the count, the address of the ids, and that of the result.
    """

    cursors: Cursors
    publishes: bool
