"""Discounted sums of rewards. One program walks one episode."""

import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def _returns_kernel(
    reward,
    terminated,
    discount,
    starts,
    lasts,
    totals,
    counts,
    GAMMA: tl.constexpr,
    CAPACITY: tl.constexpr,
    ENVS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    row, component = program // WIDTH, program % WIDTH
    start, last = tl.load(starts + row), tl.load(lasts + row)
    lane = tl.arange(0, BLOCK)
    total, factor = tl.zeros((), tl.float64), tl.full((), 1.0, tl.float64)
    count = tl.zeros((), tl.int64)
    going = start <= last
    while going:
        ids = start + (count + lane) * ENVS
        ended = tl.load(terminated + ids % CAPACITY, ids <= last, 0) != 0
        stops = ended.to(tl.int32)
        summed = ((ids < last) | ended) & (tl.cumsum(stops, 0) == stops)
        # Each step is discounted by what the step before it says.
        steps = tl.full((BLOCK,), GAMMA, tl.float64)
        if discount is not None:
            before = discount + (ids - ENVS) % CAPACITY
            steps *= tl.load(before, summed & (ids > start), 1).to(tl.float64)
        factors = factor * tl.cumprod(tl.where(ids > start, steps, 1.0), 0)
        rewards = tl.load(reward + ids % CAPACITY * WIDTH + component, summed, 0).to(tl.float64)
        total += tl.sum(factors * rewards)
        factor = tl.sum(tl.where(lane == BLOCK - 1, factors, 0.0))
        count += tl.sum(summed.to(tl.int64))
        going = tl.sum((summed & ~ended).to(tl.int32)) == BLOCK
    tl.store(totals + program, total)
    tl.store(counts + row, count, component == 0)


def returns(
    reward: torch.Tensor,
    terminated: torch.Tensor,
    discount: torch.Tensor | None,
    ids: torch.Tensor,
    last: torch.Tensor,
    envs: int,
    gamma: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    width = reward.numel() // len(reward)
    totals = ids.new_empty((len(ids), width), dtype=torch.float64)
    counts = torch.empty_like(ids)
    arrays = reward, terminated, discount, ids, last, totals, counts
    _returns_kernel[(totals.numel(),)](*arrays, gamma, len(reward), envs, width, BLOCK, num_warps=1)
    return totals, counts
