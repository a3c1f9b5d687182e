"""The memory of batches: allocating it, or borrowing it from an earlier batch."""

import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf.backend import Backend
from gpubuf_kernels.arrays import NUMPY_DTYPES, Array, to_tensor
from gpubuf_kernels.types import Placement

Batch = dict[str, torch.Tensor]

RECYCLED_BYTES = 1 << 17  # from here on, malloc tends to hand back pages that must fault in again


class Output(NamedTuple):
    """One entry of a batch, whose memory is contiguous in the shape `[*before, B, *after]`."""

    dtype: torch.dtype
    after: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    channels_last: bool = False  # the tensor shows the last axis as the third last

    def describe(self, rows: int | str = "B") -> str:
        shape = [*self.before, rows, *self.after]
        if self.channels_last:
            shape.insert(-2, shape.pop())
        return f"{self.dtype} [{', '.join(map(str, shape))}]{' channels-last' * self.channels_last}"


class Batches:
    """Makes the arrays that a sampler fills, and the tensors that its caller gets."""

    def __init__(self, backend: Backend, outputs: dict[str, Output]) -> None:
        self.backend = backend
        self.outputs = outputs
        self._permuted = [name for name, output in outputs.items() if output.channels_last]
        self._row_bytes = {
            name: prod(output.before + output.after) * output.dtype.itemsize
            for name, output in outputs.items()
        }
        plain = backend.on_host and all(o.dtype is not torch.bfloat16 for o in outputs.values())
        self._convert: Any = torch.from_numpy if plain else to_tensor  # which spares a call each
        self._spare: dict[str, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=1))

    def allocate(self, name: str, rows: int) -> Array:
        dtype, after, before, _ = self.outputs[name]
        shape = (*before, rows, *after)
        if not self.backend.on_host:
            return self.backend.xp.empty(shape, dtype)
        if (nbytes := rows * self._row_bytes[name]) < RECYCLED_BYTES:
            return np.empty(shape, NUMPY_DTYPES[dtype])
        # Faulting in fresh pages costs more than filling them. So, as torch does on a GPU, reuse
        # the memory of a batch once the last tensor or view of it is gone.
        spare = self._spare[name]
        block = spare.pop() if spare else None
        if block is None or len(block) != nbytes + 64:
            block = np.empty(nbytes + 64, np.uint8)
        aligned = block.data[-block.ctypes.data % 64 :][:nbytes]
        owner = np.frombuffer(aligned, NUMPY_DTYPES[dtype])  # every view keeps this alive
        weakref.finalize(owner, spare.append, block).atexit = False
        return owner.reshape(shape)

    def borrow(self, out: Any, rows: int) -> dict[str, Array]:
        """The arrays under an earlier batch, which must have exactly the form of a new one."""
        if not isinstance(out, Mapping) or out.keys() != self.outputs.keys():
            found = list(out) if isinstance(out, Mapping) else type(out)
            raise ValueError(f"out must be a batch with the keys {list(self.outputs)}, not {found}")
        arrays = {}
        for name, output in self.outputs.items():
            tensor = out[name]
            if output.channels_last and isinstance(tensor, torch.Tensor) and tensor.ndim > 3:
                tensor = tensor.movedim(-3, -1)
            if not (
                isinstance(tensor, torch.Tensor)
                and tensor.shape == (*output.before, rows, *output.after)
                and tensor.dtype == output.dtype
                and tensor.device == self.backend.device
                and tensor.is_contiguous()
                and not tensor.requires_grad
            ):
                raise ValueError(
                    f"out[{name!r}] must be as in an earlier batch of this size: a dense tensor, "
                    f"{output.describe(rows)}, on {self.backend.device}, that needs no gradient"
                )
            arrays[name] = self.backend.xp.asarray(tensor)
        # Autograd must learn that values it may have saved are about to change.
        torch.autograd.graph.increment_version(list(out.values()))
        return arrays

    def put(
        self, arrays: dict[str, Array], name: str, values: Any, rows: int, place: Placement | None
    ) -> None:
        """Deliver computed values, which may become part of the batch."""
        if place is None:
            if name in arrays:
                arrays[name][...] = values
            else:
                arrays[name] = self.backend.xp.contiguous(values)
            return
        arrays[name][(*(slice(None) for _ in self.outputs[name].before), place.select(rows))] = (
            values
        )

    def finish(self, arrays: dict[str, Array]) -> Batch:
        convert = self._convert
        batch = {name: convert(arrays[name]) for name in self.outputs}
        for name in self._permuted:
            batch[name] = batch[name].movedim(-1, -3)
        return batch
