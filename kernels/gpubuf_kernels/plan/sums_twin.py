"""The twins of `sums_gpu`."""

import numpy as np

from gpubuf_kernels.core.basics_twin import (
    FLOAT64,
    address_of,
    bytes_at,
    flag_bits,
    float32s,
    floats,
    helper,
    ints,
    is_set,
    keep,
    number_at,
    prefetch,
    random_bits,
    scratch,
)
from gpubuf_kernels.core.structs import NOT_FINITE
from gpubuf_kernels.ledger.cursors_twin import episode_at, is_closed
from gpubuf_kernels.plan.plan import GAMMA, N_STEP


@helper
def _put(call, place, dtype, index, number):
    if dtype == FLOAT64:
        floats(scratch(call, place))[index] = number
    else:
        float32s(scratch(call, place))[index] = number


@helper
def _fold(cursors, sums, call, row, limit, place, rest):
    """Sum up to `limit` rewards into `place`.

    `rest` is 0, or the address of the float64 return after those, which becomes this row's.

    Returns their discount, their count or -1 for a flag that is not finite, whether a termination
    ended them, and the step after them.
    """
    envs, flag, start = cursors.envs, cursors.terminated, ints(call[1])[row]
    origin = start % cursors.capacity
    last = start + envs  # for one step that did not terminate, which spares a read from memory
    if limit > 1 or is_set(flag, origin):
        last = episode_at(cursors, origin)[1]
    rescored = sums.relabelled >= 0 and bytes_at(scratch(call, sums.relabelled))[row] != 0
    factor, count, ended = 1.0, 0, False
    for component in range(sums.width):
        total, factor, count, ended, id, at = 0.0, 1.0, 0, False, start, origin
        while count < limit and id <= last and not ended:
            bits = flag_bits(address_of(flag.ring), at, flag)
            if flag.infinite and bits & flag.infinite == flag.infinite:
                return factor, -1, ended, last
            if id == last and not (bits and is_closed(cursors, last)):
                break
            ended = bits != 0
            source, index, dtype = address_of(sums.reward.ring), at, sums.reward.dtype
            if rescored:
                source, index, dtype = call[3], count * call[0] + row, sums.scores.dtype
                if sums.ends.width:
                    ended = flag_bits(call[4], index, sums.ends) != 0
            total += factor * number_at(source, index * sums.width + component, dtype)
            factor *= sums.settings[GAMMA]
            if address_of(sums.discount.ring):
                factor *= number_at(address_of(sums.discount.ring), at, sums.discount.dtype)
            count, id, at = count + 1, id + envs, at + envs
            at -= cursors.capacity if at >= cursors.capacity else 0
        if rest:
            total += factor * floats(rest)[component] if count == limit and not ended else 0.0
            floats(rest)[component] = total
        _put(call, place, sums.dtype, row * sums.width + component, total)
    return factor, count, ended, min(start + count * envs, last)


def sum_n_steps(given, call, work, first, stop):
    cursors, sums = given[0]
    limit = np.int64(sums.settings[N_STEP])
    for row in range(first, stop):
        at = ints(call[1])[row] % cursors.capacity
        prefetch(address_of(cursors.episode_of) + 4 * at * (limit > 1))
        prefetch(address_of(cursors.terminated.ring) + cursors.terminated.width * at)
        prefetch(address_of(sums.reward.ring) + 4 * sums.width * at)  # if it is float32
    for row in range(first, stop):
        factor, count, ended, after = _fold(cursors, sums, call, row, limit, sums.total, 0)
        if count < 0:
            return NOT_FINITE
        _put(call, sums.factor, sums.dtype, row, 0.0 if ended else factor)
        bytes_at(scratch(call, sums.terminated))[row] = ended
        ints(scratch(call, sums.next))[row] = after
    return 0


def look_ahead(given, call, work, first, stop):
    cursors, sums, (random,) = given[0]
    for row in range(first, stop):
        start = ints(call[1])[row]
        last = episode_at(cursors, start % cursors.capacity)[1]
        reach = min((last - start) // cursors.envs, sums.lookahead)
        offset = min(1 + random_bits(random, sums.number * call[0] + row) % max(reach, 1), reach)
        ints(scratch(call, sums.future_offset))[row] = offset
        ints(scratch(call, sums.future))[row] = start + offset * cursors.envs
    return 0


def sum_to_the_end(given, call, work, first, stop):
    """An episode's rows go latest first, each only up to the one before, so none is read twice."""
    cursors, sums = given[0]
    envs, starts = cursors.envs, ints(call[1])
    ages, rest = np.empty(stop - first, np.int64), np.empty(sums.width)
    for row in range(first, stop):
        env = starts[row] % envs
        ages[row - first] = env * cursors.capacity + cursors.head[env] - starts[row]
    later, count, after, carried = -1, 0, 0, np.int64(rest.ctypes.data)
    for row in np.argsort(ages, kind="mergesort") + first:
        start, limit = starts[row], cursors.capacity
        last = episode_at(cursors, start % cursors.capacity)[1]
        if later % envs == start % envs and start <= later <= last:
            limit = (later - start) // envs
        _, own, ended, reached = _fold(cursors, sums, call, row, limit, sums.final_total, carried)
        if own < 0:
            return NOT_FINITE
        count, after = (count + own, after) if own == limit and not ended else (own, reached)
        _put(call, sums.final_factor, sums.dtype, row, sums.settings[GAMMA] ** float(count))
        ints(scratch(call, sums.final))[row], later = after, start
    keep(rest)
    return 0
