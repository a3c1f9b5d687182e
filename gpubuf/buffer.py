"""The buffer as users call it: checks each call, then hands it to the storage."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from gpubuf import arguments, backend, inputs
from gpubuf.errors import NotReady
from gpubuf.fields import (
    BOUNDARY_FLAGS,
    MEANINGFUL,
    AnyField,
    Store,
    check_fields,
    check_store,
)
from gpubuf.ledger import last_occurrences
from gpubuf.memory import size_text
from gpubuf.storage import Storage
from gpubuf.summary import contents, counted
from gpubuf_kernels.arrays import NUMPY_DTYPES, Array, arrays_of, to_tensor

BLOCK_BYTES = 32 << 20
"""Long jobs work on this much at a time."""

MASK, FINAL = "(mask)", "(final) "


class Buffer:
    """A ring of `capacity // num_envs` steps for each env, each with its own cursor.

    Args:
        fields: what each step holds, by name.
        capacity: steps over all envs.
        device: where batches arrive. By default CUDA if there is one, else the CPU.
        store: where steps lie: "device", "host", or the Path of an empty folder.
    """

    def __init__(
        self,
        fields: Mapping[str, AnyField],
        capacity: int,
        *,
        num_envs: int = 1,
        device: torch.device | str | int | None = None,
        store: Store = "device",
    ) -> None:
        self._build(fields, capacity, num_envs, device, store)

    def _build(
        self, fields: Any, capacity: int, envs: int, device: Any, store: Store, **restored: Any
    ) -> None:
        self._fields = check_fields(fields)
        envs = arguments.integer("num_envs", envs, 1)
        self._capacity = arguments.integer("capacity", capacity, 1)
        if self._capacity < envs:
            raise ValueError(f"capacity={capacity} is less than one step for each of {envs} envs")
        self.store = check_store(store)
        self.frozen = False
        self.extra: Any = None  # what was saved with a loaded buffer
        self.backend = backend.backend_for(device)
        rows = self._capacity // envs * envs
        with self.backend.guard():
            self.storage = Storage(self._fields, envs, rows, self.store, self.backend, **restored)
        self.ledger = self.storage.ledger
        # Taken before the guard by all that changes steps. A save holds it, and sampling goes on.
        self.writing = threading.RLock()
        self.saves: dict[Path, Any] = {}  # the checkpoints that a later save can build on
        self._expected = [
            (name, (envs, *field.shape), NUMPY_DTYPES[field.dtype], f"field {name!r}")
            for name, field in self._fields.items()
        ]
        self._blanks: dict[str, Array] = {}

    @property
    def fields(self) -> Mapping[str, AnyField]:
        return MappingProxyType(self._fields)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def num_envs(self) -> int:
        return self.ledger.envs

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def nbytes(self) -> int:
        """Bytes reserved for the steps and their index, in all stores."""
        return self.storage.nbytes

    def __len__(self) -> int:
        with self.backend.guard():
            return self.ledger.count()

    def add(
        self, step: Mapping[str, Any], *, mask: Any = None, final: Mapping[str, Any] | None = None
    ) -> None:
        """Add one step to each env. Nothing is written unless all of it is valid.

        Args:
            step: every field, `[num_envs, ...]`.
            mask: bool `[num_envs]`; only these envs advance.
            final: observations `[num_envs, ...]` of envs that reset in this step. Where `is_last`
                is set they become one more step, zero in its other fields, which takes that flag.
        """
        values = self._check_step(step)
        if mask is not None:
            values[MASK] = self._check_mask(mask)
        finals = None if final is None else self._check_final(final, values.get("is_last"))
        with self.writing:
            lockstep = self.storage.lockstep
            if lockstep is not None and mask is None and not finals and not self.frozen:
                with self.backend.lock:
                    if lockstep.write(values, 1):
                        return
            with self.backend.guard():
                self._refuse_if_frozen()
                if finals:
                    self._add_with_final(values, finals)
                else:
                    values = self.backend.upload(values)
                    self.storage.append(values, 1, None, values.pop(MASK, None))

    def _check_step(self, step: Any) -> dict[str, Array]:
        """`_check`, with the least work for the usual values: arrays that need no cast."""
        if type(step) is not dict or step.keys() != self._fields.keys():
            step = inputs.by_field(step, self._fields, complete=True)
        values = step.copy()
        for name, shape, dtype, label in self._expected:
            value = values[name]
            if type(value) is torch.Tensor and value.is_cpu:
                value = values[name] = inputs.as_array(label, value)
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                values[name] = inputs.check(
                    label, value, self._fields[name], shape[:1], self.backend, "num_envs"
                )
        return values

    def _check(self, values: Any, leading: tuple[int, ...], axes: str) -> dict[str, Array]:
        return {
            name: inputs.check(
                f"field {name!r}", value, self._fields[name], leading, self.backend, axes
            )
            for name, value in inputs.by_field(values, self._fields, complete=False).items()
        }

    def _check_mask(self, mask: Any) -> Array:
        checked = inputs.check("mask", mask, inputs.FLAG, (self.num_envs,), self.backend)
        return arrays_of(checked).contiguous(checked)

    def _check_final(self, final: Any, is_last: Array) -> dict[str, Array]:
        if is_last is None:
            raise ValueError("final= needs an 'is_last' field to say which envs have reset")
        finals = self._check(final, (self.num_envs,), "num_envs")
        if not finals or finals.keys() & MEANINGFUL:
            raise ValueError(f"final= must hold only observations, not {list(finals)}")
        if isinstance(is_last, np.ndarray) and not arrays_of(is_last).truth(is_last).any():
            return {}
        return finals

    def _add_with_final(self, values: dict[str, Array], finals: dict[str, Array]) -> None:
        values = self.backend.upload(values | {FINAL + name: finals[name] for name in finals})
        finals = {name: values.pop(FINAL + name) for name in finals}
        mask = values.pop(MASK, None)
        finals["is_last"] = values["is_last"]
        ending = self.backend.xp.truth(values["is_last"]).reshape(-1)
        ending = self.backend.xp.contiguous(ending) if mask is None else ending & mask
        blanks = {name: self._blank(name) for name in self._fields if name not in finals}
        self.storage.append(values | {"is_last": self._blank("is_last")}, 1, None, mask)
        self.storage.append(finals | blanks, 1, None, ending)

    def _blank(self, name: str) -> Array:
        if name not in self._blanks:
            field = self._fields[name]
            self._blanks[name] = self.backend.state((self.num_envs, *field.shape), field.dtype)
        return self._blanks[name]

    def extend(
        self, steps: Mapping[str, Any], *, env: int | None = None, episode: bool = False
    ) -> None:
        """Add L steps: values `[L, num_envs, ...]`, or `[L, ...]` for the one `env`.

        With `episode`, they are one whole episode: "is_first" and "is_last" are filled in.
        """
        ledger = self.ledger
        if env is not None:
            env = arguments.integer("env", env, 0, ledger.envs - 1)
        given = inputs.by_field(steps, self._fields, complete=not episode)
        arrays = {name: inputs.as_array(f"field {name!r}", value) for name, value in given.items()}
        length = next((len(array) for array in arrays.values() if array.ndim), 1)
        leading = (length, ledger.envs) if env is None else (length,)
        if episode:
            arrays = inputs.by_field(
                arrays | self._episode_flags(arrays, leading), self._fields, True
            )
        values = self._check(
            arrays, leading, "without env=, steps and envs" if env is None else "steps"
        )
        step_bytes = sum(field.nbytes for field in self._fields.values())
        if env is None:
            chosen, step_bytes = slice(None), step_bytes * ledger.envs
        else:
            chosen, values = slice(env, env + 1), {k: v[:, None] for k, v in values.items()}
        block = min(ledger.ring, max(1, BLOCK_BYTES // step_bytes))
        with self.writing, self.backend.guard():
            self._refuse_if_frozen()
            if episode:
                ledger.end_episode(None, chosen)
            # The step before the oldest one kept is written too: it may end an episode.
            if skipped := max(0, length - ledger.ring - 1):
                ledger.restart(ledger.head[chosen] + skipped * ledger.envs, chosen)
            for start in range(skipped, length, block):
                part = {name: value[start : start + block] for name, value in values.items()}
                count = min(block, length - start)
                only = env if ledger.envs > 1 else None
                self.storage.append(self.backend.upload(part), count, only, None)
            if episode:
                ledger.end_episode(None, chosen)

    def _episode_flags(
        self, given: Mapping[str, Any], leading: tuple[int, ...]
    ) -> dict[str, Array]:
        if not self.ledger.episodic or given.keys() & BOUNDARY_FLAGS:
            raise ValueError(
                "episode=True fills 'is_first' or 'is_last': declare one, and give neither"
            )
        flags = {}
        for name, edge in zip(BOUNDARY_FLAGS, (slice(1), slice(-1, None)), strict=True):
            if name in self._fields:
                flags[name] = np.zeros(leading + self._fields[name].shape, bool)
                flags[name][edge] = True
        return flags

    def end_episode(self, mask: Any = None) -> None:
        """Put a boundary after the newest step of each env, or of those in `mask`.

        Samplers respect it; the stored flags stay as they were given.
        """
        given = {} if mask is None else {MASK: self._check_mask(mask)}
        if not self.ledger.episodic:
            raise ValueError("end_episode needs a buffer with an 'is_first' or 'is_last' field")
        with self.writing, self.backend.guard():
            self.ledger.end_episode(self.backend.upload(given).get(MASK))

    def update(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Overwrite some fields of stored steps with values `[*ids.shape, ...]`.

        Ids that are not alive in this buffer are passed over. The last of a repeated id wins.
        """
        ids = inputs.check_ids("ids", ids, self.backend)
        checked = self._check(values, tuple(ids.shape), "the shape of ids")
        for name in checked:
            if name in (*BOUNDARY_FLAGS, "terminated"):
                raise ValueError(f"field {name!r} cannot be updated: it shapes the episodes")
            if name in self.storage.compressed:
                raise ValueError(f"field {name!r} cannot be updated: it is compressed")
        if not checked or 0 in ids.shape:
            return
        with self.writing, self.backend.guard():
            checked = self.backend.upload(checked | {MASK: ids})
            ids = self.backend.xp.contiguous(checked.pop(MASK).reshape(-1))
            self.storage.overwrite(checked, ids, self.ledger.alive(ids) & last_occurrences(ids))

    def steps(self, env: int = 0, keys: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """A copy of one env's live steps `[N, ...]`, oldest first, as they were added.

        `keys` may name "id" as well as fields.
        """
        env = arguments.integer("env", env, 0, self.num_envs - 1)
        known = [*self._fields, "id"]
        names = tuple(self._fields) if keys is None else arguments.names("keys", keys, known)
        stored = [name for name in names if name in self._fields]
        with self.backend.guard():
            oldest, head = int(self.ledger.oldest[env]), int(self.ledger.head[env])
            ids = self.backend.xp.arange(0, head - oldest, self.num_envs) + oldest
            arrays = {"id": ids} | dict(zip(stored, self.storage.read(stored, ids), strict=True))
        return {name: to_tensor(arrays[name]) for name in names}

    def stats(self, key: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and population standard deviation of a field over the live steps."""
        field = self._fields[arguments.names("key", key, self._fields)[0]]
        count = 0
        mean = squares = torch.zeros(field.shape, dtype=torch.float64, device=self.device)
        with self.backend.guard():
            for ids in self.ledger.live_ids(max(1, BLOCK_BYTES // 8 // field.nbytes)):
                block = to_tensor(self.storage.read([key], self.backend.xp.asarray(ids))[0])
                # Merging blocks by their means keeps a large offset from cancelling the spread.
                variance, average = torch.var_mean(block.double(), 0, correction=0)
                share, shift = len(ids) / (count + len(ids)), average - mean
                squares = squares + variance * len(ids) + shift.square() * (count * share)
                mean, count = mean + shift * share, count + len(ids)
        if not count:
            raise NotReady(f"stats({key!r}) needs at least one step, and the buffer is empty")
        dtype = torch.float64 if field.dtype is torch.float64 else torch.float32
        return mean.to(dtype), (squares / count).sqrt().to(dtype)

    def compression_ratio(self, key: str) -> float:
        """How many times smaller the live frames of an `Image(max_bytes=...)` are than raw ones."""
        if key not in self.storage.compressed:
            raise ValueError(
                f"{key!r} is not among the compressed fields {[*self.storage.compressed]}"
            )
        with self.backend.guard():
            return self.storage.compressed[key].ratio()

    def clear(self) -> None:
        """Drop every step. Step numbers go on, so old ids stay dead."""
        with self.writing, self.backend.guard():
            self._refuse_if_frozen()
            self.ledger.restart(self.backend.xp.copy(self.ledger.head))
            self.ledger.clears += 1

    def _refuse_if_frozen(self) -> None:
        if self.storage.borrowed:
            raise RuntimeError("a buffer loaded with mmap=True is frozen for good; load it without")
        if self.frozen:
            raise RuntimeError("the buffer is frozen; set buffer.frozen = False to change it")

    # Checkpoints are a layer above this one, so they are imported when called.

    def save(self, path: str | os.PathLike[str], *, extra: Any = None) -> None:
        """Write a checkpoint to a folder, atomically. Saving there again writes what changed.

        `extra` is a nest of state dicts that is saved with it, as the loaded buffer's `extra`.
        By default it is this buffer's.
        """
        from gpubuf import checkpoint

        checkpoint.save(self, path, extra)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        device: torch.device | str | int | None = None,
        store: Store | None = None,
        mmap: bool = False,
    ) -> "Buffer":
        """Open a checkpoint. With `mmap`, it is sampled where it lies, frozen."""
        from gpubuf import checkpoint

        return checkpoint.load(path, device=device, store=store, mmap=mmap)

    def __reduce__(self) -> tuple[Any, ...]:
        from gpubuf import checkpoint

        return checkpoint.from_snapshot, checkpoint.snapshot(self), {"extra": self.extra}

    def __repr__(self) -> str:
        steps = f"{len(self):,} of {self.capacity:,} steps, {counted(self.num_envs, 'env')}"
        place = f"{size_text(self.nbytes)}, on {self.device}{', frozen' * self.frozen}"
        with self.backend.guard():
            return "\n  ".join([f"Buffer: {steps}, {place}", *contents(self.storage, self.store)])
