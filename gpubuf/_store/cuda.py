"""A GPU: the Triton kernels, kept in order across streams, and the way of host inputs to them."""

import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import Any

import numpy as np
import torch

from gpubuf._store import signals
from gpubuf._store.device import CPU, Device, Launch, address_of

ALIGNMENT = 128
KEPT_SIZES = 8  # of slots
KEPT_SLOT = 4 << 20  # bytes; larger ones come from torch's allocators each time
IN_FLIGHT = 256 << 20  # bytes in slots of one size, past which the host waits for the oldest


class Slot:
    """Pinned memory, and its counterpart on the device."""

    def __init__(self, nbytes: int, device: "Cuda") -> None:
        with torch.inference_mode(False):
            self.pinned, self.uploaded = device.pinned(nbytes), device.empty(nbytes, torch.uint8)
        self.source, self.address = self.pinned.data_ptr(), self.uploaded.data_ptr()
        self.copied = device.runtime.Event()


class Cuda(Device):
    on_host = False
    runtime: Any = torch.cuda

    def __init__(self, target: torch.device) -> None:
        super().__init__(target)
        self.place, self._index = target, target.index or 0
        self._raw_stream = partial(self.raw_stream(), self._index)
        self._stream = self.runtime.current_stream(target)
        self.stream = self._raw_stream()
        self._streams = {self._stream}
        self._done = self.runtime.Event()  # follows this buffer's latest work
        self._recorded = False
        self._left: list[int] = []  # the devices that were current before
        self._states: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._slots: dict[int, deque[Slot]] = {}  # by size, oldest first

    @staticmethod
    def raw_stream() -> Any:
        """The function from a device's index to its current stream, as Triton launches on it."""
        from triton.runtime import driver

        return driver.active.get_current_stream

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)

    def __enter__(self) -> None:
        if self.inherited:
            self.check_read()
        runtime = self.runtime
        if (current := runtime.current_device()) != self._index:
            runtime.set_device(self._index)
        self._left.append(current)
        self.capturing = runtime.is_current_stream_capturing()
        if not self.capturing:
            if self._raw_stream() != self.stream:
                self._follow()
            self._recorded = False

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if not self.capturing:
            self._done.record(self._stream)
            self._recorded = True
        if (current := self._left.pop()) != self._index:
            self.runtime.set_device(current)

    def _follow(self) -> None:
        stream = self.runtime.current_stream(self.target)
        if not self._recorded:  # an exception cut the last call short
            self._done.record(self._stream)
        stream.wait_event(self._done)
        if stream not in self._streams:
            for tensor in self._states.values():
                self.share(tensor, stream)
            self._streams.add(stream)
        self.spare, self._slots = None, {}  # they belong to the old stream
        self._stream = stream
        self.stream = self._raw_stream()

    def share(self, tensor: torch.Tensor, stream: Any) -> None:
        """Freeing the tensor must wait for this stream too."""
        tensor.record_stream(stream)

    def state(self, shape: int | Sequence[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        self.refuse_capture("its first call sets up state, so run it once beforehand")
        with torch.inference_mode(False):
            tensor = torch.zeros(shape, dtype=dtype, device=self.place)
        self._states[id(tensor)] = tensor
        for stream in self._streams:
            self.share(tensor, stream)
        return tensor

    def upload(self, array: np.ndarray) -> torch.Tensor:
        self.refuse_capture("its first call sets up state, so run it once beforehand")
        values = torch.from_numpy(array)
        pinned = self.pinned(array.nbytes).view(values.dtype).view(values.shape)
        pinned.numpy()[...] = array
        return torch.empty_like(values, device=self.place).copy_(pinned, non_blocking=True)

    def prepare(self, struct: Any) -> Launch:
        with signals.deferred():
            from gpubuf_kernels.core.launch_gpu import Launch

            return Launch(struct, self.state, self._raw_stream)

    def run(
        self,
        launch: Launch,
        words: tuple[int, ...],
        arrays: Sequence[Any],
        widths: Sequence[int] = (),
    ) -> None:
        addresses, kept, staged, nbytes = [], [], [], 0
        for array in arrays:
            if array is None:
                addresses.append(0)
            elif type(array) is np.ndarray:
                staged.append((len(addresses), array))
                addresses.append(nbytes)
                nbytes += array.nbytes + ALIGNMENT - 1 & -ALIGNMENT
            else:
                address = array.data_ptr()
                askew = address & 15 and widths and address % gcd(widths[len(addresses)], 16)
                if askew or not array.is_contiguous():
                    kept.append(array := array.clone(memory_format=torch.contiguous_format))
                    address = array.data_ptr()
                addresses.append(address)
        if not staged:
            launch(*words, *addresses)
            return
        # One copy carries them all.
        self.refuse_capture("some of its inputs are on the host, where replays cannot read them")
        slot = self._take_slot(nbytes)
        for index, array in staged:
            array = np.ascontiguousarray(array)
            ctypes.memmove(slot.source + addresses[index], address_of(array), array.nbytes)
            addresses[index] += slot.address
        slot.uploaded.copy_(slot.pinned, True)
        slot.copied.record(self._stream)
        launch(*words, *addresses)
        if nbytes in self._slots:
            self._slots[nbytes].append(slot)

    def _take_slot(self, nbytes: int) -> Slot:
        if slots := self._slots.get(nbytes):
            if slots[0].copied.query():
                return slots.popleft()
            if len(slots) * nbytes >= IN_FLIGHT:
                slots[0].copied.synchronize()
                return slots.popleft()
        elif slots is None and nbytes <= KEPT_SLOT:
            if len(self._slots) == KEPT_SIZES:
                self._slots.clear()
            self._slots[nbytes] = deque()
        return Slot(nbytes, self)
