"""Video files, decoded in order through PyAV and scaled as they are decoded."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpubuf.datasets.containers.column import Column, File
from gpubuf.datasets.refusals import Refusal, require

if TYPE_CHECKING:
    import av

TOLERANCE = 1e-4  # seconds between a row and its frame, as in LeRobot
SEEK_SECONDS = 2  # a shorter gap is decoded through
MOST_DECODER_THREADS = 16  # of one decoder, as FFmpeg advises
DEMUXERS = "mov,matroska,avi"  # others include playlists, which could open any file or address


def use_threads(stream: av.VideoStream) -> None:
    """By default so few frames are in flight that the decoder idles while one is scaled."""
    stream.thread_type = "AUTO"
    stream.thread_count = min(max(4, os.cpu_count() or 1), MOST_DECODER_THREADS)
    stream.codec_context.options = {"max_frame_delay": str(stream.thread_count)}  # for AV1


class VideoCursor:
    """An open video, and how far it has been decoded."""

    def __init__(self, path: Path) -> None:
        pyav = require("av", "av", f"Reading {path}")
        self.container = pyav.open(str(path), container_options={"format_whitelist": DEMUXERS})
        self.close = self.container.close
        self.scaler = pyav.video.reformatter.VideoReformatter()  # setting one up is slow
        self._stream = self.container.streams.video[0]
        use_threads(self._stream)
        self._frames: Iterator[av.VideoFrame] = self.container.decode(self._stream)
        self._frame: av.VideoFrame | None = None  # the latest that was decoded

    def _seek(self, time: float) -> None:
        """Go to a key frame at or before `time`."""
        for target in (max(0, time), 0):  # with reordered frames, a seek can land too late
            self.container.seek(int(target / self._stream.time_base), stream=self._stream)
            self._frames = self.container.decode(self._stream)
            self._frame = next(self._frames, None)
            if self._frame is not None and self._frame.time <= time:
                return

    def frame_at(self, time: float, tolerance: float) -> av.VideoFrame:
        now = 0 if self._frame is None else self._frame.time
        if not -tolerance <= time - now <= SEEK_SECONDS:
            self._seek(time + tolerance)
        while self._frame is None or self._frame.time < time - tolerance:
            if (frame := next(self._frames, None)) is None:
                raise Refusal(f"has too few frames: it ends before {time:.4f} s")
            self._frame = frame
        if self._frame.time > time + tolerance:
            raise Refusal(f"has no frame at {time:.4f} s; the next is at {self._frame.time:.4f} s")
        if self._frame.is_corrupt:
            raise Refusal(f"is damaged at {time:.4f} s")
        return self._frame


class Video(File):
    """Each column is a clip: the frames at some times, as uint8 RGB `[H, W, 3]`."""

    def __init__(self, path: Path, stored: tuple[int, int]) -> None:
        super().__init__(path)
        self.stored = self.size = stored  # (height, width); a new `size` applies to later reads
        self.times: dict[str, tuple[float, np.ndarray]] = {}

    def clip(self, key: str, start: float, times: np.ndarray) -> Column:
        """The frames at `times`, in seconds from `start`. The file is not opened yet."""
        self.times[key] = start, times
        return self.declare(key, (len(times), *self.stored, 3), np.dtype(np.uint8))

    def check_present(self) -> None:
        require("av", "av", f"Reading {self.path}")
        if not self.path.is_file():
            raise Refusal("is missing; leave out its episodes with episodes=, or it with keys=")

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        decoder = self.opened(self.path, lambda: VideoCursor(self.path))
        (height, width), (first, times) = self.size, self.times[key]
        # Scaling to packed RGB would give each two pixels one colour.
        options = {"format": "gbrp", "interpolation": "AREA", "height": height, "width": width}
        options = {"format": "rgb24"} if self.size == self.stored else options
        frames = np.empty((stop - start, height, width, 3), np.uint8)
        for out, time in zip(frames, times[start:stop], strict=True):
            # Late in a long episode, float32 cannot hold a time to within the tolerance.
            frame = decoder.frame_at(first + float(time), TOLERANCE + float(np.spacing(time)))
            if (frame.height, frame.width) != self.stored:
                raise Refusal(f"has frames of {frame.height, frame.width}, not of {self.stored}")
            out[:] = decoder.scaler.reformat(frame, **options).to_ndarray()
        return start, frames
