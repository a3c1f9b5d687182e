"""The twin of `pauses_gpu`."""

from gpubuf_kernels.core.basics_twin import bytes_at
from gpubuf_kernels.core.launch_twin import Program
from gpubuf_kernels.record.pauses import NO_PAUSE, UNTIL_RESET, Advance


def _advance(given, call, work, first, stop):
    pause, after_end, playing, done = given[0][0]
    terminated, truncated = bytes_at(call[1]), bytes_at(call[2])
    for env in range(first, stop):
        before, ended = pause[env], (terminated[env] | truncated[env]) != 0
        playing[env], done[env] = before == NO_PAUSE, ended
        pause[env] = UNTIL_RESET if before == UNTIL_RESET else after_end if ended else NO_PAUSE
    return 0


def advance(struct: Advance) -> Program:
    return Program([(_advance, struct)])
