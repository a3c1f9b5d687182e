"""Video files, decoded in order through PyAV and scaled as they are decoded."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpubuf.datasets.containers.column import Column, File
from gpubuf.datasets.containers.errors import Refusal, require

TOLERANCE = 1e-4  # seconds between a row and its frame, as in LeRobot
SEEK_SECONDS = 2  # a shorter gap is decoded through
MOST_THREADS = 16  # of one decoder, as FFmpeg advises
DEMUXERS = "mov,matroska,avi"  # others include playlists, which could open any file or address


def use_threads(stream: Any) -> None:
    """By default so few frames are in flight that the decoder idles while one is scaled."""
    stream.thread_type = "AUTO"
    stream.thread_count = min(max(4, os.cpu_count() or 1), MOST_THREADS)
    stream.codec_context.options = {"max_frame_delay": str(stream.thread_count)}  # for AV1


class Video(File):
    """Each column is a clip: the frames at some times, as uint8 RGB `[H, W, 3]`."""

    def __init__(self, path: Path, stored: tuple[int, int]) -> None:
        super().__init__(path)
        self.stored = self.size = stored  # (height, width); a new `size` applies to later reads
        self.times: dict[str, tuple[float, np.ndarray]] = {}
        self._container: Any = None
        self._scaler: Any = None
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None  # the latest that was decoded

    def clip(self, key: str, start: float, times: np.ndarray) -> Column:
        """The frames at `times`, in seconds from `start`. The file is not opened yet."""
        self.times[key] = start, times
        return self.declare(key, (len(times), *self.stored, 3), np.dtype(np.uint8))

    def check_present(self) -> None:
        require("av", "av", f"Reading {self.path}")
        if not self.path.is_file():
            raise Refusal("is missing; leave out its episodes with episodes=, or it with keys=")

    def _open(self) -> None:
        av = require("av", "av", f"Reading {self.path}")
        self._container = av.open(str(self.path), container_options={"format_whitelist": DEMUXERS})
        self._scaler = av.video.reformatter.VideoReformatter()  # kept, since setting one up is slow
        stream = self._container.streams.video[0]
        use_threads(stream)
        self._frames = self._container.decode(stream)

    def _seek(self, time: float) -> None:
        """Go to a key frame at or before `time`."""
        stream = self._container.streams.video[0]
        for target in (max(0, time), 0):  # with reordered frames, a seek can land too late
            self._container.seek(int(target / stream.time_base), stream=stream)
            self._frames = self._container.decode(stream)
            self._frame = next(self._frames, None)
            if self._frame is not None and self._frame.time <= time:
                return

    def _frame_at(self, time: float, tolerance: float) -> Any:
        if self._container is None:
            self._open()
        now = 0 if self._frame is None else self._frame.time
        if not -tolerance <= time - now <= SEEK_SECONDS:
            self._seek(time + tolerance)
        while self._frame is None or self._frame.time < time - tolerance:
            if (frame := next(self._frames, None)) is None:
                raise Refusal(f"has too few frames: it ends before {time:.4f} s")
            self._frame = frame
        frame = self._frame
        if frame.time > time + tolerance:
            raise Refusal(f"has no frame at {time:.4f} s; the next is at {frame.time:.4f} s")
        if frame.is_corrupt:
            raise Refusal(f"is damaged at {time:.4f} s")
        if (frame.height, frame.width) != self.stored:
            raise Refusal(f"has frames of {frame.height, frame.width}, not of {self.stored}")
        return frame

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        (height, width), (first, times) = self.size, self.times[key]
        # Scaling to packed RGB would give each two pixels one colour.
        options = {"format": "gbrp", "interpolation": "AREA", "height": height, "width": width}
        options = {"format": "rgb24"} if self.size == self.stored else options
        frames = np.empty((stop - start, height, width, 3), np.uint8)
        for out, time in zip(frames, times[start:stop], strict=True):
            # Late in a long episode, float32 cannot hold a time to within the tolerance.
            frame = self._frame_at(first + float(time), TOLERANCE + float(np.spacing(time)))
            out[:] = self._scaler.reformat(frame, **options).to_ndarray()
        return frames

    def close(self) -> None:
        self._frames, self._frame, self._scaler = iter(()), None, None
        if self._container is not None:
            self._container.close()
            self._container = None
