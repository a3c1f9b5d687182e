"""Which envs' steps belong to an episode, and which of those end it."""

from typing import NamedTuple

from gpubuf_kernels.core.structs import Bytes, Size

NO_PAUSE, ONE_STEP, UNTIL_RESET = range(3)
"""For how long an env's steps are passed over."""


class Advance(NamedTuple):
    """Take every env past one step.

    Words: the envs' number, and the addresses of the bools "terminated" and "truncated" [E].
    """

    pause: Bytes  # [E]
    after_end: Size  # the pause that follows an episode
    playing: Bytes  # [E]: set to whether the step was not passed over
    done: Bytes  # [E]: set to whether it had either flag
