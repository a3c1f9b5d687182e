"""Where a buffer's state lies and its kernels run. This is the CPU; `cuda` has the GPU."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gpubuf._store import signals
from gpubuf._store.forks import Ownership
from gpubuf_kernels.core import team  # noqa: F401 (it must be loaded before any fork)

Array: TypeAlias = np.ndarray | torch.Tensor
Launch: TypeAlias = Callable[..., int | None]

CPU = torch.device("cpu")
KEPT_SCRATCH = 4 << 20  # bytes
_DATA = object.__basicsize__  # where an ndarray keeps its address, by NumPy's C interface
_word_at = ctypes.c_void_p.from_address


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, which takes eight times as long."""
    return _word_at(id(array) + _DATA).value or 0


class Device(Ownership):
    """State in host memory, worked on by the twins. Each buffer has a device of its own.

    All work on a buffer or its samplers happens inside `with device.lock, device`. The lock comes
    first and on its own, since no signal can come between it and its `with`.
    """

    on_host = True  # whether looking at a value is free
    capturing = False  # whether a CUDA graph is being captured; valid inside the `with`
    uploads = False  # whether batches are made on the host and then copied to `target`
    stream = 0  # the raw stream of the latest call

    def __init__(self, target: torch.device = CPU) -> None:
        super().__init__(on_cpu=target == CPU and self.on_host)
        self.target = target  # where batches arrive
        self.place = CPU  # where state lies
        self.spare: torch.Tensor | None = None  # scratch that no call is using

    def __enter__(self) -> None:
        if self.inherited:
            self.check_read()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self.inherited and kind is None:  # a store on disk may have changed under the call
            self.check_read()

    def refuse_capture(self, reason: str) -> None:
        if self.capturing:
            raise RuntimeError(f"this call cannot be captured in a CUDA graph: {reason}")

    def state(self, shape: int | Sequence[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Zeros that outlive the call."""
        # NumPy asks for huge pages, which random reads need, and gets zeros without writing them.
        nbytes = int(np.prod(shape)) * dtype.itemsize
        with torch.inference_mode(False):
            zeros = torch.from_numpy(np.zeros(max(nbytes, 8), np.uint8))
            return zeros[:nbytes].view(dtype).view(shape)

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """State that starts with these values."""
        values = torch.as_tensor(values, dtype=dtype, device=getattr(values, "device", CPU))
        return self.state(values.shape, dtype).copy_(values)

    def empty(self, count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self.place)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """A host array where state lies. It never waits."""
        return torch.from_numpy(array)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is on a device, where its values cannot be looked at."""
        return not tensor.is_cpu

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Memory for this call alone. Afterwards, pass it to `release`."""
        spare = self.spare
        if spare is None or spare.nbytes < nbytes or self.capturing:  # a graph must own its own
            return self.empty(nbytes, torch.uint8)
        self.spare = None
        return spare

    def release(self, scratch: torch.Tensor) -> None:
        if scratch.nbytes <= KEPT_SCRATCH and not self.capturing:
            self.spare = scratch

    def prepare(self, struct: Any) -> Launch:
        with signals.deferred():
            from gpubuf_kernels.core.launch_twin import Launch  # Numba is slow to import

            return Launch(struct)

    def run(
        self,
        launch: Launch,
        words: tuple[int, ...],
        arrays: Sequence[Any],
        widths: Sequence[int] = (),
    ) -> int | None:
        """Launch with the words, and then the addresses of the arrays, or 0 for None.

        An array's entry in `widths` is its bytes in a row, to which a GPU assumes it is aligned.
        """
        addresses, kept = [], []
        for array in arrays:
            if array is None:
                addresses.append(0)
            elif type(array) is np.ndarray:
                if not array.flags.c_contiguous:
                    kept.append(array := np.ascontiguousarray(array))
                addresses.append(_word_at(id(array) + _DATA).value or 0)
            else:
                if not (array.is_cpu and array.is_contiguous()):
                    kept.append(array := array.cpu().contiguous())
                addresses.append(array.data_ptr())
        return launch(*words, *addresses)


class Uploading(Device):
    """A GPU on which Triton cannot run: the steps stay on the host, and batches are uploaded."""

    uploads = True

    def __init__(self, target: torch.device, runtime: Any) -> None:
        super().__init__(target)
        self._runtime = runtime

    def __enter__(self) -> None:
        super().__enter__()
        self.capturing = self._runtime.is_current_stream_capturing()
        self.refuse_capture("without Triton, the host does the work")
