"""A draw: one plan, then one gather. This module only describes them; the kernels do the work."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf._store.batches import Output
from gpubuf._store.device import Array, Launch, address_of
from gpubuf._store.rings import Ring
from gpubuf._store.starts import Starts
from gpubuf_kernels.core.structs import Flag, Numbers, padded
from gpubuf_kernels.dtypes import TORCH_DTYPES
from gpubuf_kernels.move.gather import ADDRESSES, Frames, Gather, Read
from gpubuf_kernels.plan.plan import Goals, Noise, Plan, Sums, View

Seating = tuple[int, int, int, int]
"""The rows to draw, and the gather's TOTAL, OFFSET and SEATS."""


class Delivery(NamedTuple):
    """How one step of a field is gathered, and what it becomes."""

    output: Output
    frames: Frames | None = None
    stack: int = 1
    corners: str | None = None  # "frame" or "row", if crops are drawn

    @classmethod
    def as_added(cls, ring: Ring) -> "Delivery":
        return cls(Output(ring.field.dtype, ring.field.shape), ring.frames(ring.interleaved))


@dataclass
class Target:
    """The batches that a draw fills: its own, or those of a `Mix`. The first fill prepares it."""

    names: Collection[str]
    constants: Mapping[str, tuple[Output, torch.Tensor]] | None = None  # entries besides outputs
    gather: Launch | None = None
    host: Launch | None = None  # reads the rows that the device cannot reach...
    staged: Sequence[int] = ()  # ...which take so many bytes for each row of the batch


class Draw:
    """Declare the outputs, and then `fill` batches.

    Args:
        random: the state that the plan draws from.
        spends: False leaves the state as it is, so that the next plan makes the same choices.
    """

    def __init__(self, starts: Starts, random: torch.Tensor, spends: bool = True) -> None:
        self.starts, self.device, self._random, self._spends = starts, starts.device, random, spends
        self.outputs: dict[str, Output] = {}
        self.goals: Goals | None = None  # their `number`, and that of the sums, follow the starts'
        self.sums: Sums | None = None
        self._row_bytes = 8  # of scratch; the starts come first
        self._reads: list[tuple[str, Read, bool]] = []  # each output's, and whether it is staged
        self._views: dict[tuple[Any, ...], View] = {}
        self._noises: dict[Any, Noise] = {}
        self._passed = 0
        self._plans: dict[tuple[Any, ...], Launch] = {}

    def reserve(self, nbytes: int) -> int:
        """A place in scratch for an array with so many bytes in each row."""
        self._row_bytes += nbytes
        return self._row_bytes - nbytes

    def _place_of(self, view: View) -> int:
        key = id(view.offsets), view._replace(offsets=None)
        if key not in self._views:
            place = self.reserve(view.steps * view.stack * (1 if view.mask else 8))
            self._views[key] = view._replace(place=place)
        return self._views[key].place

    def _declare(self, name: str, output: Output, shape: tuple[int, ...], time_major: bool) -> None:
        if name in self.outputs:
            raise ValueError(
                f"the field {name!r} is named like one of the sampler's own outputs; rename it, or "
                "leave it out of keys="
            )
        axes = {"before": shape} if time_major else {"after": shape + output.after}
        self.outputs[name] = output._replace(**axes)  # type: ignore[arg-type]

    def fetch(
        self,
        name: str,
        key: str,
        view: View,
        delivery: Delivery | None = None,
        shape: tuple[int, ...] = (),
        time_major: bool = False,
        instead: tuple[str, View] | None = None,
    ) -> None:
        """Deliver a field at a view's steps, which take `shape` in the output.

        `instead` is another field and its view, for the rows that the first view skips.
        """
        rings = self.starts.storage.rings
        delivery = delivery or Delivery.as_added(rings[key])
        self._declare(name, delivery.output, shape, time_major)
        frames, count = delivery.frames, view.steps
        if frames is not None and delivery.corners:
            owner, corners = ((key,), 1) if delivery.corners == "row" else (name, count)
            if owner not in self._noises:
                self._noises[owner] = Noise(len(self._noises), corners, self.reserve(8 * corners))
            frames = frames._replace(corners=self._noises[owner].place, corner_count=corners)
        for source, steps in [(key, view._replace(stack=delivery.stack)), *filter(None, [instead])]:
            ring = rings[source]
            index = self._place_of(steps._replace(ids=ring.archive is not None))
            read = ring.read(index, frames or ring.frames(False))
            read = read._replace(steps=count, stack=delivery.stack, time_major=time_major)
            self._reads.append((name, read, ring.staged))

    def show(
        self, name: str, view: View, shape: tuple[int, ...] = (), time_major: bool = False
    ) -> None:
        """Deliver a view itself: its public ids, or its mask."""
        output = Output(torch.bool if view.mask else torch.int64)
        place = self._place_of(view._replace(public=not view.mask))
        self.computed(name, output, place, shape, time_major)

    def computed(
        self,
        name: str,
        output: Output,
        place: int | None = None,
        shape: tuple[int, ...] = (),
        time_major: bool = False,
    ) -> int:
        """Deliver an array that the plan writes. Returns its place."""
        self._declare(name, output, shape, time_major)
        width = prod(output.after) * output.dtype.itemsize
        place = self.reserve(width) if place is None else place
        read = Read(width, -1, steps=prod(shape), time_major=time_major, packed=1, place=place)
        self._reads.append((name, read, False))
        return place

    def passed(self, name: str, dtype: torch.dtype) -> None:
        """Deliver a tensor [B] that is given to `fill`, after the outputs."""
        self._declare(name, Output(dtype), (), False)
        self._reads.append((name, Read(dtype.itemsize, -1, packed=-2 - self._passed), False))
        self._passed += 1

    def _prepare(self, target: Target) -> Launch:
        names, constants = target.names, target.constants
        words = {name: word for word, name in enumerate(names, ADDRESSES)}
        reads = [
            Read(row.nbytes, words[name], steps=prod(output.before), time_major=True, ring=row)
            for name, (output, row) in (constants or {}).items()
        ]
        staged: list[Read] = []
        for name, read, is_staged in self._reads:
            if read.packed < -1:
                read = read._replace(packed=ADDRESSES + len(names) - 2 - read.packed)
            if is_staged:
                # Only the batch's own bytes cross the bus; the device then converts them as usual.
                plain = read.frames and read.archive and Frames(*read.frames[:3], *read.frames[1:3])
                out = ADDRESSES + len(staged)
                staged.append(read._replace(out=out, frames=plain, time_major=False))
                word = out + len(names) + self._passed
                read = read._replace(ring=None, addresses=None, archive=None, packed=word)
            reads.append(read._replace(out=words[name]))
        host = self.starts.storage.writers[-1].device
        target.host = host.prepare(Gather(tuple(staged))) if staged else None
        target.staged = [read.steps * read.stack * read.width for read in staged]
        target.gather = self.device.prepare(Gather(tuple(reads)))
        return target.gather

    def _plan(self, given: bool, *answers: Array | None) -> Launch:
        """`answers` are Hindsight's scores and ends, whose dtypes the plan is made for."""
        goals, sums, numbers = self.goals, self.sums, int(not given)
        if goals is not None:
            goals = goals._replace(number=numbers)
            numbers += 2 - goals.final
        if sums is not None:
            sums = sums._replace(number=numbers)
            numbers += sums.future >= 0
        if sums is not None and goals is not None:
            scores, ends = (_dtype_of(answer) for answer in answers)
            sums = sums._replace(relabelled=goals.relabelled, scores=Numbers(None, scores))
            sums = sums._replace(ends=None if answers[1] is None else Flag.of(ends))
        views, noises = tuple(self._views.values()), tuple(self._noises.values())
        spent = numbers * self._spends
        plan = Plan(self.starts.queue, self._random, given, views, noises, spent, goals, sums)
        return self.device.prepare(plan)

    def fill(
        self,
        target: Target,
        seating: Seating,
        tensors: Sequence[torch.Tensor],
        starts: Array | None = None,
        answers: Sequence[Array | None] = (),
    ) -> int | None:
        """Plan and gather, from the given starts or uniform ones. Returns a twin's fault.

        `tensors` are the batch's entries, and then those that were declared as `passed`.
        """
        device, gather = self.device, target.gather or self._prepare(target)
        count, total, offset, seats = seating
        key: tuple[Any, ...] = (starts is not None,)
        if answers:
            key += tuple(getattr(answer, "dtype", None) for answer in answers)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(key[0], *answers)
        scratch = device.scratch(padded(count) * self._row_bytes)
        address = scratch.data_ptr()
        if starts is None and not answers:
            fault = plan(count, address)
        else:
            fault = device.run(plan, (count, address), (starts, *answers))
        if fault:
            return fault
        addresses = [tensor.data_ptr() for tensor in tensors]
        if target.host is None:
            gather(count, address, total, offset, seats, *addresses)
        else:
            device.refuse_capture("a store on disk is read by the host")
            index = scratch.cpu()
            rows = [np.empty(count * nbytes, np.uint8) for nbytes in target.staged]
            target.host(count, index.data_ptr(), count, 0, 0, *map(address_of, rows))
            device.run(gather, (count, address, total, offset, seats, *addresses), rows)
        device.release(scratch)
        return None


def _dtype_of(array: Array | None) -> torch.dtype:
    if isinstance(array, np.ndarray):
        return TORCH_DTYPES[array.dtype]
    return torch.bool if array is None else array.dtype
