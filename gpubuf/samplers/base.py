"""What all samplers share: choose starts, turn them into ids, gather."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from gpubuf import arguments, inputs
from gpubuf.backend import require
from gpubuf.buffer import Buffer
from gpubuf.columns import Column
from gpubuf.errors import NotReady
from gpubuf.fields import Image
from gpubuf.samplers.batches import Batch, Batches, Output
from gpubuf.samplers.pixels import Pixels
from gpubuf.selectors import Selector
from gpubuf.starts import Starts
from gpubuf_kernels.arrays import Array, to_numpy, to_tensor
from gpubuf_kernels.types import Form, Placement, Rule, Stream

DEFAULT_PIXELS = Pixels()


class Plan(NamedTuple):
    """A batch before it is gathered."""

    ids: dict[str, Array]  # contiguous ids, by the role that their steps play
    values: dict[str, Array]  # outputs that were computed


class Fetch(NamedTuple):
    """An output that is one field at the ids of one role."""

    name: str
    column: Column
    role: str
    form: Form


class Sampler:
    """The base of `Windows`, `Transitions` and `Hindsight`.

    A subclass declares its outputs with `_fetch` and `_compute`, calls `_begin` with the rule for
    its starts, and implements `_plan`.

    Args:
        keys: the fields to deliver. By default, all.
        pixels: the form of every `Image`, or None for frames as they were added.
        stride: keep only the starts whose step number in their env is a multiple of this.
        select: how likely each start is. By default, all are equally likely.
        seed: by default, drawn from torch's global generator and the distributed rank.
    """

    def __init__(
        self,
        buffer: Buffer,
        *,
        keys: Iterable[str] | None = None,
        pixels: Pixels | None = DEFAULT_PIXELS,
        stride: int = 1,
        select: Selector | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"a sampler needs a Buffer, not {type(buffer)}")
        if not isinstance(pixels, Pixels | None):
            raise TypeError(f"pixels must be a Pixels(...) or None, not {pixels!r}")
        if not isinstance(select, Selector | None):
            raise TypeError(f"select must be a Selector instance or None, not {select!r}")
        self.buffer = buffer
        named = arguments.names(
            "keys", buffer.fields if keys is None else keys, [*buffer.fields, "id"]
        )
        self.keys = tuple(key for key in named if key in buffer.fields)
        self.pixels = pixels
        self.stride = arguments.integer("stride", stride, 1)
        self.selector = select
        self.outputs: dict[str, Output] = {}
        self._backend, self._ledger, self._xp = buffer.backend, buffer.ledger, buffer.backend.xp
        self._fetches: list[Fetch] = []
        self._stack = pixels.stack if pixels else 1
        self._stream = Stream(self._backend.state(2))
        self._stream.state[0] = _key(seed)

    def _delivery(self, key: str) -> tuple[Form, Output]:
        """How one step of a field is gathered, and what it becomes."""
        column = self.buffer.storage.columns[key]
        if self.pixels is None or not isinstance(column.field, Image):
            return column.as_added, Output(column.field.dtype, column.field.shape)
        shape = self.pixels.memory_shape(column.shape)
        output = Output(self.pixels.dtype, shape, (), self.pixels.layout == "channels_last")
        return self.pixels.form(column.as_stored), output

    def _fetch(
        self, name: str, key: str, role: str, outer: int = 0, inner: int = 0, padded: bool = False
    ) -> None:
        """Declare a gathered output, with a time axis of `outer` before B or `inner` after it."""
        form, output = self._delivery(key)
        self._compute(name, output, outer, inner)
        form = form._replace(outer=outer or 1, inner=inner or 1, padded=padded)
        self._fetches.append(Fetch(name, self.buffer.storage.columns[key], role, form))

    def _compute(self, name: str, output: Output, outer: int = 0, inner: int = 0) -> None:
        """Declare an output that `_plan` gives."""
        if name in self.outputs:
            raise ValueError(
                f"the field {name!r} is named like an output of {type(self).__name__}; "
                "rename it, or leave it out of keys="
            )
        after = (inner, *output.after) if inner else output.after
        self.outputs[name] = output._replace(before=(outer,) if outer else (), after=after)

    def _history(self, role: str | None = None) -> int:
        """How many earlier steps the stacked frames of a role, or of any, reach back."""
        return max((f.form.stack - 1 for f in self._fetches if role in (None, f.role)), default=0)

    def _begin(self, rule: Rule, window: int, needs: str) -> None:
        """Finish construction. `needs` says what a start takes, for error messages."""
        ledger = self._ledger
        if (rule.back or not rule.crosses) and not ledger.episodic:
            raise ValueError(
                f"{type(self).__name__} needs episodes with these options, so the buffer must "
                "have an 'is_first' or an 'is_last' field"
            )
        self._needs = needs + f", and up to {rule.back} earlier ones of its episode" * bool(
            rule.back
        )
        self._stacked = {fetch.role for fetch in self._fetches if fetch.form.stack > 1}
        with self._backend.guard():
            self._starts = Starts(self.buffer, rule._replace(stride=self.stride), window)
            if self.selector is not None:
                for name, dtype in self.selector.outputs.items():
                    self._compute(name, Output(dtype))
                self.selector.attach(self._starts, self._stream)
        self._batches = Batches(self._backend, self.outputs)
        self._found_after = -1  # the ledger's `clears` when a start was last seen
        # Only a range of raw steps cannot run out of starts again; the host can afford to look.
        compressed = bool(self.buffer.storage.compressed)
        self._looks = self._backend.on_host and (self._starts.queue is not None or compressed)

    def _plan(self, starts: Array) -> Plan:
        raise NotImplementedError

    def ready(self) -> bool:
        """Whether `sample` has something to draw. Waits for a device."""
        with self._backend.guard():
            self._backend.refuse_capture("sample once beforehand, and call ready() outside")
            self._starts.refresh()
            found = self._starts.any()
            self._found_after = self._ledger.clears if found else -1
            return found

    def require_ready(self) -> None:
        """Raise `NotReady` if there is nothing to draw. On a device, only until a start is seen."""
        if (self._looks or self._found_after != self._ledger.clears) and not self.ready():
            steps = to_numpy(self._ledger.head - self._ledger.oldest) // self._ledger.envs
            raise NotReady(
                f"nothing to draw yet: a start needs {self._needs}, and the fullest env holds "
                f"{steps.max()} steps. Check ready() before sample()."
            )

    def sample(self, batch_size: int, *, out: Batch | None = None) -> Batch:
        """Draw `batch_size` rows. `out` is an earlier batch of that size to refill."""
        if type(batch_size) is not int or batch_size < 1:
            batch_size = arguments.integer("batch_size", batch_size, 1)
        arrays = {} if out is None else self._batches.borrow(out, batch_size)
        self.fill(arrays, batch_size, None)
        return self._batches.finish(arrays) if out is None else out

    def fill(self, arrays: dict[str, Array], count: int, place: Placement | None) -> None:
        """Draw rows into their place in `arrays`, allocating the arrays that are missing."""
        with self._backend.guard():
            self.require_ready()
            self._gather(self._draw(count), arrays, count, place)

    def _draw(self, count: int) -> Plan:
        self._starts.refresh()
        if self.selector is None:
            return self._plan(self._starts.uniform(self._stream, count))
        return self._described(self.selector.choose(count))

    def _described(self, starts: Array) -> Plan:
        plan = self._plan(starts)
        if self.selector is not None:
            plan.values.update(self.selector.outputs_for(starts))
        return plan

    def at(self, start_ids: Any, *, out: Batch | None = None) -> Batch:
        """The batch for starts [B] that the caller chose. Each must be one that could be drawn."""
        given = inputs.check_ids("start_ids", start_ids, self._backend)
        if given.ndim != 1 or not len(given):
            raise ValueError(f"start_ids must have the shape [B], not {list(given.shape)}")
        arrays = {} if out is None else self._batches.borrow(out, len(given))
        with self._backend.guard():
            starts = self._xp.copy(self._backend.upload({"start_ids": given})["start_ids"])
            self._starts.refresh()
            valid = self._starts.contains(starts)
            require(
                to_numpy(valid) if isinstance(given, np.ndarray) else valid,
                f"start_ids must be live, valid starts of this sampler; each needs {self._needs}",
            )
            self._gather(self._described(starts), arrays, len(starts), None)
        return self._batches.finish(arrays) if out is None else out

    def _gather(
        self, plan: Plan, arrays: dict[str, Array], count: int, place: Placement | None
    ) -> None:
        stacks = {role: self._stack_ids(plan.ids[role]) for role in self._stacked}
        reads = []
        for name, column, role, form in self._fetches:
            if name not in arrays:
                arrays[name] = self._batches.allocate(name, count)
            ids = stacks[role] if form.stack > 1 else plan.ids[role]
            reads.append(column.read(ids, arrays[name], form))
        if reads:
            self._backend.kernels.gather(reads, place)
        for name, values in plan.values.items():
            self._batches.put(arrays, name, values, count, place)

    def _stack_ids(self, ids: Array) -> Array:
        """`[..., stack]`: each step's newest frames, the episode's first one repeated."""
        envs = self._ledger.envs
        first = self._xp.minimum(self._ledger.episodes(ids)[0], ids)  # padding stays -1
        behind = self._xp.arange((1 - self._stack) * envs, 1, envs)
        return self._xp.maximum(ids[..., None] + behind, first[..., None])

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """Batches without end."""
        while True:
            yield self.sample(batch_size)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sampler cannot be pickled or copied; keep its state_dict() instead")

    def state_dict(self) -> dict[str, Any]:
        """The random state and the selector's, as CPU tensors and plain values."""
        with self._backend.guard():
            state = {"random": to_tensor(self._stream.state).to("cpu", copy=True)}
            if self.selector is None:
                return state | {"selector": None, "selector_state": {}}
            self._starts.refresh()
            name = type(self.selector).__name__
            return state | {"selector": name, "selector_state": self.selector.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on as the sampler that gave `state` would, over a buffer that holds the same steps."""
        if not isinstance(state, Mapping) or state.keys() != {
            "random",
            "selector",
            "selector_state",
        }:
            raise ValueError("this is not the state_dict of a sampler")
        name = None if self.selector is None else type(self.selector).__name__
        if state["selector"] != name:
            raise ValueError(f"the state is for select={state['selector']}, not select={name}")
        with self._backend.guard():
            if self.selector is not None:
                self._starts.refresh()
                self.selector.load_state_dict(state["selector_state"])
            self._stream.state[:] = self._xp.asarray(state["random"])
            self._stream.pool = ()


def _key(seed: int | None) -> int:
    if seed is None:
        ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if ranked else 0
        entropy = [int(torch.randint(1 << 62, (), device="cpu")), rank]
    else:
        entropy = [arguments.integer("seed", seed, -(1 << 63)) % (1 << 64)]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64).view(np.int64)[0])
