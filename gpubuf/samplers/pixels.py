"""How frames are delivered."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from math import frexp, ldexp
from typing import Literal

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._store.batches import Output
from gpubuf._store.device import Device
from gpubuf._store.draw import Delivery
from gpubuf.fields import Image
from gpubuf_kernels.move.gather import Frames

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8)
MOST_SHIFT = 1 << 14


@dataclass(frozen=True)
class Pixels:
    """The form in which a sampler delivers an `Image`. All of it happens in the one gather.

    A byte b of channel c becomes `(b / 255 * (high - low) + low - mean[c]) / std[c]`.

    The output is an h × w view of the H × W frame. Its top-left corner is uniform on the integers
    `[-shift, H - h + shift] × [-shift, W - w + shift]`. Pixels outside the frame repeat its edge.

    >>> buffer = Buffer({"obs": Image((8, 8, 3)), "is_last": Field((), torch.bool)}, capacity=9)
    >>> buffer.extend({"obs": torch.full((2, 8, 8, 3), 255).byte()}, env=0, episode=True)
    >>> pixels = Pixels(range=(-0.5, 0.5), stack=2, crop=(6, 6))
    >>> frames = Windows(buffer, length=2, pixels=pixels).sample(5)["obs"]
    >>> list(frames.shape), frames.max().item()  # B, T, stack * C, h, w
    ([5, 2, 6, 6, 6], 0.5)

    Args:
        dtype: a float type, or uint8 for the bytes unscaled.
        range: what the bytes 0 and 255 become.
        layout: "CHW", "HWC", or "channels_last" (the CHW shape over HWC memory).
        stack: how many of the newest frames are joined on the channel axis, oldest first.
        shift: how far the corner may lie outside the frame.
        crop: (h, w). By default, the whole frame.
        draw: "frame" gives each delivered frame or stack its own corner, and "row" one to all that
            a row takes from the field. "center" always takes the middle, for evaluation.
        mean, std: a number, or one for each channel.
    """

    dtype: torch.dtype = torch.float32
    range: tuple[float, float] = (0.0, 1.0)
    layout: Literal["CHW", "HWC", "channels_last"] = "CHW"
    stack: int = 1
    _: KW_ONLY
    shift: int = 0
    crop: tuple[int, int] | None = None
    draw: Literal["frame", "row", "center"] = "frame"
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        arguments.choice("dtype", self.dtype, DTYPES)
        arguments.choice("layout", self.layout, ("CHW", "HWC", "channels_last"))
        arguments.choice("draw", self.draw, ("frame", "row", "center"))
        ends = tuple(arguments.real("each end of range", end) for end in self.range)
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise ValueError(f"range must be (low, high) with low < high, not {self.range}")
        if self.crop is not None and (not isinstance(self.crop, Iterable) or len(self.crop) != 2):
            raise ValueError(f"crop must be (height, width), not {self.crop!r}")
        mean, std = _by_channel("mean", self.mean), _by_channel("std", self.std)
        if std is not None and min(std) <= 0:
            raise ValueError(f"std must be positive, not {self.std}")
        if self.dtype is torch.uint8 and (mean or std):
            raise ValueError("mean and std need a float dtype: uint8 gives the bytes unscaled")
        crop = self.crop and tuple(arguments.integer("each side of crop", s, 1) for s in self.crop)
        vars(self).update(
            range=ends,
            stack=arguments.integer("stack", self.stack, 1),
            shift=arguments.integer("shift", self.shift, 0, MOST_SHIFT),
            crop=crop,
            mean=mean,
            std=std,
        )

    def __repr__(self) -> str:
        changed = {k: v for k, v in vars(self).items() if v != getattr(Pixels, k)}
        return f"Pixels({', '.join(f'{name}={value!r}' for name, value in changed.items())})"


def _by_channel(name: str, value: object) -> tuple[float, ...] | None:
    if value is None:
        return None
    numbers = np.ravel(value.tolist() if isinstance(value, torch.Tensor) else value).tolist()  # type: ignore[call-overload]
    if not numbers:
        raise ValueError(f"{name} must be a number, or one for each channel")
    return tuple(arguments.real(name, number) for number in numbers)


def delivery_of(pixels: Pixels, name: str, image: Image, device: Device) -> Delivery:
    channels, height, width = image.planar_shape
    high, wide = pixels.crop or (height, width)
    if high > height or wide > width:
        raise ValueError(
            f"crop={pixels.crop} is larger than the {height}×{width} frames of {name!r}"
        )
    planes, centred = pixels.stack * channels, pixels.draw == "center"
    cropped = (high, wide) != (height, width) or bool(pixels.shift and not centred)
    interleaved = pixels.layout != "CHW" and planes > 1
    frames = Frames(channels, height, width, high, wide, interleaved, cropped, pixels.shift)
    if pixels.dtype is not torch.uint8:
        low, top = pixels.range
        divisor = 255 / (top - low)
        reciprocal = 1 / float(np.float32(divisor))
        mantissa, exponent = frexp(reciprocal)
        coarse = ldexp(round(mantissa * 2**16), exponent - 16)  # its product with a byte is exact
        scale = {"divisor": divisor, "coarse": coarse, "fine": reciprocal - coarse, "low": low}
        frames = frames._replace(dtype=pixels.dtype, **scale)  # type: ignore[arg-type]
    if pixels.mean or pixels.std:
        norm = np.atleast_1d(pixels.mean or 0.0), 1 / np.atleast_1d(pixels.std or 1.0)
        if wrong := {len(values) for values in norm} - {1, channels}:
            raise ValueError(
                f"mean or std has {wrong.pop()} values, and {name!r} has {channels} channels"
            )
        table = np.stack([np.broadcast_to(values, channels) for values in norm])
        frames = frames._replace(norm=device.constant(table, torch.float64))
    shape = (planes, high, wide) if pixels.layout == "CHW" else (high, wide, planes)
    output = Output(pixels.dtype, shape, (), pixels.layout == "channels_last")
    plain = pixels.dtype is torch.uint8 and not (cropped or interleaved)
    corners = pixels.draw if cropped and not centred else None
    return Delivery(output, None if plain else frames, pixels.stack, corners)
