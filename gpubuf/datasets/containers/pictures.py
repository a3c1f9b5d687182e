"""Columns of JPEG or PNG files, one a row."""

import io

import numpy as np
from numpy.typing import DTypeLike

from gpubuf._threads import in_parallel
from gpubuf.datasets.containers.column import Column, Shape
from gpubuf.datasets.refusals import Refusal, blaming, require

PICTURE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def pixels(data: bytes | np.ndarray, shape: Shape | None = None) -> np.ndarray:
    """`[H, W]` or `[H, W, C]`. A picture whose size is not that of `shape` is never unpacked."""
    pillow = require("PIL.Image", "pillow", "Reading JPEG and PNG frames")
    picture = pillow.open(io.BytesIO(bytes(data)), formats=["JPEG", "PNG"])
    if shape is not None and picture.size != shape[1::-1]:
        raise Refusal(f"has a {picture.mode} frame of {picture.size[::-1]}, not of {shape}")
    # A palette's indices are no pixels, so they are looked up.
    return np.asarray(picture.convert("RGB") if picture.mode == "P" else picture)


def first_picture(column: Column, where: str) -> np.ndarray | None:
    """The pixels of a column's first row, if that is a picture."""
    data = column.take(np.zeros(1, int))[0]
    with blaming(where):
        return pixels(data) if bytes(data[:4]).startswith(PICTURE_SIGNATURES) else None


def decoded(column: Column, shape: Shape, dtype: DTypeLike = np.uint8) -> Column:
    def decode(encoded: np.ndarray) -> np.ndarray:
        frames = np.empty((len(encoded), *shape), dtype)

        def decode_row(row: int) -> None:
            frame = pixels(encoded[row], shape)
            if (frame.shape, frame.dtype) != (shape, frames.dtype):
                raise Refusal(f"has a {frame.dtype} frame of {frame.shape}, not of {shape}")
            frames[row] = frame

        in_parallel(decode_row, range(len(frames)))
        return frames

    return column.map(decode, shape, dtype)
