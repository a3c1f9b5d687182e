"""Which steps make a batch. Each sampler is arithmetic on ids in front of the one gather."""

from gpubuf.samplers.hindsight import Hindsight
from gpubuf.samplers.mix import Mix
from gpubuf.samplers.pixels import Pixels
from gpubuf.samplers.transitions import Transitions
from gpubuf.samplers.windows import Windows

__all__ = ["Hindsight", "Mix", "Pixels", "Transitions", "Windows"]
