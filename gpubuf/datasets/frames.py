"""Which columns are frames, and how they become bytes of the size that is asked for."""

import re
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from einops import rearrange

from gpubuf.datasets.casting import exactly
from gpubuf.datasets.containers.column import Column, Layout, Shape
from gpubuf.datasets.containers.video import Video
from gpubuf.datasets.refusals import Refusal
from gpubuf.errors import FormatError
from gpubuf.fields import Image, squeezed

FrameSize = tuple[int, int]

COLOUR_NAME = re.compile(r"obs|.*(image|img|rgb|pixels)[^/]*")
GEOMETRY_NAME = re.compile(r"depth|distance|normal|position|flow|xyz|point")
SMALLEST_GREY = 32  # a smaller matrix of bytes is more likely a grid of symbols


def layout_of(shape: Shape, usual: Layout) -> Layout:
    """Channels lie at the end that is clearly the shorter."""
    first, _, last = shape
    if first <= 4 < last or 4 < first <= last // 2:
        return "CHW"
    if last <= 4 < first or 4 < last <= first // 2:
        return "HWC"
    return usual


def image_for(shape: Shape, usual: Layout = "HWC") -> Image:
    """The field for rows `[H, W]`, which gain a channel axis, or rows of three axes."""
    if len(shape) == 2:
        return Image((*shape, 1))
    if len(shape) != 3:
        raise Refusal(f"has rows of {shape}, and a frame has two axes or three")
    return Image(shape, layout=layout_of(shape, usual))


def looks_like_frames(column: Column) -> bool:
    shape = column.shape
    grey = len(shape) == 2 and min(shape) >= SMALLEST_GREY
    return column.dtype == np.uint8 and (grey or len(shape) == 3)


def looks_like_colour(name: str, column: Column) -> bool:
    """By its name and shape, whatever its dtype. Depth and the like are meant to be floats."""
    if len(column.shape) != 3 or not COLOUR_NAME.fullmatch(name):
        return False
    channels = column.shape[layout_of(column.shape, "HWC").index("C")]
    return channels in (3, 4) and not GEOMETRY_NAME.search(column.key.rpartition("/")[2])


def not_bytes(where: str, name: str, dtype: object) -> FormatError:
    return FormatError(
        f"{where}: {name!r} holds {dtype} pixels, where uint8 bytes from 0 to 255 are expected. "
        "Multiply floats in [0, 1] by 255 and save them as uint8. To read whole numbers as frames, "
        "name the field in images=; to keep the values as they are, pass images= without it"
    )


def resized(image: Image, size: FrameSize) -> Image:
    channels = image.planar_shape[0]
    return replace(image, shape=(*size, channels) if image.layout == "HWC" else (channels, *size))


def in_layout(frames: np.ndarray, old: Layout, new: Layout) -> np.ndarray:
    """A view of `[N, ...]` with its axes in another order."""
    return rearrange(frames, f"N {' '.join(old)} -> N {' '.join(new)}")


def as_frames(column: Column, image: Image) -> Column:
    """A column of frames in `image`'s layout, converted to its dtype and size as it is read."""
    if len(column.shape) == 2:
        column = replace(column, shape=(*column.shape, 1))
    if column.dtype != np.uint8:
        column = column.map(partial(exactly, dtype=torch.uint8), column.shape, np.uint8)
    if squeezed(column.shape) == squeezed(image.shape):
        return column
    if isinstance(video := column.segments[0].file, Video):
        video.size = image.shape[0], image.shape[1]
        return Column(
            (column.segments[0]._replace(row_bytes=image.nbytes),), image.shape, column.dtype
        )
    return column.map(partial(average_areas, image=image), image.shape, np.uint8)


@cache
def coverage(old: int, new: int) -> torch.Tensor:
    """`[new, old]`: the share of each new pixel that each old one covers."""
    edges, pixels = torch.arange(new + 1).double()[:, None] * old / new, torch.arange(old)
    covered = edges[1:].minimum(pixels + 1) - edges[:-1].maximum(pixels)
    return (covered.clamp(min=0) * new / old).float()


def average_areas(frames: np.ndarray, image: Image) -> np.ndarray:
    """uint8 `[N, ...]` in `image`'s layout, at its size.

    torch's own "area" mode counts a pixel in full however little of it is covered.
    """
    planar = in_layout(frames, image.layout, "CHW")
    values = torch.from_numpy(planar.astype(np.float32, order="C"))
    rows, columns = map(coverage, planar.shape[2:], image.planar_shape[1:])
    planar = (rows @ (values @ columns.T)).round().byte().numpy()
    return in_layout(planar, "CHW", image.layout)
