"""The interface between a sampler and its selector."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from gpubuf._arguments import refuse_unknown
from gpubuf._eager import eager
from gpubuf._store import inputs
from gpubuf._store.device import Array, Launch
from gpubuf._store.draw import Draw, Target
from gpubuf._store.starts import Starts
from gpubuf_kernels.core.structs import RANDOM_BITS
from gpubuf_kernels.plan.plan import RandomNumbers, View


@eager
class Selector:
    """Chooses among the valid starts of one sampler.

    Implement `draw`, and whichever of `setup`, `describe`, `state_dict` and `load_state_dict` you
    need. They may call `uniform`, `random`, `is_valid` and `all_starts`. Ids are int64 tensors on
    `self.device`.

    >>> class Newest(Selector):
    ...     def draw(self, count):
    ...         return self.all_starts().max().repeat(count)
    >>> buffer = Buffer({"x": Field()}, capacity=9)
    >>> buffer.extend({"x": [1, 2, 3, 4]}, env=0)
    >>> Windows(buffer, length=2, select=Newest()).sample(1)["x"].tolist()
    [[3.0, 4.0]]
    """

    outputs: ClassVar[Mapping[str, torch.dtype]] = {}
    """The entries [B] that `describe` adds to each batch."""

    def setup(self) -> None:
        """Called once, when the sampler is made."""

    def draw(self, count: int) -> torch.Tensor:
        """Choose `count` valid starts. At least one exists."""
        raise NotImplementedError(f"{type(self).__name__} must implement draw(count)")

    def describe(self, start_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """A new tensor [B] for each of `outputs`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Copies of all that later draws depend on, random numbers from this class aside."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""

    @property
    def device(self) -> torch.device:
        return self._starts.device.place

    def uniform(self, count: int) -> torch.Tensor:
        """`count` valid starts, each equally likely."""
        with self._current() as starts:
            ids, (draw, target) = starts.device.empty(count), self._uniform
            if count and draw.fill(target, (count, count, 0, 0), [ids]):
                starts.refuse_empty()
            return ids

    def random(self, count: int) -> torch.Tensor:
        """float64 numbers in [0, 1) from the sampler's own random state."""
        with self._current():
            return self._bits(count).double() * 2.0**-RANDOM_BITS

    def is_valid(self, ids: torch.Tensor) -> torch.Tensor:
        """Which ids are valid starts now."""
        with self._current() as starts:
            return starts.tickets(inputs.check_ids("ids", ids, starts.device)) >= 0

    def all_starts(self) -> torch.Tensor:
        """Every valid start. This takes time in proportion to them, and waits for a device."""
        with self._current() as starts:
            return starts.all()

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_unknown(self, name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # The rest serves the sampler and the built-in selectors.

    def _attach(self, starts: Starts, random: torch.Tensor) -> None:
        if "_random" in vars(self):
            raise ValueError(f"this {type(self).__name__} already serves a sampler; make another")
        vars(self).update(_starts=starts, _random=random)
        self._trusted = type(self).draw.__module__.startswith("gpubuf.")
        try:
            self.setup()
        except BaseException:
            del self._starts, self._random
            raise

    _random: torch.Tensor

    @cached_property
    def _starts(self) -> Starts:
        raise RuntimeError(f"pass this {type(self).__name__} to a sampler as select= first")

    @contextmanager
    def _current(self) -> Iterator[Starts]:
        """Hold the lock, with the starts up to date."""
        starts = self._starts
        with starts.device.lock, starts.device:
            self._catch_up()
            yield starts

    def _catch_up(self) -> None:
        self._starts.refresh()

    def _forked(self) -> None:
        """Called in a worker before its first draw."""

    @cached_property
    def _uniform(self) -> tuple[Draw, Target]:
        draw = Draw(self._starts, self._random)
        draw.show("id", View())
        return draw, Target(["id"])

    @cached_property
    def _numbers(self) -> Launch:
        return self._starts.device.prepare(RandomNumbers(self._random))

    def _bits(self, count: int) -> torch.Tensor:
        bits = self._starts.device.empty(count)
        if count:
            self._numbers(count, bits.data_ptr())
        return bits

    def _choose(self, count: int, given: Array | None) -> tuple[Array, Sequence[torch.Tensor]]:
        """The starts, unless they are given, and their `outputs`. The plan checks the starts."""
        starts = self._starts
        if given is not None:
            ids = starts.device.upload(given.copy()) if isinstance(given, np.ndarray) else given
        elif self._trusted:
            ids = self._draw(count)
        else:
            if starts.device.on_host and not starts.any():
                starts.refuse_empty()
            ids = self.draw(count)
            if getattr(ids, "dtype", None) is not torch.int64 or ids.shape != (count,):
                raise TypeError(
                    f"{type(self).__name__}.draw must return an int64 tensor [{count}], not {ids!r}"
                )
            ids = ids.to(self.device)
        if not self.outputs and type(self).describe is Selector.describe:
            return ids, ()
        described = self.describe(ids)
        found = {name: (value.dtype, [*value.shape]) for name, value in described.items()}
        if found != {name: (dtype, [count]) for name, dtype in self.outputs.items()}:
            raise TypeError(
                f"{type(self).__name__}.describe must return a tensor [{count}] for each of its "
                f"outputs, {dict(self.outputs)}, not {found}"
            )
        return ids, [described[name].to(self.device).contiguous() for name in self.outputs]

    def _draw(self, count: int) -> torch.Tensor:
        """`draw`, for a caller that holds the lock and has refreshed the starts."""
        return self.draw(count)

    def _saved_ids(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """The ledger's ids as positions, which fit any buffer that was given the same steps."""
        ledger = self._starts.ledger
        return {
            "positions": (ids - ledger.origin).cpu(),
            "heads": (ledger.head - ledger.origin).cpu(),
        }

    def _loaded_ids(self, state: Mapping[str, Any]) -> torch.Tensor:
        ledger = self._starts.ledger
        heads = state["heads"].to(self.device) + ledger.origin
        if len(heads) != ledger.envs:
            raise ValueError(
                f"the state is for {len(heads)} envs, and the buffer has {ledger.envs}"
            )
        if (heads > ledger.head).any():
            raise ValueError("the state is newer than the buffer; load the buffer saved with it")
        return state["positions"].to(self.device) + ledger.origin


@eager
class KernelSelector(Selector):
    """A selector whose draw is one kernel, of which `_struct` is the struct."""

    def _struct(self) -> Any:
        raise NotImplementedError

    @cached_property
    def _launch(self) -> Launch:
        return self._starts.device.prepare(self._struct())

    def _catch_up(self) -> None:
        super()._catch_up()
        self._follow()

    def _follow(self) -> None:
        """Bring the selector's own state up to date with the starts."""

    def draw(self, count: int) -> torch.Tensor:
        with self._starts.device.lock, self._starts.device:
            self._starts.refresh()
            return self._draw(count)

    def _draw(self, count: int) -> torch.Tensor:
        self._follow()
        ids = self._starts.device.empty(count)
        if count and self._launch(count, ids.data_ptr()):
            self._starts.refuse_empty()
        return ids
