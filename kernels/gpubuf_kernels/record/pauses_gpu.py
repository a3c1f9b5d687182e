"""Advancing the pauses in Triton."""

import triton
import triton.language as tl

from gpubuf_kernels.core.basics_gpu import items, pointer
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.ledger.cursors_gpu import BLOCK, by_blocks
from gpubuf_kernels.record import pauses

NO_PAUSE, UNTIL_RESET = map(tl.constexpr, (pauses.NO_PAUSE, pauses.UNTIL_RESET))


@triton.jit
def _advance(at, call, work, A: tl.constexpr):
    env = items(tl.program_id(0), BLOCK)
    present = env < call[0]
    terminated = tl.load(pointer(call[1], tl.int8) + env, present, 0)
    done = (terminated | tl.load(pointer(call[2], tl.int8) + env, present, 0)) != 0
    pause = tl.load(at[A.pause] + env, present, 0)
    tl.store(at[A.playing] + env, pause == NO_PAUSE, present)
    tl.store(at[A.done] + env, done, present)
    following = tl.where(done, at[A.after_end], NO_PAUSE).to(tl.uint8)
    tl.store(at[A.pause] + env, following, present & (pause != UNTIL_RESET))


def advance(struct: pauses.Advance) -> Kernel:
    return Kernel(_advance, struct, by_blocks)
