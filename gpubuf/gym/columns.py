"""An env's values in the form of the buffer's fields, and copies of them that last."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch

from gpubuf._store import inputs
from gpubuf._store.device import Array, Device
from gpubuf.fields import AnyField, squeezed
from gpubuf.gym.leaves import Keys
from gpubuf_kernels.dtypes import NUMPY_DTYPES, to_numpy, to_tensor


class Columns:
    """Takes some fields' values from the places in a nest that `paths` give by name."""

    def __init__(
        self, paths: Mapping[str, Keys], fields: Mapping[str, AnyField], envs: int, device: Device
    ) -> None:
        self._fields, self._envs, self._device = fields, envs, device
        self._paths = list(paths.values())
        self._tensor_place = None if device.on_host else device.place
        self._expected = [
            (name, path, (envs, *fields[name].shape), NUMPY_DTYPES[dtype], dtype)
            for name, path in paths.items()
            for dtype in [fields[name].dtype]
        ]

    def checked(self, nest: Any, rows: int | None = None) -> dict[str, Array]:
        """`[rows, ...]`, by default for all envs. Only values on the buffer's GPU stay tensors."""
        values = {}
        for name, path, shape, host_dtype, dtype in self._expected:
            value = nest
            for key in path:
                value = value[key]
            if type(value) is torch.Tensor:
                ready = value.dtype is dtype and value.device == self._tensor_place
                ready = ready and not value.requires_grad
            else:
                ready = type(value) is np.ndarray and value.dtype is host_dtype
            if not (ready and rows is None and value.shape == shape):
                value = self._converted(name, value, self._envs if rows is None else rows)
            values[name] = value
        return values

    def rows_in(self, nest: Any) -> int:
        return len(reduce(getitem, self._paths[0], nest))

    def share_an_array(self, nest: Any, other: Any) -> bool:
        return any(reduce(getitem, p, nest) is reduce(getitem, p, other) for p in self._paths)

    def _converted(self, name: str, value: Any, rows: int) -> Array:
        label, field, device = f"field {name!r}", self._fields[name], self._device
        array, shape = inputs.as_array(label, value, device), (rows, *field.shape)
        if array.shape != shape and squeezed(array.shape) == squeezed(shape):
            array = array.reshape(shape)
        if name in ("terminated", "truncated") and array.dtype not in (torch.bool, np.bool_):
            array = array != 0
        array = inputs.check(label, array, field, (rows,), device, "envs")
        return to_numpy(array) if device.on_host else array


class Copies:
    """Memory for values that an env may overwrite. It lies where they do, and is used again."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.arrays: dict[str, Array] = {}

    def keep(self, values: Mapping[str, Array]) -> dict[str, Array]:
        arrays, targets, sources = self.arrays, [], []
        for name, value in values.items():
            target: Any = arrays.get(name)
            if type(value) is np.ndarray:
                if type(target) is np.ndarray:
                    target[...] = value
                else:
                    arrays[name] = value.copy()
                continue
            if type(target) is not torch.Tensor:
                target = arrays[name] = self._tensor_like(to_tensor(value))
            targets.append(target)
            sources.append(value)
        if targets:
            torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
        return arrays

    def _tensor_like(self, value: torch.Tensor) -> torch.Tensor:
        with self._device.lock, self._device:
            return self._device.state(value.shape, value.dtype)

    def replace(self, envs: np.ndarray, rows: Mapping[str, Array]) -> None:
        """Overwrite the rows of these envs [n] with `rows` [n, ...]."""
        for name, target in self.arrays.items():
            if isinstance(target, np.ndarray):
                target[envs] = to_numpy(rows[name])
            else:
                _bytes(target)[envs] = _bytes(rows[name]).to(target.device)

    def differ(self, envs: np.ndarray, values: Mapping[str, Array]) -> bool:
        """Whether any of these envs [n] has other bits in `values` [E, ...]."""
        return any(
            not torch.equal(_bytes(kept)[envs].cpu(), _bytes(values[name])[envs].cpu())
            for name, kept in self.arrays.items()
        )


def _bytes(array: Array) -> torch.Tensor:
    """[rows, bytes]: NaN equals itself there, and torch can index it whatever the dtype was."""
    tensor = to_tensor(array.copy()) if isinstance(array, np.ndarray) else array.contiguous()
    return tensor.view(-1).view(torch.uint8).view(len(tensor), -1)
