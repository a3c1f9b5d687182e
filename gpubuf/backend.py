"""Where a buffer's work runs: which arrays, which kernels, and in what order."""

import importlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch

from gpubuf_kernels import twin
from gpubuf_kernels.arrays import NUMPY, TORCH_DTYPES, Array, Arrays, Shape, torch_arrays
from gpubuf_kernels.types import Stream

ALIGNMENT = 128


class Backend:
    """The CPU: NumPy arrays and the kernels' twins. Each buffer has a backend of its own."""

    xp: Arrays = NUMPY
    kernels: Any = twin
    on_host = True  # whether looking at a value is free
    capturing = False  # whether a CUDA graph is being captured; valid inside `guard`
    graphed = False  # whether graph replays may have changed state unseen by Python

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.unsettled = False  # whether `settle` has work to do before state is looked at
        self.settle: weakref.WeakMethod[Callable[[], None]]

    def guard(self) -> AbstractContextManager[Any]:
        """Hold this around all work on the buffer's or its samplers' state."""
        return self

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.unsettled:
            try:
                self.settle()()  # type: ignore[misc]
            except BaseException:
                self.lock.release()
                raise

    def __exit__(self, *exception: object) -> None:
        self.lock.release()

    def state(self, shape: Shape, dtype: torch.dtype = torch.int64, zeroed: bool = True) -> Array:
        """An array that outlives the call."""
        with torch.inference_mode(False):
            return (self.xp.zeros if zeroed else self.xp.empty)(shape, dtype)

    def upload(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Checked inputs as this backend's arrays. They may still share the caller's memory."""
        return arrays

    def refuse_capture(self, reason: str) -> None:
        if self.capturing:
            raise RuntimeError(f"this call cannot be captured in a CUDA graph: {reason}")


class DeviceBackend(Backend):
    """Tensors on a device, whose values the host does not look at."""

    on_host = False

    def __init__(self, device: torch.device, kernels: ModuleType) -> None:
        super().__init__(device)
        self.xp = torch_arrays(device)
        self.kernels = kernels

    def upload(self, arrays: dict[str, Array]) -> dict[str, Array]:
        spans, size = {}, 0
        for name, array in arrays.items():
            if isinstance(array, np.ndarray):
                spans[name] = slice(size, size + array.nbytes)
                size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        if not spans:
            return arrays
        self.refuse_capture(f"{list(spans)} are on the host, and replays could not see new values")
        # One copy carries them all. torch keeps the pinned block until that copy is done.
        pinned = self.device.type == "cuda"
        staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        packed = staging.numpy()
        for name, span in spans.items():
            array = arrays[name]
            packed[span].view(array.dtype).reshape(array.shape)[...] = array
        moved = staging.to(self.device, non_blocking=True)
        return arrays | {
            name: moved[span].view(TORCH_DTYPES[arrays[name].dtype]).view(arrays[name].shape)
            for name, span in spans.items()
        }


class CudaBackend(DeviceBackend):
    """Keeps work in order when the caller changes the current device or stream."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, _cuda_kernels(device))
        self._stream = torch.cuda.current_stream(device)
        self._streams = {self._stream}
        self._states: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    @contextmanager
    def guard(self) -> Iterator[None]:
        with self.lock, torch.cuda.device(self.device.index):
            self.capturing = torch.cuda.is_current_stream_capturing()
            if self.capturing:
                self.graphed = True
                if self.kernels is twin:
                    self.refuse_capture("without Triton, calls wait for the device")
            elif (stream := torch.cuda.current_stream()) != self._stream:
                self._follow(stream)
            yield

    def _follow(self, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(self._stream)
        self._stream = stream
        if stream not in self._streams:
            self._streams.add(stream)
            for array in self._states.values():
                array.record_stream(stream)  # so that freeing it waits for this stream too

    def state(self, shape: Shape, dtype: torch.dtype = torch.int64, zeroed: bool = True) -> Array:
        with self.guard():
            self.refuse_capture("it allocates state the first time, so run it once beforehand")
            array = super().state(shape, dtype, zeroed)
            self._states[id(array)] = array
            for stream in self._streams:
                array.record_stream(stream)
            return array


@cache
def _cuda_kernels(device: torch.device) -> ModuleType:
    """Triton may import and still lack a compiler or a driver, so only a launch settles it."""
    try:
        kernels = importlib.import_module("gpubuf_kernels.gpu")
        with torch.cuda.device(device):
            kernels.random_bits(Stream(torch.zeros(2, dtype=torch.int64, device=device)), 1)
    except Exception as error:
        warnings.warn(
            f"Triton cannot launch on {device} ({type(error).__name__}: {error}). gpubuf uses "
            "torch operations instead: the batches are the same, but calls are slower, wait for "
            "the device and cannot be captured in a CUDA graph.",
            stacklevel=5,
        )
        return twin
    return kernels


def backend_for(device: torch.device | str | int | None) -> Backend:
    available = torch.cuda.is_available
    device = torch.device(("cuda" if available() else "cpu") if device is None else device)
    if device.type == "cpu":
        return Backend(torch.device("cpu"))
    if device.type != "cuda" or not available():
        raise ValueError(f"device must be the CPU or an available CUDA device, not '{device}'")
    index = torch.cuda.current_device() if device.index is None else device.index
    return CudaBackend(torch.device("cuda", index))


def require(holds: Array, message: str) -> None:
    """Fail unless all of `holds` is true: at once on the host, by assertion on a device."""
    if isinstance(holds, torch.Tensor):
        torch._assert_async(holds.all(), f"gpubuf: {message}")
    elif np.count_nonzero(holds) < holds.size:
        wrong = np.flatnonzero(~holds)
        raise ValueError(
            f"{message} (wrong: {len(wrong)} of {holds.size}, the first at {wrong[0]})"
        )
