"""Run the whole CUDA code path without a GPU.

After `install()`, CPU tensors stand for device tensors and NumPy arrays for host data. Kernels run
on whichever Triton driver is active: the interpreter, or an emulator of compiled kernels.
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch

from gpubuf._store import choice, signals
from gpubuf._store.cuda import Cuda
from gpubuf._store.device import CPU, Launch

_real_device_for = choice.device_for


class Event:
    """Launches have finished when they return, so there is never anything to wait for."""

    def record(self, stream: Any) -> None:
        pass

    def query(self) -> bool:
        return True


class Stream(int):
    def wait_event(self, event: Event) -> None:
        pass


class Runtime:
    """What gpubuf uses of `torch.cuda`. Set `stream` and `capturing` to play a caller's part."""

    Event = Event
    stream = Stream(0)
    capturing = False

    def current_device(self) -> int:
        return 0

    def current_stream(self, device: Any = None) -> Stream:
        return self.stream

    def is_current_stream_capturing(self) -> bool:
        emulator = sys.modules.get("simgpu.driver")
        return self.capturing or (emulator is not None and emulator._capturing is not None)

    def synchronize(self, device: Any) -> None:
        pass

    def cudart(self) -> Any:
        return SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)


class StandIn(Cuda):
    runtime = Runtime()

    @classmethod
    def raw_stream(cls) -> Any:
        return cls.runtime.current_stream

    def pinned(self, nbytes: int) -> torch.Tensor:
        return self.empty(nbytes, torch.uint8)

    def holds(self, tensor: torch.Tensor) -> bool:
        return True

    def share(self, tensor: torch.Tensor, stream: Any) -> None:
        pass

    def prepare(self, struct: Any) -> Launch:
        """No signal handler runs in the middle of a real kernel, so none may here."""
        import triton

        launch, emulator = super().prepare(struct), sys.modules.get("simgpu.driver")
        if triton.knobs.runtime.interpret:
            return signals.deferred()(lambda *words: launch(*words))
        if emulator is not None and not hasattr(emulator._submit, "__wrapped__"):
            emulator._submit = signals.deferred()(emulator._submit)  # dry launches never get there
        return launch


def install() -> None:
    """Every new `Buffer` takes the CUDA path, whatever device it asks for."""
    choice.device_for = lambda name: choice.gpu_for(CPU, StandIn)


def uninstall() -> None:
    choice.device_for = _real_device_for
