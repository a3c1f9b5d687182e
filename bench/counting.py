"""Count the device work of a call: launches, and torch operations that touch memory."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from gpubuf_kernels.core.launch_gpu import Launch


def device_work(call: Callable[[], Any]) -> list[str]:
    """The name of each launch, copy and torch operation. Allocations and views are free."""
    work: list[str] = []
    launching, launch = [], Launch.__call__

    def counted(self: Launch, *words: int) -> None:
        work.append(self.kernel.function.fn.__name__)
        launching.append(True)  # the interpreter's own operations do not count
        try:
            launch(self, *words)
        finally:
            launching.pop()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not (launching or func.is_view or "empty" in func.__name__):
                work.append(func.__name__)
            return func(*args, **kwargs or {})

    with mock.patch.object(Launch, "__call__", counted), Operations():
        call()
    return work
