"""The Triton kernels. None waits for the device. Each is documented at its twin."""

from gpubuf_kernels.gpu.codec import encode
from gpubuf_kernels.gpu.draw import bisect, random_bits, uniform
from gpubuf_kernels.gpu.ledger import advance, enqueue
from gpubuf_kernels.gpu.move import gather, scatter
from gpubuf_kernels.gpu.returns import returns
from gpubuf_kernels.gpu.tree import tree_draw, tree_follow, tree_set

__all__ = [
    "advance",
    "bisect",
    "encode",
    "enqueue",
    "gather",
    "random_bits",
    "returns",
    "scatter",
    "tree_draw",
    "tree_follow",
    "tree_set",
    "uniform",
]
