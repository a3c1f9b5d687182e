"""Device functions that read the cursors, and the kernels that need nothing else."""

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import ints, is_given, is_set, items, pointer, set_flag
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.ledger.cursors import Close, Translate

BLOCK = tl.constexpr(256)


def by_blocks(count: int) -> tuple[int, int]:
    """The sizes of a kernel whose programs each take BLOCK items."""
    return -(-count // BLOCK.value), 0


@triton.jit
def episode_at(at, row, mask, L: tl.constexpr):
    """For the live steps in these rows, their episode's first id and its last stored one."""
    number = tl.load(at[L.episode_of] + row, mask, 0).to(tl.uint32).to(tl.int64)
    bounds = at[L.bounds] + 2 * number
    return tl.load(bounds, mask, 0), tl.load(bounds + 1, mask, L.envs) - L.envs


@triton.jit
def is_closed(at, last, mask, L: tl.constexpr):
    """Whether a boundary follows these last stored steps of their episodes."""
    env = last % L.envs
    newest = last + L.envs == tl.load(at[L.head] + env, mask, 0)
    return ~newest | (tl.load(at[L.closed] + env, mask, 0) != 0)


@triton.jit
def last_action(at, last, mask, L: tl.constexpr):
    """An episode's last step with an action: a final observation has none."""
    filler = is_closed(at, last, mask, L)
    row = last % at[L.capacity]
    if L.terminated.ring is not None:
        filler &= ~is_set(at[L.terminated.ring], row, mask, L.terminated)
    if L.truncated.ring is not None:
        filler &= ~is_set(at[L.truncated.ring], row, mask, L.truncated)
    return tl.where(filler, last - L.envs, last)


@triton.jit
def public(at, ids, L: tl.constexpr):
    """Negative ids stay as they are."""
    shown = ids
    if L.eras is not None:
        env = tl.maximum(ids, 0) % L.envs
        era = 0
        while era < at[L.era_count]:
            firsts = at[L.eras] + era * (L.envs + 1)
            shown = tl.where(ids >= tl.load(firsts + env), ids + tl.load(firsts + L.envs), shown)
            era += 1
    return shown


@triton.jit
def live(at, shown, L: tl.constexpr):
    """The live steps that have these public ids, or -1."""
    env = tl.maximum(shown, 0) % L.envs
    oldest, head = tl.load(at[L.oldest] + env), tl.load(at[L.head] + env)
    found = tl.zeros_like(shown) - 1
    if L.eras is not None:
        era = tl.cast(at[L.era_count], tl.int64)
        while era > 0:
            era -= 1
            firsts = at[L.eras] + era * (L.envs + 1)
            first = tl.maximum(tl.load(firsts + env), oldest)
            ids = shown - tl.load(firsts + L.envs)
            found = tl.where((ids >= first) & (ids < head), ids, found)
            head = first
    return tl.where((shown >= oldest) & (shown < head), shown, found)


@triton.jit
def show_boundary(at, env, mask, L: tl.constexpr):
    """Set "is_last" on these envs' newest steps."""
    head = tl.load(at[L.head] + env, mask, L.envs)
    mask &= tl.load(at[L.oldest] + env, mask, 0) < head
    set_flag(at, (head - L.envs) % at[L.capacity], mask, mask, L.is_last)


@triton.jit
def chosen(mask, index, present):
    """Where a mask is true. The address 0 stands for one that is true everywhere."""
    return present & (tl.load(pointer(mask, tl.int8) + index, is_given(mask, present), 1) != 0)


@triton.jit
def _close(at, call, work, C: tl.constexpr):
    env = items(tl.program_id(0), BLOCK)
    mask = chosen(call[1], env, env < C.cursors.envs)
    show_boundary(at, env, mask, C.cursors)
    tl.store(at[C.cursors.closed] + env, 1, mask)


def close(struct: Close) -> Kernel:
    return Kernel(_close, struct, by_blocks)


@triton.jit
def _translate(at, call, work, T: tl.constexpr):
    row = items(tl.program_id(0), BLOCK)
    ids = tl.load(ints(call[1]) + row, row < call[0], -1)
    if T.publishes:
        ids = public(at, ids, T.cursors)
    else:
        ids = live(at, ids, T.cursors)
    tl.store(ints(call[2]) + row, ids, row < call[0])


def translate(struct: Translate) -> Kernel:
    return Kernel(_translate, struct, by_blocks)
