"""The first phase of an append: give new steps their ids and episodes, and move the cursors."""

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import array, ints, is_given, is_set, set_flag
from gpubuf_kernels.ledger.cursors_gpu import chosen, show_boundary
from gpubuf_kernels.move import write

SIZE, LANES, LENGTH, SKIP, ENVS, MASK, FIRST, LAST = map(tl.constexpr, range(write.VALUES))
TARGETS, POSITIONS, HEADS, FLOORS, COUNTS = map(tl.constexpr, range(0, write.STAGED, 8))


@triton.jit
def _given(address, row, mask, F: tl.constexpr):
    return is_set(address, row, is_given(address, mask), F)


@triton.jit
def _running(flags):
    """Running counts along the steps of a tile."""
    counts = flags.to(tl.int64)
    if flags.shape[1] > 1:
        counts = tl.cumsum(counts, 1)
    return counts


@triton.jit
def _note(at, row, episode, first, last, mask, L: tl.constexpr):
    tl.store(at[L.episode_of] + row, episode, mask)
    set_flag(at, row, first, mask, L.is_first)
    set_flag(at, row, last, mask, L.is_last)


@triton.jit
def account(at, call, work, lane, A: tl.constexpr, STEPS: tl.constexpr):
    L: tl.constexpr = A.cursors
    size, lanes, length, capacity = call[SIZE], call[LANES], call[LENGTH], at[L.capacity]
    real = lane < lanes
    active = chosen(call[MASK], lane, real)
    listed = is_given(call[ENVS], real)
    env = tl.where(real & ~listed, lane, tl.load(ints(call[ENVS]) + lane, listed, 0))
    head = tl.load(at[L.head] + env, real, 0) + tl.cast(call[SKIP], tl.int64) * L.envs
    restarts = tl.zeros_like(lane) + call[SKIP] != 0
    oldest = tl.where(restarts, head, tl.load(at[L.oldest] + env, real, 0))
    closed = restarts | (tl.load(at[L.closed] + env, real, 1) != 0)
    episode = tl.load(at[L.episode] + env, real, 0)
    if L.bounds is not None:
        show_boundary(at, env, _given(call[FIRST], lane, active, A.first), L)
    tl.debug_barrier()  # that flag's row may be among those written below

    count, done = tl.zeros_like(lane), tl.zeros((), tl.int64)
    while done < length:
        time = done + tl.arange(0, STEPS)[None, :]
        given = real[:, None] & (time < length)
        inside, row = given & active[:, None], time * lanes + lane[:, None]
        last = _given(call[LAST], row, inside, A.last)
        finals = tl.zeros_like(row) + size > length * lanes
        doubled = last & finals
        position = count[:, None] + _running(inside) + _running(doubled) - 1 - doubled.to(tl.int64)
        ids = head[:, None] + position * L.envs
        target, final_target = ids % capacity, (ids + L.envs) % capacity
        kept = inside & ~(doubled & (final_target == target))
        if L.bounds is not None:
            opens = inside & (time == 0) & closed[:, None]
            opens |= _given(call[FIRST], row, inside, A.first)
            opens |= _given(call[LAST], row - lanes, inside & (time > 0), A.last)
            ends = last | _given(call[FIRST], row + lanes, inside & (time + 1 < length), A.first)
            number = (episode[:, None] + _running(opens) * L.envs) % capacity
            _note(at, target, number, opens, ends & ~doubled, kept, L)
            _note(at, final_target, number, ~doubled, doubled, doubled, L)
            end = ids + tl.where(doubled, 2 * L.envs, L.envs)
            tl.store(at[L.bounds] + 2 * number, ids, opens)
            tl.store(at[L.bounds] + 2 * number + 1, end, inside & (ends | (time + 1 == length)))
            episode += tl.sum(opens.to(tl.int64), 1) * L.envs
        targets, positions = array(work, size, TARGETS) + row, array(work, size, POSITIONS) + row
        position += lane[:, None] * (size // lanes)
        tl.store(targets, tl.where(kept, target, -1), given)
        tl.store(positions, tl.where(inside, position, -1), given)
        tl.store(targets + length * lanes, tl.where(doubled, final_target, -1), given & finals)
        tl.store(positions + length * lanes, tl.where(doubled, position + 1, -1), given & finals)
        count += tl.sum(inside.to(tl.int64) + doubled.to(tl.int64), 1)
        done += STEPS

    tl.store(array(work, size, HEADS) + lane, head, real)
    tl.store(array(work, size, FLOORS) + lane, oldest, real)
    tl.store(array(work, size, COUNTS) + lane, count, real)
    tl.debug_barrier()  # every thread has read the cursors before one of them moves them
    head += count * L.envs
    tl.store(at[L.head] + env, head, active)
    tl.store(at[L.oldest] + env, tl.maximum(oldest, head - capacity), active)
    if L.bounds is not None:
        tl.store(at[L.episode] + env, episode, active)
        closed = _given(call[LAST], (length - 1) * lanes + lane, active, A.last)
        tl.store(at[L.closed] + env, closed, active)
