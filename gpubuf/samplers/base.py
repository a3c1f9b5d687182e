"""What all samplers share: their options, and the calls that make a batch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf._store import inputs, signals
from gpubuf._store.batches import Batch, Batches
from gpubuf._store.device import Array
from gpubuf._store.draw import Delivery, Draw, Seating, Target
from gpubuf._store.episodes import subset_steps
from gpubuf._store.starts import Remaining, Starts
from gpubuf.buffer import Buffer
from gpubuf.fields import AnyField, Image
from gpubuf.samplers import states
from gpubuf.samplers.offsets import Offsets
from gpubuf.samplers.options import Options
from gpubuf.samplers.pixels import Pixels, delivery_of
from gpubuf.selectors import Selector
from gpubuf_kernels.core.structs import INVALID_START, KEY, NOTHING_TO_DRAW, USED
from gpubuf_kernels.ledger.queue import Rule

PixelForms: TypeAlias = Pixels | Mapping[str, Pixels | None] | None

DEFAULT_PIXELS = Pixels()
ATTEMPTS = 4  # at a draw under which the buffer changes


@eager
class Sampler(Options):
    """The base of `Windows`, `Clips`, `Transitions` and `Hindsight`.

    A subclass calls `_begin` with the rule for its starts, declares its outputs on `_draw`, and
    calls `_finish`.

    Args:
        keys: the fields to deliver. By default, all.
        pixels: the form of every `Image`, or None for frames as they were added. A mapping gives
            one for each field, and those it leaves out get the default.
        stride: keep only the starts whose step number in their env is a multiple of this.
        select: how likely each start is. By default, all are equally likely.
        subset: ids, one in each of the only episodes to draw from.
        seed: by default, drawn from torch's global generator and the distributed rank.
    """

    _ELSEWHERE: ClassVar = {name: f"pixels=Pixels({name}=...)" for name in vars(DEFAULT_PIXELS)}
    _ELSEWHERE["beta"] = "sampler.selector.beta"

    def __init__(
        self,
        buffer: Buffer,
        keys: Iterable[str] | None = None,
        pixels: PixelForms = None,
        stride: int = 1,
        select: Selector | None = None,
        subset: Any = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"the first argument must be a Buffer, not {type(buffer)}")
        if not isinstance(select, Selector | None):
            raise TypeError(f"select must be a Selector instance or None, not {select!r}")
        self.buffer, self.pixels, self.seed = buffer, pixels, seed
        self.selector = self.select = select
        self.stride = arguments.integer("stride", stride, 1)
        fields = buffer.fields
        named = arguments.names("keys", fields if keys is None else keys, [*fields, "id"])
        self.keys = tuple(key for key in named if key in fields)
        self._storage = storage = buffer._storage
        self._device, self._ledger = storage.device, storage.ledger
        with self._device.lock, self._device:
            self._random = self._device.constant([states.key_for(seed), 0, 0])
            self._subset = None
            if subset is not None:
                firsts = self._ledger.episodes(subset_steps(self._storage, subset))[:, 0]
                self._subset = self._device.constant(firsts.unique())
        self._forms = _forms_of(pixels, fields)
        self._deliveries: dict[str, Delivery] = {}
        self._process = None if self._device.inherited else os.getpid()
        self._found_after = -1  # the ledger's `clears` when a start was last seen

    def _delivery(self, key: str) -> Delivery:
        """How one step of a field is gathered, and what it becomes."""
        if key not in self._deliveries:
            ring, form = self._storage.rings[key], self._forms.get(key)
            if form is None or not isinstance(ring.field, Image):
                return Delivery.as_added(ring)
            with self._device.lock, self._device:
                self._deliveries[key] = delivery_of(form, key, ring.field, self._device)
        return self._deliveries[key]

    def _history(self, keys: Iterable[str]) -> int:
        """How many earlier steps the stacked frames of these fields reach back."""
        return max((self._delivery(key).stack - 1 for key in keys), default=0)

    def _reach_back(self, fields: Mapping[str, Offsets]) -> int:
        """The same for fields that are read at offsets."""
        return max((f.behind + self._history([key]) for key, f in fields.items()), default=0)

    def _begin(self, rule: Rule, window: int, needs: str) -> Draw:
        """`needs` says what a start takes, for error messages."""
        if (rule.back or not rule.crosses) and not self._ledger.episodic:
            raise ValueError(
                "these options need episodes, so the buffer must have an 'is_first' or an "
                "'is_last' field"
            )
        needs += f", and up to {rule.back} earlier ones of its episode" * bool(rule.back)
        needs += ", in the subset" * (self._subset is not None)
        rule = rule._replace(stride=self.stride)
        with self._device.lock, self._device:
            self._starts = Starts(self._storage, rule, window, needs, self._subset)
        self._draw = Draw(self._starts, self._random)
        return self._draw

    def _finish(self) -> None:
        if (selector := self.selector) is not None:
            for name, dtype in selector.outputs.items():
                self._draw.passed(name, dtype)
            with self._device.lock, self._device:
                selector._attach(self._starts, self._random)
        self._batches = Batches(self._device, self._draw.outputs)
        self._target = Target(self._draw.outputs)

    def ready(self) -> bool:
        """Whether `sample` has something to draw. Waits for a device."""
        with self._device.lock, self._device:
            self._device.refuse_capture("sample once beforehand, and call ready() outside")
            self._starts.refresh()
            found = self._starts.any()
            self._found_after = self._ledger.clears if found else -1
            return found

    def _require_ready(self) -> None:
        """Raise `NotReady` if there is nothing to draw. On a device, only until a start is seen."""
        if (self._device.on_host or self._found_after != self._ledger.clears) and not self.ready():
            with self._device.lock, self._device:
                self._starts.refuse_empty()

    def sample(self, batch_size: int, *, out: Batch | None = None) -> Batch:
        """Draw `batch_size` rows. `out` is an earlier batch of that size to refill."""
        if type(batch_size) is not int or batch_size < 1:
            batch_size = arguments.integer("batch_size", batch_size, 1)
        if self._found_after != self._ledger.clears:
            self._require_ready()
        tensors = self._batches.tensors(batch_size, out)
        self._fill(self._target, (batch_size, batch_size, 0, 0), tensors)
        return self._batches.finish(tensors, out)

    def at(self, start_ids: Any, *, out: Batch | None = None) -> Batch:
        """The batch for starts [B] that the caller chose. Each must be one that could be drawn.

        >>> buffer = Buffer({"x": Field()}, capacity=9)
        >>> buffer.extend({"x": [1, 2, 3]}, env=0)
        >>> windows = Windows(buffer, length=2)
        >>> windows.at(windows.starts()[-1:])["x"].tolist()
        [[2.0, 3.0]]
        """
        given = inputs.check_ids("start_ids", start_ids, self._device)
        if given.ndim != 1 or not (count := len(given)):
            raise ValueError(f"start_ids must have the shape [B], not {list(given.shape)}")
        tensors = self._batches.tensors(count, out)
        with self._device.lock:
            if isinstance(given, np.ndarray) and not self._device.on_host:
                with self._device:  # the kernel's own check would end the process
                    self._starts.refresh()
                    self._refuse_invalid(given, "start_ids must be")
            self._fill(self._target, (count, count, 0, 0), tensors, given)
        return self._batches.finish(tensors, out)

    def _refuse_invalid(self, starts: Array, subject: str) -> None:
        self._starts.require(
            starts, f"{subject} live, valid starts of this sampler; each needs {self._starts.needs}"
        )

    def _fill(
        self,
        target: Target,
        seating: Seating,
        tensors: list[torch.Tensor],
        given: Array | None = None,
    ) -> None:
        """Draw rows into their seats in a batch."""
        device, ledger, selector = self._device, self._ledger, self.selector
        with device.lock, device:
            if device.inherited:
                self._settle_in()
            for _ in range(ATTEMPTS):
                changes, starts, passed = ledger.changes, given, tensors
                self._starts.refresh()
                if selector is not None:
                    starts, described = selector._choose(seating[0], given)
                    passed = [*tensors, *described]
                fault = self._run(target, seating, passed, starts)
                if ledger.changes == changes:  # the lock keeps threads out, but not handlers
                    return self._explain(fault, starts, given) if fault else None
        raise RuntimeError("the buffer changes during every draw; a callback must not add to it")

    def _run(
        self, target: Target, seating: Seating, tensors: list[torch.Tensor], starts: Array | None
    ) -> int | None:
        return self._draw.fill(target, seating, tensors, starts)

    def _explain(self, fault: int, starts: Any, given: Array | None) -> None:
        if fault == NOTHING_TO_DRAW:
            self._starts.refuse_empty()
        if fault == INVALID_START:
            drawn = f"{type(self.selector).__name__}.draw returned ids that are not"
            self._refuse_invalid(starts, drawn if given is None else "start_ids must be")
        raise ValueError("'terminated' holds NaN or infinity")

    def _settle_in(self) -> None:
        """In a forked process, leave the random numbers that its parent and siblings have."""
        if self._process != os.getpid():
            if self.selector is not None:
                self.selector._forked()
            self._random[KEY] = states.key_for_worker(self._random.tolist())
            self._random[USED] = 0
            self._process = os.getpid()

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """Batches without end."""
        while True:
            yield self.sample(batch_size)

    def starts(self) -> torch.Tensor:
        """The ids of all valid starts, by env and then by age. Waits for a device."""
        with self._device.lock, self._device:
            self._starts.refresh()
            return self._starts.all().to(self._device.target)

    def epoch(self, batch_size: int, *, shuffle: bool = True, drop_last: bool = False) -> "Epoch":
        """Batches that give each start that is valid now, and still is by then, exactly once.

        Unshuffled, the order is by env and then by age. The selector has no say in it. Workers of
        a `DataLoader` each take a share. It waits for a device.

        >>> buffer = Buffer({"x": Field()}, capacity=9)
        >>> buffer.extend({"x": [1, 2, 3]}, env=0)
        >>> [batch["x"].tolist() for batch in Windows(buffer, 1).epoch(2, shuffle=False)]
        [[[1.0], [2.0]], [[3.0]]]
        """
        return Epoch(self, arguments.integer("batch_size", batch_size, 1), shuffle, drop_last)

    def _begin_pass(self, shuffle: bool) -> Remaining:
        with self._device.lock, self._device:
            if self._device.inherited:
                self._settle_in()
            self._starts.refresh()
            ids = self._starts.all()
            if (worker := torch.utils.data.get_worker_info()) is not None:
                ids = ids[worker.id :: worker.num_workers].contiguous()
            if shuffle:
                key, used, _ = self._random.tolist()
                self._random[USED] = used + 1
                order = np.random.default_rng([key % (1 << 64), used]).permutation(len(ids))
                ids = ids[self._device.upload(order)]
            return Remaining(self._starts, ids)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sampler cannot be pickled or copied; keep its state_dict() instead")

    def state_dict(self) -> dict[str, Any]:
        """The random state and the selector's, as CPU tensors and plain values."""
        with self._device.lock, self._device:
            self._starts.refresh()
            return states.state_of(self._starts, self._random, self.selector)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on as the sampler that gave `state` would, over a buffer that holds the same steps."""
        with signals.deferred(), self._device.lock, self._device:
            self._starts.refresh()
            states.restore(state, self._starts, self._random, self.selector)


def _forms_of(pixels: PixelForms, fields: Mapping[str, AnyField]) -> dict[str, Pixels | None]:
    images = [key for key, field in fields.items() if isinstance(field, Image)]
    for form in pixels.values() if isinstance(pixels, Mapping) else [pixels]:
        if not isinstance(form, Pixels | None):
            raise TypeError(
                f"pixels must be a Pixels(...), None, or a mapping to them, not {form!r}"
            )
    if not isinstance(pixels, Mapping):
        if pixels and not images:
            # One config may serve states and frames, so a stack is refused only beside the latter.
            framed = any(f.dtype is torch.uint8 and len(f.shape) == 3 for f in fields.values())
            stacks = framed and pixels.stack > 1
            if stacks or pixels.shift or pixels.crop or pixels.mean or pixels.std:
                raise ValueError(f"{pixels} needs frames, and no field is declared as an Image")
        return dict.fromkeys(images, pixels)
    if unknown := [key for key in pixels if key not in images]:
        raise ValueError(
            f"pixels names {unknown}, and the Image fields are {images}"
            f"{arguments.hint(unknown[0], images)}"
        )
    return {key: pixels.get(key, DEFAULT_PIXELS) for key in images}


@eager
class Epoch:
    """One pass of batches. `len` counts them, unless starts are overwritten meanwhile.

    A loop over a finished epoch begins another pass, as one over a `DataLoader` does.
    """

    def __init__(self, sampler: Sampler, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        self._sampler, self._batch_size, self._shuffle = sampler, batch_size, shuffle
        self._least = batch_size if drop_last else 1
        self._begin()

    def _begin(self) -> None:
        self._remaining, self._finished = self._sampler._begin_pass(self._shuffle), False
        self._process, starts = os.getpid(), len(self._remaining.rest())
        self._length = (starts + self._batch_size - self._least) // self._batch_size

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> "Epoch":
        if self._finished:
            self._begin()
        return self

    def __next__(self) -> Batch:
        sampler = self._sampler
        if sampler._device.inherited and self._process != os.getpid():
            self._begin()  # a worker takes its own share, not a copy of its parent's pass
        with sampler._device.lock, sampler._device:
            sampler._starts.refresh()
            ids = self._remaining.take(self._batch_size)
            if (count := ids.shape[0]) < self._least:
                self._finished = True
                raise StopIteration
            tensors = sampler._batches.tensors(count)
            sampler._fill(sampler._target, (count, count, 0, 0), tensors, ids)
        return sampler._batches.finish(tensors)
