"""Discounted sums of rewards."""

from typing import NamedTuple

import torch

from gpubuf_kernels.arrays import Array, arrays_of

BLOCK_ELEMENTS = 1 << 15


class Sums(NamedTuple):
    total: Array  # float64 [B, W]: the discounted rewards
    factor: Array  # float64 [B]: the discount on whatever follows them, a termination aside
    count: Array  # int64 [B]: how many were summed
    terminated: Array  # bool [B]: whether a termination ended the sum


def fold(reward: Array, terminated: Array, discount: Array, usable: Array, gamma: float) -> Sums:
    """Sum rewards [n, B, W] over the leading `usable` steps, up to the first termination.

    The other arrays are [n, B]; `discount` may be None. This never waits for a device.
    """
    xp = arrays_of(usable)
    summed = usable & (xp.cumsum(terminated) == terminated)
    steps = xp.full(gamma, torch.float64)
    if discount is not None:
        steps = steps * xp.cast(discount, torch.float64)
    factors = xp.cumprod(xp.where(summed, steps, 1.0))
    # Steps past the end may hold anything, NaN too, so they are replaced rather than multiplied.
    terms = xp.where(summed[..., None], xp.cast(reward, torch.float64), 0.0)
    terms[1:] *= factors[:-1, :, None]
    return Sums(terms.sum(0), factors[-1], summed.sum(0), (summed & terminated).any(0))


def returns(
    reward: Array,
    terminated: Array,
    discount: Array,
    ids: Array,
    last: Array,
    envs: int,
    gamma: float,
) -> tuple[Array, Array]:
    """Discounted rewards from `ids` [B] to a termination or the closed episode's `last` step.

    The first three arguments are rings. Returns float64 [B, W] and the number of rewards, [B].
    """
    xp = arrays_of(ids)
    reward = reward.reshape(len(reward), -1)
    total = xp.zeros((len(ids), reward.shape[1]), torch.float64)
    factor = xp.zeros(len(ids), torch.float64) + 1
    count = xp.zeros(len(ids))
    active = xp.arange(len(ids))
    while len(active):
        start, stop = ids[active] + count[active] * envs, last[active]
        block = min(max(1, BLOCK_ELEMENTS // len(active)), int((stop - start).max()) // envs + 1)
        steps = start + xp.arange(0, block * envs, envs)[:, None]
        rows = xp.minimum(steps, stop) % len(reward)
        ended = xp.truth(xp.take(terminated.reshape(-1), rows))
        factors = None if discount is None else xp.take(discount.reshape(-1), rows)
        usable = (steps < stop) | (ended & (steps == stop))
        sums = fold(xp.take(reward, rows), ended, factors, usable, gamma)
        total[active] += factor[active][:, None] * sums.total
        factor[active] *= sums.factor
        count[active] += sums.count
        active = active[(sums.count == block) & ~sums.terminated]
    return total, count
