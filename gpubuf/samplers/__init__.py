"""Which steps make a batch. Each sampler describes a plan and a gather, and the kernels do both."""

from gpubuf.samplers.clips import Clips
from gpubuf.samplers.hindsight import Hindsight
from gpubuf.samplers.mix import Mix
from gpubuf.samplers.pixels import Pixels
from gpubuf.samplers.transitions import Transitions
from gpubuf.samplers.windows import Windows

__all__ = ["Clips", "Hindsight", "Mix", "Pixels", "Transitions", "Windows"]
