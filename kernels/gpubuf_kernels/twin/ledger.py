"""Bookkeeping as steps arrive: cursors, episodes and queues of valid starts."""

from collections.abc import Iterator
from typing import Any

import torch

from gpubuf_kernels.arrays import Array, arrays_of
from gpubuf_kernels.types import Cursors, Queue, Rule

BLOCK_ELEMENTS = 1 << 16
ALL = slice(None)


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
    head, oldest = cursors.head, cursors.oldest
    xp, envs = arrays_of(head), len(head)
    kept = ALL if mask is None else xp.nonzero(mask)
    chosen = kept if env is None else xp.arange(env, env + 1)[kept]
    if cursors.episode_of is not None:
        first, last = (flags if flags is None else flags[:, kept] for flags in (first, last))
        _note_episodes(cursors, capacity, length, chosen, first, last)
    head[chosen] = head[chosen] + length * envs
    xp.maximum(oldest, head - capacity, out=oldest)


def _note_episodes(
    cursors: Cursors, capacity: int, length: int, chosen: Any, first: Array, last: Array
) -> None:
    head, _, closed, episode, episode_of, bounds = cursors
    xp, envs = arrays_of(head), len(head)
    begins, ends = bounds.T
    ids = newest = head[chosen]
    opens = closed[chosen] if first is None else closed[chosen] | first[0]
    if length == 1:  # the usual case goes without a time axis, which halves its cost
        numbers = latest = episode[chosen] + opens * envs
    else:
        ids = ids + xp.arange(0, length * envs, envs)[:, None]
        later = xp.zeros(ids[1:].shape, torch.bool) if first is None else first[1:]
        opens = xp.concatenate([opens[None], later if last is None else later | last[:-1]])
        numbers = episode[chosen] + xp.cumsum(opens) * envs
        ends[numbers[:-1][opens[1:]] % capacity] = ids[1:][opens[1:]]
        newest, latest = ids[-1], numbers[-1]
    rows = numbers % capacity
    episode_of[ids % capacity] = xp.cast(rows, xp.dtype_of(episode_of))
    begins[rows[opens]] = ids[opens]
    ends[rows if length == 1 else rows[-1]] = newest + envs
    episode[chosen] = latest
    closed[chosen] = False if last is None else last[-1]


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
    xp, envs, capacity = arrays_of(cursors.head), len(cursors.head), len(queue.ids)
    low, high = _judgeable(cursors, rule, capacity)
    queue.begin[:] = xp.where(low < queue.decided, queue.tickets[xp.wrap(low, capacity)], queue.end)
    low = xp.maximum(low, queue.decided)
    xp.maximum(low, high, out=queue.decided)

    if not rule.rate and xp.extremes(high - low) == (envs, envs):
        # One step in each env. The place at the queue's end is free, valid start or not.
        queue.tickets[xp.wrap(low, capacity)] = queue.end
        queue.ids[xp.wrap(queue.end, capacity)] = low
        queue.end[:] = queue.end + _valid(cursors, terminated, origin, rule, low) * envs
        return
    for active, ids, inside in spans(low, high):
        valid = inside & _valid(cursors, terminated, origin, rule, ids)
        before = queue.end[active]
        after = before + xp.cumsum(valid) * envs
        queue.end[active] = after[-1]
        tickets = after - valid * envs
        queue.tickets[ids[inside] % capacity] = tickets[inside]
        slots = tickets[valid] % capacity
        queue.ids[slots] = ids[valid]
        if rule.rate:
            terms = xp.cast((ids - origin) // envs, torch.float64) * rule.rate
            carried = queue.mass[(before - envs) % capacity][None]
            terms = xp.concatenate([carried, xp.where(valid, terms, -torch.inf)])
            queue.mass[slots] = xp.logcumsumexp(terms)[1:][valid]


def _judgeable(cursors: Cursors, rule: Rule, capacity: int) -> tuple[Array, Array]:
    """Each env's range of steps that have their history, and whose validity is settled."""
    head, low, closed, episode, episode_of, bounds = cursors
    xp, envs = arrays_of(head), len(head)
    if rule.back:
        # Where its first step is gone, an episode's oldest steps lack their history.
        first, end = xp.take(bounds, episode_of[low % capacity]).T
        whole_from = xp.minimum(low + rule.back * envs, end)
        low = xp.where((first < low) & (low < head), whole_from, low)
    high = head - (rule.length - 1) * envs
    if not rule.crosses:
        settled = xp.where(closed, head, bounds[:, 0][episode % capacity])
        high = settled if rule.closed_only else xp.maximum(high, settled)
    return low, high


def _valid(cursors: Cursors, terminated: Array, origin: int, rule: Rule, ids: Array) -> Any:
    xp, envs = arrays_of(ids), len(cursors.head)
    valid, anchor = True, origin
    if rule.span > 1 or rule.firsts_only or rule.anchored:
        rows = ids % len(cursors.episode_of)
        episodes = xp.take(cursors.bounds, cursors.episode_of[rows])
        valid = ids + rule.span * envs <= episodes[..., 1]
        if rule.ends:
            valid |= xp.truth(xp.take(terminated, rows).reshape(rows.shape))
        if rule.firsts_only:
            valid &= ids == episodes[..., 0]
        anchor = episodes[..., 0] if rule.anchored else origin
    if rule.stride > 1:
        valid &= (ids - origin) // envs % rule.stride == 0
    if rule.period:
        valid &= (ids - anchor) // envs % rule.period < rule.stride
    return valid
