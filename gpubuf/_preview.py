"""Pictures of an episode: a contact sheet or a GIF. Frames are uint8 `[T, H, W, C]`."""

from __future__ import annotations

import math
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from gpubuf.datasets.refusals import require

if TYPE_CHECKING:
    import PIL.Image

SMALLEST_SIDE = 128  # frames are enlarged by a whole factor until they reach this
SHEET_FRAMES, SHEET_COLUMNS = 32, 8
CAPTION, GAP = 14, 2  # pixels


def pillow(module: str) -> ModuleType:
    return require(f"PIL.{module}", "pillow", "Writing pictures")


def picture(frame: np.ndarray) -> PIL.Image.Image:
    """One frame as an enlarged RGB image: its first three channels, or its first as grey."""
    channels = frame[..., :3] if frame.shape[-1] >= 3 else frame[..., :1].repeat(3, -1)
    scale = math.ceil(SMALLEST_SIDE / max(frame.shape[:2]))
    return pillow("Image").fromarray(channels.repeat(scale, 0).repeat(scale, 1))


def write_sheet(path: Path, frames: np.ndarray, rewards: np.ndarray | None = None) -> None:
    """A grid of evenly spaced frames, each with its step and the reward collected before it."""
    steps = np.linspace(0, len(frames) - 1, min(len(frames), SHEET_FRAMES)).round().astype(int)
    tiles = [picture(frames[step]) for step in steps]
    width, height = tiles[0].width + GAP, tiles[0].height + CAPTION + GAP
    columns = min(len(tiles), SHEET_COLUMNS)
    size = columns * width + GAP, math.ceil(len(tiles) / columns) * height + GAP
    sheet = pillow("Image").new("RGB", size, "white")
    pen = pillow("ImageDraw").Draw(sheet)
    for index, (step, tile) in enumerate(zip(steps, tiles, strict=True)):
        left, top = GAP + index % columns * width, GAP + index // columns * height
        earned = "" if rewards is None else f", return {rewards[:step].sum(dtype=float):.4g}"
        pen.text((left, top), f"step {step}{earned}", fill="black")
        sheet.paste(tile, (left, top + CAPTION))
    sheet.save(path, format=None if path.suffix else "PNG")


def write_gif(path: Path, frames: np.ndarray, fps: float = 20) -> None:
    """Every frame, looping."""
    rest = map(picture, frames[1:])
    picture(frames[0]).save(
        path, format="GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0
    )
