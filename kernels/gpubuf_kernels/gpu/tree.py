"""Drawing in proportion to weights.

A change runs as one program, so that a barrier between levels stands in for a launch.
"""

import torch
import triton
import triton.language as tl

from gpubuf_kernels import types
from gpubuf_kernels.types import Tree

FANOUT = tl.constexpr(types.FANOUT)
UNIT = tl.constexpr(2.0**-types.RANDOM_BITS)
BLOCK = 256


@triton.jit
def _refresh(nodes, changed, mask, LEVELS: tl.constexpr):
    """Recompute the ancestors of leaves. Lanes that share one all write the same sum."""
    for level in tl.static_range(len(LEVELS) - 1):
        tl.debug_barrier()
        changed = changed // FANOUT
        children = nodes + LEVELS[level] + changed[:, None] * FANOUT + tl.arange(0, FANOUT)[None, :]
        sums = tl.sum(tl.load(children, mask[:, None], 0.0), 1)
        tl.store(nodes + LEVELS[level + 1] + changed, sums, mask)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["count"])
def _set_kernel(
    nodes, leaves, weights, mask, count: tl.int64, LEVELS: tl.constexpr, BLOCK: tl.constexpr
):
    done = tl.zeros((), tl.int64)
    while done < count:
        row = done + tl.arange(0, BLOCK)
        present = row < count
        if mask is not None:
            present &= tl.load(mask + row, present, 0) != 0
        leaf = tl.load(leaves + row, present, 0)
        tl.store(nodes + leaf, tl.load(weights + row, present), present)
        _refresh(nodes, leaf, present, LEVELS)
        done += BLOCK


def tree_set(
    tree: Tree, leaves: torch.Tensor, weights: torch.Tensor, mask: torch.Tensor | None = None
) -> None:
    _set_kernel[(1,)](
        tree.nodes, leaves, weights.contiguous(), mask, len(leaves), tree.levels, BLOCK, num_warps=8
    )


@triton.jit
def _follow_kernel(
    nodes,
    seen,
    begins,
    ends,
    fresh,
    LEVELS: tl.constexpr,
    CAPACITY: tl.constexpr,
    ENVS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    weight = tl.load(fresh)
    for base in range(0, ENVS, LANES):
        # A block is LANES envs by BLOCK // LANES of their changes: those that left, then the new.
        env = base + tl.arange(0, BLOCK) % LANES
        offset = (tl.arange(0, BLOCK) // LANES).to(tl.int64) * ENVS
        real = env < ENVS
        begin, end = tl.load(begins + env, real, 0), tl.load(ends + env, real, 0)
        left = tl.maximum(tl.load(seen + env, real, 0), end - CAPACITY)
        entered = tl.maximum(tl.load(seen + ENVS + env, real, 0), begin)
        gone = begin - left
        changes = gone + end - entered
        while tl.max(changes - offset) > 0:
            leaf = tl.where(offset < gone, left + offset, entered + offset - gone) % CAPACITY
            tl.store(nodes + leaf, tl.where(offset < gone, 0.0, weight), offset < changes)
            _refresh(nodes, leaf, offset < changes, LEVELS)
            offset += BLOCK // LANES * ENVS
        tl.debug_barrier()
        tl.store(seen + env, begin, real)
        tl.store(seen + ENVS + env, end, real)


def tree_follow(
    tree: Tree, seen: torch.Tensor, begin: torch.Tensor, end: torch.Tensor, fresh: torch.Tensor
) -> None:
    envs = len(begin)
    lanes = min(1 << (envs - 1).bit_length(), BLOCK)
    sizes = tree.levels, tree.capacity, envs, lanes, BLOCK
    _follow_kernel[(1,)](tree.nodes, seen, begin, end, fresh, *sizes, num_warps=8)


@triton.jit(do_not_specialize=["count"], debug=True)  # debug keeps the assertion
def _draw_kernel(nodes, bits, out, count: tl.int64, LEVELS: tl.constexpr, ROWS: tl.constexpr):
    depth: tl.constexpr = len(LEVELS) - 1
    tl.device_assert(tl.load(nodes + LEVELS[depth]) > 0, "gpubuf: there is nothing to draw")
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    child = tl.arange(0, FANOUT)[None, :]
    node = tl.zeros_like(row)
    for level in tl.static_range(depth - 1, -1, -1):
        weights = tl.load(nodes + LEVELS[level] + node[:, None] * FANOUT + child)
        number = tl.load(bits + level * count + row, row < count, 0)
        target = number.to(tl.float64) * UNIT * tl.sum(weights, 1)
        # A parallel scan rounds each sum its own way, so it could land on a weight of 0.
        past = (tl.cumsum(weights, 1) > target[:, None]) & (weights > 0)
        final = tl.max(tl.where(weights > 0, child, 0), 1)
        node = node * FANOUT + tl.minimum(tl.min(tl.where(past, child, FANOUT), 1), final)
    tl.store(out + row, node, row < count)


def tree_draw(tree: Tree, bits: torch.Tensor) -> torch.Tensor:
    count = bits.shape[1]
    out = bits.new_empty(count)
    _draw_kernel[(triton.cdiv(count, 16),)](tree.nodes, bits, out, count, tree.levels, 16)
    return out
