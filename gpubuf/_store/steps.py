"""Checking the steps that callers add, with their masks, envs and final observations."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._store import inputs
from gpubuf._store.device import Array
from gpubuf._store.storage import Storage
from gpubuf._store.writer import part_of
from gpubuf.fields import BOUNDARY_FLAGS, MEANINGFUL
from gpubuf_kernels.dtypes import NUMPY_DTYPES

Values = dict[str, Array]


class Rollout(NamedTuple):
    """The arguments of `Storage.extend`."""

    values: Values  # [length, envs, ...]
    length: int
    envs: Array | None
    finals: Values


class StepChecks:
    def __init__(self, storage: Storage) -> None:
        self._fields, self._device, self._ledger = storage.fields, storage.device, storage.ledger
        self._expected = [
            (name, (self._ledger.envs, *field.shape), NUMPY_DTYPES[field.dtype], field.dtype)
            for name, field in storage.fields.items()
        ]

    def step(self, step: Any) -> Values:
        """All fields `[num_envs, ...]`, with the least work for values that need no cast."""
        if type(step) is not dict or step.keys() != self._fields.keys():
            step = inputs.by_field(step, self._fields, complete=True)
        values, place = step.copy(), self._device.place
        for name, shape, host_dtype, dtype in self._expected:
            value = values[name]
            if type(value) is np.ndarray:
                if value.dtype is host_dtype and value.shape == shape:
                    continue
            elif type(value) is torch.Tensor and value.dtype is dtype:  # noqa: SIM102
                if value.shape == shape and value.device == place:
                    continue
            values[name] = self._one(name, value, shape[:1], "num_envs")
        return values

    def _one(self, name: str, value: Any, leading: tuple[int, ...], axes: str) -> Array:
        return inputs.check(
            f"field {name!r}", value, self._fields[name], leading, self._device, axes
        )

    def _arrays(self, values: Any, complete: bool = False) -> Values:
        given = inputs.by_field(values, self._fields, complete)
        return {
            name: inputs.as_array(f"field {name!r}", v, self._device) for name, v in given.items()
        }

    def some(self, values: Any, leading: tuple[int, ...], axes: str) -> Values:
        """Any of the fields, each `[*leading, ...]`. `axes` says what those are, for errors."""
        given = inputs.by_field(values, self._fields, complete=False)
        return {name: self._one(name, value, leading, axes) for name, value in given.items()}

    def mask(self, mask: Any) -> Array:
        return inputs.check("mask", mask, inputs.FLAG, (self._ledger.envs,), self._device)

    def finals(self, final: Any, values: Values, leading: tuple[int, ...], axes: str) -> Values:
        """Empty if it is known that no episode ends."""
        if "is_last" not in values:
            raise ValueError("final= needs an 'is_last' field to say which envs have reset")
        finals, last = self.some(final, leading, axes), values["is_last"]
        if not finals or not finals.keys().isdisjoint(MEANINGFUL):
            raise ValueError(f"final= must hold only observations, not {list(finals)}")
        return {} if isinstance(last, np.ndarray) and not np.count_nonzero(last) else finals

    def rollout(self, steps: Any, env: Any, episode: bool, final: Any) -> Rollout:
        envs, lanes = self._envs(env)
        arrays = self._arrays(steps, complete=not episode)
        length = next((len(array) for array in arrays.values() if array.ndim), 1)
        leading = length, *lanes
        axes = "without env=, " * (env is None) + "steps" + " and envs" * len(lanes)
        values, finals = self.some(arrays, leading, axes), {}
        if episode:
            values |= self._episode_flags(values, leading)
            inputs.by_field({k: values[k] for k in values if k in self._fields}, self._fields, True)
        if final is not None:
            final = self._at_each_step(final, leading) if episode else final
            finals = self.finals(final, values, leading, axes)
        if not lanes:
            values, finals = (part_of(part, np.s_[:, None]) for part in (values, finals))
        return Rollout(values, length, envs, finals)

    def _envs(self, env: Any) -> tuple[Array | None, tuple[int, ...]]:
        """The chosen envs' numbers, and the axis that they take in the values."""
        ledger = self._ledger
        if env is None:
            return None, (ledger.envs,)
        if not isinstance(env, Iterable) or getattr(env, "ndim", 1) == 0:
            number = arguments.integer("env", env, 0, ledger.envs - 1)
            return ledger.numbers[number : number + 1], ()
        listed = env.tolist() if hasattr(env, "tolist") else list(env)
        if any(isinstance(number, bool) for number in listed):
            raise TypeError("env takes the envs' numbers, not a mask")
        numbers = [arguments.integer("each env", number, 0, ledger.envs - 1) for number in listed]
        if not numbers or len(set(numbers)) < len(numbers):
            raise ValueError(f"env must list one or more envs, each once, not {numbers}")
        return np.array(numbers, np.int64), (len(numbers),)

    def _episode_flags(self, given: Mapping[str, Array], leading: tuple[int, ...]) -> Values:
        if not self._ledger.episodic or given.keys() & BOUNDARY_FLAGS:
            raise ValueError(
                "episode=True fills 'is_first' or 'is_last': declare one, and give neither"
            )
        flags = {}
        for name, edge in zip(BOUNDARY_FLAGS, (slice(1), slice(-1, None)), strict=True):
            field = self._fields.get(name, inputs.FLAG)
            flag = np.zeros(leading + field.shape, bool)
            flag[edge] = True
            flags[name] = inputs.check(name, flag, field, leading, self._device)
        return flags

    def _at_each_step(self, final: Any, leading: tuple[int, ...]) -> Values:
        """A single final observation becomes a view that has it at every step."""
        arrays = self._arrays(final)
        for name, array in arrays.items():
            if array.shape == leading[1:] + self._fields[name].shape:
                array = self._one(name, array, leading[1:], "envs")
                library: Any = np if isinstance(array, np.ndarray) else torch
                arrays[name] = library.broadcast_to(array, leading + self._fields[name].shape)
        return arrays
