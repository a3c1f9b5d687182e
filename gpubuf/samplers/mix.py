"""Rows of several samplers in one batch."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf._store.batches import Batch, Batches, Output
from gpubuf._store.draw import Seating, Target
from gpubuf.errors import NotReady
from gpubuf.samplers.base import Sampler
from gpubuf.samplers.options import Options, constructor

FILLS = {"weight": 1.0, "mask": True, "relabelled": False, "start_id": -1}
"""What rows get from a source that does not give these outputs."""


class _Seats(NamedTuple):
    """Where each source's rows go."""

    counts: tuple[int, ...]
    sources: list[tuple[Sampler, Target, Seating]]  # those with rows
    table: torch.Tensor | None  # int64 [B], if they are interleaved...
    stream: int  # ...and the stream that it was uploaded on


@eager
class Mix(Options):
    """Each sampler gathers its rows straight into one batch, which gains an int64 "source" [B].

    >>> online, shown = Buffer({"x": Field()}, 1), Buffer({"x": Field()}, 1)
    >>> online.add({"x": [1]}), shown.add({"x": [2]})
    (None, None)
    >>> Mix(Windows(online, 1), Windows(shown, 1)).sample(2, 1)["x"].tolist()
    [[1.0], [1.0], [2.0]]

    Args:
        interleave: spread each source's rows evenly, instead of one source after another.
    """

    @constructor
    def __init__(self, *samplers: Sampler, interleave: bool = False) -> None:
        if not samplers or not all(isinstance(sampler, Sampler) for sampler in samplers):
            raise TypeError(
                "Mix takes one or more of Windows, Clips, Transitions and Hindsight, as in "
                "Mix(*samplers)"
            )
        if len(devices := {str(sampler.buffer.device) for sampler in samplers}) > 1:
            raise ValueError(f"Mix needs its buffers on one device, not on {sorted(devices)}")
        self.samplers = samplers
        self.interleave = bool(interleave)
        outputs = _common_outputs(samplers) | {"source": Output(torch.int64)}
        self._targets = [_target(sampler, index, outputs) for index, sampler in enumerate(samplers)]
        self._device = samplers[0]._device
        self._batches = Batches(self._device, outputs)
        self._seats = _Seats((), [], None, 0)
        self._captured: list[_Seats] = []  # graphs go on reading their tables

    def ready(self, *counts: int) -> bool:
        """Whether every sampler has something to draw, or every one whose count is not 0."""
        counts = self._check(counts) if counts else (1,) * len(self.samplers)
        return all(s.ready() for s, count in zip(self.samplers, counts, strict=True) if count)

    def _check(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        if len(counts) != len(self.samplers):
            raise ValueError(
                f"Mix needs one count for each of its {len(self.samplers)} samplers, as in "
                "sample(*counts)"
            )
        return tuple(arguments.integer("each count", count, 0) for count in counts)

    def sample(self, *counts: int, out: Batch | None = None) -> Batch:
        """Draw `counts[i]` rows from sampler i. `out` is an earlier batch to refill."""
        seats = self._seats
        if self.interleave or counts != seats.counts or not counts:
            seats = self._seat(counts)
        for sampler, _, _ in seats.sources:  # before any of them uses up random numbers or windows
            try:
                sampler._require_ready()
            except NotReady as error:
                index = self.samplers.index(sampler)
                raise NotReady(f"sampler {index} of the Mix has {error}") from None
        tensors = self._batches.tensors(sum(seats.counts), out)
        # One buffer's lock at a time, so that mixes in other orders cannot deadlock.
        for sampler, target, seating in seats.sources:
            sampler._fill(target, seating, tensors)
        return self._batches.finish(tensors, out)

    def _seat(self, counts: tuple[int, ...]) -> _Seats:
        seats, device = self._seats, self._device
        with device.lock, device:
            at_hand = device.capturing or device.stream == seats.stream
            if not (counts and counts == seats.counts and at_hand):
                seats = self._seats = self._new_seats(self._check(counts))
            if device.capturing:
                self._captured.append(seats)
        return seats

    def _new_seats(self, counts: tuple[int, ...]) -> _Seats:
        if not (total := sum(counts)):
            raise ValueError("Mix needs at least one row, and every count is 0")
        table = None
        if self.interleave:
            centres = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
            table = self._device.upload(centres.argsort(kind="stable").argsort())
        sources, offset = [], 0
        for sampler, target, count in zip(self.samplers, self._targets, counts, strict=True):
            if count:
                seats = 0 if table is None else table[offset:].data_ptr()
                sources.append((sampler, target, (count, total, offset, seats)))
            offset += count
        return _Seats(counts, sources, table, self._device.stream)

    def __repr__(self) -> str:
        return f"Mix({', '.join(map(repr, self.samplers))}{', interleave=True' * self.interleave})"

    def batches(self, *counts: int) -> Iterator[Batch]:
        """Batches without end."""
        while True:
            yield self.sample(*counts)

    def state_dict(self) -> dict[str, Any]:
        return {"samplers": [sampler.state_dict() for sampler in self.samplers]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state.get("samplers", ())) != len(self.samplers):
            raise ValueError(
                f"this is not the state_dict of a Mix of {len(self.samplers)} samplers"
            )
        for sampler, part in zip(self.samplers, state["samplers"], strict=True):
            sampler.load_state_dict(part)


def _target(sampler: Sampler, index: int, outputs: Mapping[str, Output]) -> Target:
    device, constants = sampler._device, {}
    with device.lock, device:
        for name in (name for name in outputs if name not in sampler._draw.outputs):
            output, value = outputs[name], index if name == "source" else FILLS[name]
            constants[name] = output, device.constant(np.full(output.after, value), output.dtype)
    return Target(outputs, constants)


def _common_outputs(samplers: tuple[Sampler, ...]) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    for index, sampler in enumerate(samplers):
        for name, output in sampler._draw.outputs.items():
            if outputs.setdefault(name, output) != output:
                raise ValueError(
                    f"Mix cannot join {name!r}: sampler {index} gives {output.describe()}, and an "
                    f"earlier one {outputs[name].describe()}"
                )
    for index, sampler in enumerate(samplers):
        if lacking := sorted(outputs.keys() - sampler._draw.outputs.keys() - FILLS.keys()):
            raise ValueError(
                f"Mix needs the same keys from all, and sampler {index} lacks {lacking}"
            )
    if "source" in outputs:
        raise ValueError("the field 'source' is named like an output of Mix; rename it")
    return outputs
