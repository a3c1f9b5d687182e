"""Bookkeeping as steps arrive: cursors, episodes and queues of valid starts."""

from collections.abc import Iterator

import torch

from gpubuf_kernels.arrays import Array, arrays_of
from gpubuf_kernels.types import Cursors, Queue, Rule

BLOCK_ELEMENTS = 1 << 16


def advance(
    cursors: Cursors,
    capacity: int,
    length: int,
    env: int | None = None,
    mask: Array = None,
    first: Array = None,
    last: Array = None,
) -> None:
    """Account for `length` new steps, at most a ring's worth, in one env or in all.

    `mask` is bool [n] and picks among the n envs; `first` and `last` are bool [length, n].
    """
    head, oldest, closed, episode, episode_of, bounds = cursors
    xp = arrays_of(head)
    envs = len(head)
    kept = slice(None) if mask is None else xp.nonzero(mask)
    chosen = kept if env is None else xp.arange(env, env + 1)[kept]
    if episode_of is not None:
        ids = head[chosen] + xp.arange(0, length * envs, envs)[:, None]
        opens = xp.zeros(ids.shape, torch.bool)
        opens[0] = closed[chosen]
        if first is not None:
            opens |= first[:, kept]
        if last is not None:
            opens[1:] |= last[:-1, kept]
        closed[chosen] = False if last is None else last[-1][kept]
        numbers = episode[chosen] + (opens if length == 1 else xp.cumsum(opens)) * envs
        episode[chosen] = numbers[-1]
        rows = numbers % capacity
        episode_of[ids % capacity] = xp.cast(rows, xp.dtype_of(episode_of))
        begins, ends = bounds[:, 0], bounds[:, 1]
        begins[rows[opens]] = ids[opens]
        if length > 1:
            ends[rows[:-1][opens[1:]]] = ids[1:][opens[1:]]
        ends[rows[-1]] = ids[-1] + envs
    if mask is None and env is None:
        head += length * envs
    else:
        head[chosen] += length * envs
    xp.maximum(oldest, head - capacity, out=oldest)


def spans(
    low: Array, high: Array, block: int = BLOCK_ELEMENTS
) -> Iterator[tuple[Array, Array, Array]]:
    """Walk each env's `[low, high)` in blocks: n envs, ids [L, n], and which ids are inside."""
    xp = arrays_of(low)
    envs = len(low)
    sizes = high - low
    done, longest = 0, xp.extremes(sizes)[1]
    while done < longest:
        active = xp.nonzero(sizes > done)
        stop = min(longest, done + max(1, block // len(active)) * envs)
        ids = low[active] + xp.arange(done, stop, envs)[:, None]
        yield active, ids, ids < high[active]
        done = stop


def enqueue(cursors: Cursors, queue: Queue, terminated: Array, origin: int, rule: Rule) -> None:
    """Bring a queue up to date: drop the starts that are gone, and judge the new steps.

    `terminated` is that field's ring, needed with `rule.ends`. `origin` is the first step's id.
    """
    head, oldest, closed, episode, episode_of, bounds = cursors
    xp = arrays_of(head)
    envs, capacity = len(head), len(queue.ids)

    low = oldest
    if rule.back:
        # Where its first step is gone, an episode's oldest steps lack their history.
        remnant = xp.take(bounds, episode_of[oldest % capacity])
        whole_from = xp.minimum(oldest + rule.back * envs, remnant[:, 1])
        low = xp.where((remnant[:, 0] < oldest) & (oldest < head), whole_from, oldest)
    high = head - (rule.length - 1) * envs
    if not rule.crosses:
        settled = xp.where(closed, head, bounds[:, 0][episode % capacity])
        high = settled if rule.closed_only else xp.maximum(high, settled)

    queue.begin[:] = xp.where(low < queue.decided, queue.tickets[low % capacity], queue.end)
    low = xp.maximum(low, queue.decided)
    queue.decided[:] = xp.maximum(low, high)

    for active, ids, inside in spans(low, high):
        rows = ids % capacity
        valid = inside
        if rule.stride > 1:
            valid = valid & ((ids - origin) // envs % rule.stride == 0)
        anchor = origin
        if rule.span > 1 or rule.firsts_only or rule.anchored:
            episodes = xp.take(bounds, episode_of[rows])
            fits = ids + rule.span * envs <= episodes[..., 1]
            if rule.ends:
                fits |= xp.truth(xp.take(terminated, rows).reshape(rows.shape))
            if rule.firsts_only:
                fits &= ids == episodes[..., 0]
            valid = valid & fits
            anchor = episodes[..., 0] if rule.anchored else origin
        if rule.period:
            valid = valid & ((ids - anchor) // envs % rule.period < rule.stride)

        before = queue.end[active]
        after = before + (valid if len(ids) == 1 else xp.cumsum(valid)) * envs
        queue.end[active] = after[-1]
        tickets = after - valid * envs
        queue.tickets[rows[inside]] = tickets[inside]
        slots = tickets[valid] % capacity
        queue.ids[slots] = ids[valid]
        if rule.rate:
            terms = xp.cast((ids - origin) // envs, torch.float64) * rule.rate
            carried = queue.mass[(before - envs) % capacity][None]
            terms = xp.concatenate([carried, xp.where(valid, terms, -torch.inf)])
            queue.mass[slots] = xp.logcumsumexp(terms)[1:][valid]
