"""The memory of batches: allocating it, or borrowing it from an earlier batch."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from math import gcd, prod
from operator import call
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf._store.device import Device, address_of

Batch = dict[str, torch.Tensor]

RECYCLED_BYTES = 1 << 18  # from about here on, malloc hands back pages that must fault in again


class Output(NamedTuple):
    """One entry of a batch, whose memory is contiguous in the shape `[*before, B, *after]`."""

    dtype: torch.dtype
    after: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    channels_last: bool = False  # the tensor shows the last axis as the third last

    def layout(self, rows: int) -> tuple[list[int], list[int]]:
        """The tensor's shape and strides."""
        shape = [*self.before, rows, *self.after]
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if self.channels_last:
            shape.insert(-2, shape.pop())
            strides.insert(-2, strides.pop())
        return shape, strides

    def describe(self, rows: int | None = None) -> str:
        shape = [str(size or "B") for size in self.layout(rows or 0)[0]]
        return f"{self.dtype} [{', '.join(shape)}]{' channels-last' * self.channels_last}"


class Batches:
    """Makes the tensors that a gather fills, in the order of `outputs`."""

    def __init__(self, device: Device, outputs: Mapping[str, Output]) -> None:
        self._device, self._outputs = device, outputs
        self._uploads = device.uploads
        pools = [(output, deque[np.ndarray](maxlen=1)) for output in outputs.values()]
        self._makers = lru_cache(16)(lambda rows: [_maker(*pool, rows, device) for pool in pools])

    def tensors(self, rows: int, out: Any = None) -> list[torch.Tensor]:
        """New ones, or those of an earlier batch, which must have exactly the form of new ones."""
        if out is not None:
            self._check(out, rows)
            if not self._uploads:
                tensors = [out[name] for name in self._outputs]
                # Autograd must learn that values it may have saved are about to change.
                torch.autograd.graph.increment_version(tensors)
                return tensors
        return list(map(call, self._makers(rows)))

    def finish(self, tensors: list[torch.Tensor], out: Batch | None = None) -> Batch:
        if self._uploads:
            if out is None:
                tensors = [tensor.to(self._device.target) for tensor in tensors]
            else:
                torch._foreach_copy_([out[name] for name in self._outputs], tensors)
        return dict(zip(self._outputs, tensors, strict=False)) if out is None else out

    def _check(self, out: Any, rows: int) -> None:
        if not isinstance(out, Mapping) or out.keys() != self._outputs.keys():
            found = list(out) if isinstance(out, Mapping) else type(out)
            raise ValueError(
                f"out must be a batch with the keys {list(self._outputs)}, not {found}"
            )
        for name, output in self._outputs.items():
            tensor = out[name]
            if output.channels_last and isinstance(tensor, torch.Tensor) and tensor.ndim > 3:
                tensor = tensor.movedim(-3, -1)
            if not (
                isinstance(tensor, torch.Tensor)
                and tensor.shape == (*output.before, rows, *output.after)
                and tensor.dtype == output.dtype
                and tensor.device == self._device.target
                and tensor.is_contiguous()
                and not tensor.requires_grad
                and not tensor.data_ptr() % gcd(prod(output.after) * output.dtype.itemsize, 16)
            ):
                raise ValueError(
                    f"out[{name!r}] must be as in an earlier batch of this size: a dense, aligned "
                    f"tensor, {output.describe(rows)}, on {self._device.target}, with no gradient"
                )


def _maker(
    output: Output, spare: deque[np.ndarray], rows: int, device: Device
) -> Callable[[], torch.Tensor]:
    shape, strides = output.layout(rows)
    nbytes = prod(shape) * output.dtype.itemsize
    if device.on_host and nbytes >= RECYCLED_BYTES:
        return partial(_recycled, nbytes, spare, output.dtype, shape, strides)
    if output.channels_last:
        return partial(torch.empty_strided, shape, strides, dtype=output.dtype, device=device.place)
    # This is torch's quickest way to allocate. The template takes no memory, and is never read.
    return partial(torch.empty_like, device.empty(1, output.dtype).expand(shape))


def _recycled(
    nbytes: int, spare: deque[np.ndarray], dtype: torch.dtype, shape: list[int], strides: list[int]
) -> torch.Tensor:
    """Faulting in fresh pages costs more than filling them. So, as torch does on a GPU, reuse the
    memory of a batch once the last tensor or view of it is gone."""
    block = spare.pop() if spare else None
    if block is None or len(block) != nbytes + 64:
        block = np.empty(nbytes + 64, np.uint8)
    owner = block[-address_of(block) % 64 :][:nbytes]
    weakref.finalize(owner, spare.append, block).atexit = False
    storage = torch.from_numpy(owner).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
