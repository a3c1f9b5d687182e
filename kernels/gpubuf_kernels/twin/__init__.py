"""The twins of the Triton kernels. Shapes here may depend on data, so on a GPU they wait."""

from gpubuf_kernels.twin.codec import encode
from gpubuf_kernels.twin.draw import bisect, random_bits, uniform
from gpubuf_kernels.twin.ledger import advance, enqueue
from gpubuf_kernels.twin.move import gather, scatter
from gpubuf_kernels.twin.returns import returns
from gpubuf_kernels.twin.tree import tree_draw, tree_follow, tree_set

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
