"""The buffer as users call it: checks each call, then hands it to the storage."""

import os
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf import checkpoint
from gpubuf._eager import eager
from gpubuf._store import choice, episodes, inputs, signals, summary
from gpubuf._store.memory import size_text
from gpubuf._store.steps import StepChecks
from gpubuf._store.storage import Storage
from gpubuf._store.transfer import copied_fields, transfer
from gpubuf.checkpoint.snapshot import from_snapshot, snapshot
from gpubuf.fields import AnyField, Store, check_fields, check_store, portable

DeviceName: TypeAlias = torch.device | str | int | None


@eager
class Buffer:
    """A ring of `capacity // num_envs` steps for each env, each with its own cursor.

    >>> buffer = Buffer({"x": Field()}, capacity=4, num_envs=2)
    >>> for time in range(3):
    ...     buffer.add({"x": [time, 10 + time]})
    >>> buffer.steps(env=1)["x"].tolist()
    [11.0, 12.0]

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
        device: DeviceName = None,
        store: Store = "device",
    ) -> None:
        fields, store = check_fields(fields), check_store(store)
        envs = arguments.integer("num_envs", num_envs, 1)
        if (capacity := arguments.integer("capacity", capacity, 1)) < envs:
            raise ValueError(f"capacity={capacity} is less than one step for each of {envs} envs")
        self._adopt(Storage(fields, envs, capacity, store, choice.device_for(device)))

    def _adopt(self, storage: Storage) -> "Buffer":
        self._storage, self._device, self._fields = storage, storage.device, storage.fields
        self._checks = StepChecks(storage)
        self._table: tuple[int, episodes.Episodes] | None = None  # after so many changes
        return self

    @property
    def fields(self) -> Mapping[str, AnyField]:
        return MappingProxyType(self._fields)

    @property
    def capacity(self) -> int:
        return self._storage.capacity

    @property
    def num_envs(self) -> int:
        return self._storage.ledger.envs

    @property
    def device(self) -> torch.device:
        return self._device.target

    @property
    def store(self) -> Store:
        return self._storage.store

    @property
    def nbytes(self) -> int:
        """Bytes reserved for the steps and their index, in all stores."""
        return self._storage.nbytes

    @property
    def frozen(self) -> bool:
        """While this is true, `add`, `extend` and `clear` raise."""
        return self._device.frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._device.frozen = bool(value) or self._storage.mapped

    @property
    def extra(self) -> Any:
        """The trainer's state that was last saved or loaded with this buffer."""
        return self._storage.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self._storage.extra = value

    def __setattr__(self, name: str, value: Any) -> None:
        arguments.refuse_unknown(self, name)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        with self._device.lock, self._device:
            return int(self._storage.ledger.lengths().sum())

    def add(
        self, step: Mapping[str, Any], *, mask: Any = None, final: Mapping[str, Any] | None = None
    ) -> None:
        """Add one step to each env. Nothing is written unless all of it is valid.

        >>> buffer = Buffer({"x": Field(), "is_last": Field((), torch.bool)}, capacity=9)
        >>> buffer.add({"x": [1], "is_last": [True]}, final={"x": [2]})
        >>> {key: values.tolist() for key, values in buffer.steps().items()}
        {'x': [1.0, 2.0], 'is_last': [False, True]}

        Args:
            step: every field, `[num_envs, ...]`.
            mask: bool `[num_envs]`; only these envs advance.
            final: observations `[num_envs, ...]` of envs that reset in this step. Where `is_last`
                is set they become one more step, zero in its other fields, which takes that flag.
        """
        values = self._checks.step(step)
        if mask is not None:
            mask = self._checks.mask(mask)
        if final is not None:
            final = self._checks.finals(final, values, (self.num_envs,), "num_envs")
        self._storage.append(values, None, None, mask, final)

    def extend(
        self,
        steps: Mapping[str, Any],
        *,
        env: int | Sequence[int] | None = None,
        episode: bool = False,
        final: Mapping[str, Any] | None = None,
    ) -> None:
        """Add L steps to each env, or to some.

        >>> buffer = Buffer({"x": Field(), "is_first": Field((), torch.bool)}, 8, num_envs=2)
        >>> buffer.extend({"x": [1, 2, 3]}, env=1, episode=True)
        >>> buffer.steps(env=1)["is_first"].tolist()
        [True, False, False]

        Args:
            steps: every field: `[L, num_envs, ...]`, or `[L, ...]` for one `env`, or
                `[L, len(env), ...]` for a list of them.
            episode: the steps are one whole episode, whose "is_first" and "is_last" are filled in.
            final: observations shaped like the steps. Wherever `is_last` is set they become one
                more step, as in `add`. With `episode`, they may come without the axis L.
        """
        self._storage.extend(*self._checks.rollout(steps, env, episode, final))

    def end_episode(self, mask: Any = None) -> None:
        """Put a boundary after the newest step of each env, or of those in `mask`.

        That step's "is_last" is set, and so is the next one's "is_first".
        """
        mask = None if mask is None else self._checks.mask(mask)
        if not self._storage.ledger.episodic:
            raise ValueError("end_episode needs a buffer with an 'is_first' or 'is_last' field")
        self._storage.end_episode(mask)

    def update(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Overwrite some fields of stored steps with values `[*ids.shape, ...]`.

        Ids that are not alive in this buffer are passed over. The last of a repeated id wins.

        >>> buffer = Buffer({"x": Field()}, capacity=2)
        >>> buffer.extend({"x": [1, 2]}, env=0)
        >>> ids = buffer.steps(keys=["id"])["id"]
        >>> buffer.add({"x": [3]})  # which overwrites the 1
        >>> buffer.update(ids, {"x": [10, 20]})
        >>> buffer.steps()["x"].tolist()
        [20.0, 3.0]
        """
        ids = inputs.check_ids("ids", ids, self._device)
        checked = self._checks.some(values, tuple(ids.shape), "the shape of ids")
        for name in checked:
            if name in self._storage.shaping:
                raise ValueError(f"field {name!r} cannot be updated: it shapes the episodes")
            if self._storage.rings[name].archive:
                raise ValueError(f"field {name!r} cannot be updated: it is compressed")
        if checked and (count := prod(ids.shape)):
            self._storage.overwrite(ids, count, checked)

    def clear(self) -> None:
        """Drop every step. Step numbers go on, so old ids stay dead."""
        self._storage.clear()

    def steps(self, env: int = 0, keys: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """A copy of one env's live steps `[N, ...]`, oldest first, as they were added.

        `keys` may name "id" as well as fields.
        """
        env, ledger = arguments.integer("env", env, 0, self.num_envs - 1), self._storage.ledger
        with self._device.lock, self._device:
            oldest = int(ledger.oldest[env])
            return self._run(oldest, (int(ledger.head[env]) - oldest) // ledger.envs, keys)

    def _run(self, first: int, length: int, keys: Iterable[str] | None) -> dict[str, torch.Tensor]:
        known = [*self._fields, "id"]
        names = tuple(self._fields) if keys is None else arguments.names("keys", keys, known)
        stored = [name for name in names if name in self._fields]
        ids = torch.arange(length, device=self._device.place) * self.num_envs + first
        found = dict(zip(stored, self._storage.read(stored, ids), strict=True))
        return {
            n: (found[n] if n in found else self._storage.ledger.public(ids)).to(self.device)
            for n in names
        }

    def _episodes(self) -> episodes.Episodes:
        ledger = self._storage.ledger
        if self._table is None or self._table[0] != ledger.changes or not ledger.settled:
            self._table = ledger.changes, episodes.episodes_of(self._storage)
        return self._table[1]

    def episodes(self) -> dict[str, torch.Tensor]:
        """A table of tensors [N], with a row for each episode that has live steps, by env and age.

        "id" is its oldest live step, and "length" counts the live ones. "closed" says whether its
        end is known. With a "reward" field, "return" is the sum of its live rewards.

        >>> buffer = Buffer({"reward": Field(), "is_last": Field((), torch.bool)}, capacity=9)
        >>> buffer.extend({"reward": [1, 2, 0, 5], "is_last": [0, 0, 1, 0]}, env=0)
        >>> table = buffer.episodes()
        >>> table["length"].tolist(), table["return"].tolist(), table["closed"].tolist()
        ([3, 1], [3.0, 5.0], [True, False])
        """
        with self._device.lock, self._device:
            firsts, lengths, closed = found = self._episodes()
            ids = self._storage.ledger.public(firsts)
            table = {"id": ids, "env": firsts % self.num_envs, "length": lengths, "closed": closed}
            if "reward" in self._fields:
                sums = self._as_statistic("reward", episodes.returns_of(self._storage, found))
                table["return"] = sums.flatten() if prod(sums.shape[1:]) == 1 else sums
        return {name: column.to(self.device, copy=True) for name, column in table.items()}

    def episode(self, index: int, keys: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """The steps of that row of `episodes()`, as `steps` gives them. -1 is the last row."""
        with self._device.lock, self._device:
            firsts, lengths, _ = self._episodes()
            index = arguments.integer("index", index, -(1 << 63))
            if not -len(firsts) <= index < len(firsts):
                raise IndexError(f"there is no episode {index}: the buffer holds {len(firsts)}")
            return self._run(int(firsts[index]), int(lengths[index]), keys)

    def _as_statistic(self, key: str, values: torch.Tensor) -> torch.Tensor:
        double = self._fields[key].dtype is torch.float64
        return values.to(self.device, torch.float64 if double else torch.float32)

    def stats(self, key: str, *, subset: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and population standard deviation of a field, each in the field's shape.

        They cover the live steps, or the episodes that `subset` names by an id in each. For actions
        and their results, the zeros that stand beside a final observation are left out.

        >>> buffer = Buffer({"x": Field()}, capacity=9)
        >>> buffer.extend({"x": [1, 5]}, env=0)
        >>> [value.item() for value in buffer.stats("x")], buffer.quantiles("x", [0, 0.25]).tolist()
        ([3.0, 2.0], [1.0, 2.0])
        """
        arguments.choice("key", key, tuple(self._fields))
        with self._device.lock, self._device:
            mean, deviation = episodes.moments(self._storage, key, subset)
        return self._as_statistic(key, mean), self._as_statistic(key, deviation)

    def quantiles(self, key: str, q: Iterable[float], *, subset: Any = None) -> torch.Tensor:
        """`[len(q), *shape]`, interpolated, over the steps that `stats` covers.

        The levels 0 and 1 give the minimum and the maximum.
        """
        arguments.choice("key", key, tuple(self._fields))
        levels = [arguments.real("each q", x, 0, 1) for x in q] if isinstance(q, Iterable) else []
        if not levels:
            raise ValueError(f"q must list one or more levels, such as [0.01, 0.99], not {q!r}")
        with self._device.lock, self._device:
            return self._as_statistic(key, episodes.quantiles(self._storage, key, levels, subset))

    def compression_ratio(self, key: str) -> float:
        """How many times smaller the live frames of an `Image(max_bytes=...)` are than raw ones."""
        compressed = [name for name, ring in self._storage.rings.items() if ring.archive]
        if key not in compressed:
            raise ValueError(f"{key!r} is not among the compressed fields {compressed}")
        with self._device.lock, self._device:
            return summary.compression_ratio(self._storage, key)

    def copy(
        self,
        *,
        capacity: int | None = None,
        fields: Mapping[str, AnyField] | Iterable[str] | None = None,
        fill: Mapping[str, Any] | None = None,
        device: DeviceName = None,
        store: Store | None = None,
    ) -> "Buffer":
        """A new, unfrozen buffer with the newest steps that fit, and their boundaries.

        Its steps have ids of their own. What is not given stays as it is, except that a store on
        disk becomes "host".

        >>> buffer = Buffer({"x": Field()}, capacity=9)
        >>> buffer.extend({"x": [1, 2, 3]}, env=0)
        >>> buffer.copy(capacity=2).steps()["x"].tolist()
        [2.0, 3.0]

        Args:
            fields: the new fields, or the names of those to keep.
            fill: a constant for each field that this buffer lacks.
        """
        fields, constants = copied_fields(self._fields, fields, fill or {}, keep_stores=not store)
        capacity = self.capacity if capacity is None else capacity
        device = self.device if device is None else device
        store = store or portable(self.store)
        copy = Buffer(fields, capacity, num_envs=self.num_envs, device=device, store=store)
        with signals.deferred(), self._storage.paused():
            transfer(copy._storage, [(self._storage, np.arange(self.num_envs))], constants)
            if len(copy) == len(self) and fields.keys() >= self._fields.keys():
                copy._storage.lineage = self._storage.lineage.copy()  # it may replace our saves
        copy.extra = self.extra
        return copy

    def save(
        self, path: str | os.PathLike[str], *, extra: Any = None, overwrite: bool = False
    ) -> None:
        """Write a checkpoint to a folder, atomically. Saving there again writes what changed.

        >>> Buffer({"x": Field()}, capacity=9).save("replay", extra={"update": 900})
        >>> Buffer.load("replay").extra
        {'update': 900}

        Args:
            extra: a nest of state dicts to save with it. By default, the last one given or loaded.
            overwrite: delete another run's checkpoint in that folder, instead of keeping it aside.
        """
        checkpoint.save(self._storage, path, extra, overwrite)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        device: DeviceName = None,
        store: Store | None = None,
        mmap: bool = False,
        verify: bool = True,
    ) -> "Buffer":
        """Open a checkpoint.

        Args:
            mmap: sample it where it lies, frozen.
            verify: with `mmap`, False skips the checksums of mapped chunks, and so reads none.
        """
        return buffer_of(checkpoint.load(path, device, store and check_store(store), mmap, verify))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_snapshot, snapshot(self._storage), {"extra": self.extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.extra = state["extra"]

    def __repr__(self) -> str:
        steps = f"{len(self):,} of {self.capacity:,} steps, {summary.counted(self.num_envs, 'env')}"
        place = f"{size_text(self.nbytes)}, on {self.device}{', frozen' * self.frozen}"
        with self._device.lock, self._device:
            return "\n  ".join([f"Buffer: {steps}, {place}", *summary.contents(self._storage)])


def buffer_of(storage: Storage) -> Buffer:
    return Buffer.__new__(Buffer)._adopt(storage)
