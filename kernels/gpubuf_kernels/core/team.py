"""The threads that share a large call of a twin: torch's own OpenMP team.

That team spins for milliseconds after each of torch's operations, so in a training loop any other
threads would find no free core.
"""

import ctypes
import os

import torch

_function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
PARALLEL = ctypes.cast(_function, ctypes.c_void_p).value or 0
"""The address of `GOMP_parallel(function, argument, threads, flags)`, or 0 without OpenMP."""

_OWNER = os.getpid()


def size() -> int:
    """A forked child would wait for ever for its parent's team, so it works alone."""
    return torch.get_num_threads() if PARALLEL and os.getpid() == _OWNER else 1
