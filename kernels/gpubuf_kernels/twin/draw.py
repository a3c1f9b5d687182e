"""Random numbers, and searches that turn them into steps."""

from gpubuf_kernels.arrays import Array, arrays_of
from gpubuf_kernels.types import GOLDEN, MIX_1, MIX_2, RANDOM_BITS, Stream

POOL = 1 << 14


def random_bits(stream: Stream, count: int) -> Array:
    """The stream's next `count` integers below 2^53. They must not be modified."""
    key, used = stream.state.tolist()
    at = used - stream.pool_start
    if at < 0 or at + count > len(stream.pool):
        bits = arrays_of(stream.state).arange(used, used + max(count, POOL))
        bits *= GOLDEN
        bits += key
        for shift, factor in ((30, MIX_1), (27, MIX_2)):
            bits ^= _shifted(bits, shift)
            bits *= factor
        bits ^= _shifted(bits, 31)
        stream.pool, stream.pool_start, at = _shifted(bits, 64 - RANDOM_BITS), used, 0
    stream.state[1] = used + count
    return stream.pool[at : at + count]


def _shifted(bits: Array, shift: int) -> Array:
    """A logical right shift of signed integers."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def uniform(
    stream: Stream,
    begin: Array,
    end: Array,
    count: int,
    length: int = 1,
    time_major: bool = False,
) -> Array:
    """Runs of `length` consecutive ids, uniform over all that fit in the envs' `[begin, end)`.

    Returns int64 `[count, length]`, or its transpose if `time_major`. At least one run must fit.
    """
    xp = arrays_of(begin)
    envs = len(begin)
    trim = (length - 1) * envs
    sizes = end - begin  # E times the number of steps
    least, most = xp.extremes(sizes)
    if most <= trim:
        raise IndexError("there is nothing to draw")
    bits = random_bits(stream, count)
    # The runs that every env can match are dealt round by round, with no search.
    common = max(least - trim, 0)
    if least == most:
        starts = _dealt(begin, xp.wrap(bits, common))
    else:
        extra = xp.maximum(sizes - (trim + common), 0) // envs
        through = extra.cumsum(0) + common
        picks = xp.wrap(bits, through[-1])
        starts = _dealt(begin, picks)
        rows = xp.nonzero(picks >= common)
        picks = picks[rows]
        env = xp.search(through, picks)
        starts[rows] = end[env] - trim - (through[env] - picks) * envs
    if length == 1:
        return starts[None] if time_major else starts[:, None]
    offsets = xp.arange(0, trim + envs, envs)
    runs = offsets[:, None] + starts  # with the long axis last, as NumPy is quickest
    return runs if time_major else xp.contiguous(runs.T)


def _dealt(begin: Array, picks: Array) -> Array:
    """Pick p is env `p % E`'s entry number `p // E`."""
    first, last = arrays_of(begin).extremes(begin)
    if last - first == len(begin) - 1 and first % len(begin) == 0:  # all begin in the same round
        return picks + first
    env = arrays_of(picks).wrap(picks, len(begin))
    return begin[env] + (picks - env)


def bisect(ring: Array, low: Array, high: Array, targets: Array, envs: int) -> Array:
    """For each row, the first of `low, low + envs, ..., high` whose entry reaches the target.

    Entries `ring[ticket % len(ring)]` must ascend. Gives `high` if none reaches it.
    """
    xp = arrays_of(low)
    for power in reversed(range(int((high - low).max() // envs).bit_length())):
        probe = xp.minimum(low + (envs << power), high)
        low = xp.where(ring[(probe - envs) % len(ring)] < targets, probe, low)
    return low
