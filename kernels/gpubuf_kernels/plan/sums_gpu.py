"""The part of the plan that sums rewards."""

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import flag_bits, is_set, numbers, power, random_bits, scratch
from gpubuf_kernels.ledger.cursors_gpu import episode_at, is_closed
from gpubuf_kernels.plan import plan

GAMMA, N_STEP = tl.constexpr(plan.GAMMA), tl.constexpr(plan.N_STEP)


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def _fold(at, call, walks, limit, PLACE: tl.constexpr, LANES: tl.constexpr, P: tl.constexpr):
    """Sum up to `limit` rewards into PLACE. Returns their discount, count and termination."""
    S: tl.constexpr = P.sums
    L: tl.constexpr = P.queue.cursors
    row, starts, last, relabelled = walks
    present, lane = row < call[0], tl.arange(0, LANES)[None, :]
    gamma = tl.load(at[S.settings] + GAMMA)
    closed = is_closed(at, last, present, L)[:, None]
    factor, count, terminated = tl.zeros(row.shape, tl.float64), tl.zeros_like(row), row < 0
    for component in range(S.width):
        total, factor = tl.zeros(row.shape, tl.float64), tl.full(row.shape, 1.0, tl.float64)
        count, terminated, going = tl.zeros_like(row), row < 0, present
        while tl.max(going.to(tl.int32)) > 0:
            time = count[:, None] + lane
            ids = starts[:, None] + time * L.envs
            rows = ids % at[L.capacity]
            stored = going[:, None] & (time < limit) & (ids <= last[:, None])
            bits = flag_bits(at[L.terminated.ring], rows, stored, L.terminated)
            if L.terminated.infinite != 0:
                finite = bits & L.terminated.infinite != L.terminated.infinite
                tl.device_assert(finite, "gpubuf: 'terminated' holds NaN or infinity")
            # An episode's last step has no successor, which only a termination can do without.
            ended = bits != 0
            usable = stored & ((ids < last[:, None]) | (ended & closed))
            rescored, answer = usable & relabelled[:, None], time * call[0] + row[:, None]
            if S.ends is not None:
                ended = tl.where(rescored, is_set(call[4], answer, rescored, S.ends), ended)
            summed = usable & (tl.cumsum(ended.to(tl.int32), 1) == ended.to(tl.int32))

            reward = numbers(at[S.reward.ring], rows * S.width + component, summed, 0.0, S.reward)
            if S.scores is not None:
                score = numbers(
                    call[3], answer * S.width + component, rescored & summed, 0.0, S.scores
                )
                reward = tl.where(rescored, score, reward)
            # Each reward is discounted by what the steps before it say.
            own, before = tl.where(summed, gamma, 1.0), tl.where(summed & (lane > 0), gamma, 1.0)
            if S.discount.ring is not None:
                earlier = tl.where(rows < L.envs, rows + at[L.capacity], rows) - L.envs
                own *= numbers(at[S.discount.ring], rows, summed, 1.0, S.discount)
                before *= numbers(
                    at[S.discount.ring], earlier, summed & (lane > 0), 1.0, S.discount
                )
            total += factor * tl.sum(tl.cumprod(before, 1) * reward, 1)
            factor *= tl.reduce(own, 1, _times)
            terminated |= tl.max((summed & ended).to(tl.int32), 1) > 0
            steps = tl.sum(summed.to(tl.int64), 1)
            count += steps
            going = (steps == LANES) & ~terminated & (count < limit)
        tl.store(scratch(call, PLACE, S.dtype) + row * S.width + component, total, present)
    return factor, count, terminated


@triton.jit
def sum_rewards(at, call, row, starts, relabelled, P: tl.constexpr):
    S: tl.constexpr = P.sums
    L: tl.constexpr = P.queue.cursors
    present = row < call[0]
    _, last = episode_at(at, starts % at[L.capacity], present, L)
    walks = (row, starts, last, relabelled)
    limit = tl.load(at[S.settings] + N_STEP).to(tl.int64)
    factor, count, terminated = _fold(at, call, walks, limit, S.total, 4, P)
    tl.store(scratch(call, S.factor, S.dtype) + row, tl.where(terminated, 0.0, factor), present)
    tl.store(scratch(call, S.terminated, tl.int8) + row, terminated, present)
    tl.store(scratch(call, S.next) + row, tl.minimum(starts + count * L.envs, last), present)
    if S.future >= 0:
        reach = tl.minimum((last - starts) // L.envs, S.lookahead)
        bits = random_bits(at[P.random], S.number * call[0] + row)
        offset = tl.minimum(1 + bits % tl.maximum(reach, 1), reach)
        tl.store(scratch(call, S.future_offset) + row, offset, present)
        tl.store(scratch(call, S.future) + row, starts + offset * L.envs, present)
    if S.final >= 0:
        _, count, _ = _fold(at, call, walks, at[L.capacity], S.final_total, 128, P)
        factor = power(tl.load(at[S.settings] + GAMMA), tl.maximum(count, 1).to(tl.float64))
        tl.store(scratch(call, S.final_factor, S.dtype) + row, factor, present)
        tl.store(scratch(call, S.final) + row, tl.minimum(starts + count * L.envs, last), present)
