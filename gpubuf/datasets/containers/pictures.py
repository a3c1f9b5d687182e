"""Columns of JPEG or PNG files, one a row."""

from __future__ import annotations

import io
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from gpubuf._threads import in_parallel
from gpubuf.datasets.containers.column import Column, Shape
from gpubuf.datasets.refusals import Refusal, blaming, require

if TYPE_CHECKING:
    import PIL.Image

PICTURE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def open_picture(data: bytes | np.ndarray) -> PIL.Image.Image:
    image = require("PIL.Image", "pillow", "Reading JPEG and PNG frames")
    return image.open(io.BytesIO(bytes(data)), formats=["JPEG", "PNG"])


def pixels(picture: PIL.Image.Image) -> np.ndarray:
    """`[H, W]` or `[H, W, C]`. A palette's indices are no pixels, so they are looked up."""
    return np.asarray(picture.convert("RGB") if picture.mode == "P" else picture)


def first_picture(column: Column, where: str) -> np.ndarray | None:
    """The pixels of a column's first row, if that is a picture."""
    data = column.take(np.zeros(1, int))[0]
    with blaming(where):
        return (
            pixels(open_picture(data)) if bytes(data[:4]).startswith(PICTURE_SIGNATURES) else None
        )


def decode_pictures(shape: Shape, dtype: np.dtype, encoded: np.ndarray) -> np.ndarray:
    frames = np.empty((len(encoded), *shape), dtype)

    def decode_row(row: int) -> None:
        picture = open_picture(encoded[row])
        # The size is in the header, so a picture of the wrong one is never unpacked.
        frame = pixels(picture) if picture.size == shape[1::-1] else None
        if frame is None or (frame.shape, frame.dtype) != (shape, dtype):
            raise Refusal(f"has a {picture.mode} frame of {picture.size[::-1]}, not of {shape}")
        frames[row] = frame

    in_parallel(decode_row, range(len(frames)))
    return frames


def decoded(column: Column, shape: Shape, dtype: DTypeLike = np.uint8) -> Column:
    return column.map(partial(decode_pictures, shape, np.dtype(dtype)), shape, dtype)
