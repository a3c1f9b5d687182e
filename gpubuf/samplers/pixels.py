"""How frames are delivered."""

from dataclasses import dataclass
from typing import Literal

import torch

from gpubuf import arguments
from gpubuf_kernels.types import Form

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8)


@dataclass(frozen=True)
class Pixels:
    """The form in which a sampler delivers every `Image`.

    Args:
        dtype: a float type, or uint8 for the bytes unscaled.
        range: what the bytes 0 and 255 become.
        layout: "CHW", "HWC", or "channels_last" (the CHW shape over HWC memory).
        stack: how many of the newest frames are joined on the channel axis, oldest first.
    """

    dtype: torch.dtype = torch.float32
    range: tuple[float, float] = (0.0, 1.0)
    layout: Literal["CHW", "HWC", "channels_last"] = "CHW"
    stack: int = 1

    def __post_init__(self) -> None:
        arguments.choice("dtype", self.dtype, DTYPES)
        arguments.choice("layout", self.layout, ("CHW", "HWC", "channels_last"))
        object.__setattr__(self, "stack", arguments.integer("stack", self.stack, 1))
        ends = tuple(arguments.real("each end of range", end) for end in self.range)
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise ValueError(f"range must be (low, high) with low < high, not {self.range}")
        object.__setattr__(self, "range", ends)

    def form(self, stored: Form) -> Form:
        """The gather's instructions, from those that leave a frame as it is stored."""
        interleave = self.layout != "CHW" and self.stack * stored.channels > 1
        form = stored._replace(stack=self.stack, interleave=interleave)
        if self.dtype is torch.uint8:
            return form
        low, high = self.range
        return form._replace(divisor=255 / (high - low), shift=low)

    def memory_shape(self, planar: tuple[int, ...]) -> tuple[int, int, int]:
        channels, height, width = planar
        channels *= self.stack
        return (channels, height, width) if self.layout == "CHW" else (height, width, channels)
