"""The kernel whose launch is the unit of host time."""

import triton
import triton.language as tl


@triton.jit
def store_one(cell):  # noqa: ANN001, ANN201
    tl.store(cell, 1.0)
