"""Rows of several samplers in one batch."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, combinations, pairwise
from typing import Any, NamedTuple

import torch

from gpubuf import arguments
from gpubuf.errors import NotReady
from gpubuf.samplers.base import Sampler
from gpubuf.samplers.batches import Batch, Batches, Output
from gpubuf_kernels.arrays import Array
from gpubuf_kernels.types import Placement

FILLS = {"weight": 1.0, "mask": True, "relabelled": False, "start_id": -1}
"""What rows get from a source that does not give these outputs."""


class Seating(NamedTuple):
    counts: tuple[int, ...]
    places: list[Placement]
    source: Array  # int64 [B]


class Mix:
    """Each sampler gathers its rows straight into one batch, which gains an int64 "source" [B].

    Args:
        interleave: spread each source's rows evenly, instead of one source after another.
    """

    def __init__(self, *samplers: Sampler, interleave: bool = False) -> None:
        if not samplers or not all(isinstance(sampler, Sampler) for sampler in samplers):
            raise TypeError("Mix takes one or more of Windows, Transitions and Hindsight")
        if len(devices := {str(sampler.buffer.device) for sampler in samplers}) > 1:
            raise ValueError(f"Mix needs its buffers on one device, not on {sorted(devices)}")
        self.samplers = samplers
        self.interleave = bool(interleave)
        self.outputs = _common_outputs(samplers)
        self._missing = [[name for name in self.outputs if name not in s.outputs] for s in samplers]
        self.outputs["source"] = Output(torch.int64)
        self._backend = samplers[0].buffer.backend
        self._batches = Batches(self._backend, self.outputs)
        self._seating: Seating | None = None
        pairs = combinations({sampler.buffer.ledger for sampler in samplers}, 2)
        self._copies = [(a, b) for a, b in pairs if a.origin == b.origin]
        self._check_copies()

    def _check_copies(self) -> None:
        if any(a.grown and b.grown for a, b in self._copies):
            raise ValueError(
                "Mix cannot join copies of one buffer that have both gained steps: they give the "
                "same ids to different steps. Extend a new Buffer with one copy's steps() instead."
            )

    def ready(self, *counts: int) -> bool:
        """Whether every sampler has something to draw, or every one whose count is not 0."""
        counts = self._check(counts) if counts else (1,) * len(self.samplers)
        return all(s.ready() for s, count in zip(self.samplers, counts, strict=True) if count)

    def _check(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        if len(counts) != len(self.samplers):
            raise ValueError(f"Mix needs one count for each of its {len(self.samplers)} samplers")
        return tuple(arguments.integer("each count", count, 0) for count in counts)

    def sample(self, *counts: int, out: Batch | None = None) -> Batch:
        """Draw `counts[i]` rows from sampler i. `out` is an earlier batch to refill."""
        counts = self._check(counts)
        if not (total := sum(counts)):
            raise ValueError("Mix needs at least one row, and every count is 0")
        for index, count in enumerate(counts):
            try:
                if count:  # before any of them uses up random numbers or fresh windows
                    self.samplers[index].require_ready()
            except NotReady as error:
                raise NotReady(f"sampler {index} of the Mix has {error}") from None
        with self._backend.guard():
            seating = self._seat(counts)
            if out is None:
                arrays = {name: self._batches.allocate(name, total) for name in self.outputs}
            else:
                arrays = self._batches.borrow(out, total)
            arrays["source"][:] = seating.source
        # One buffer's guard at a time, so that mixes in other orders cannot deadlock.
        for sampler, count, place, missing in zip(
            self.samplers, counts, seating.places, self._missing, strict=True
        ):
            if count:
                sampler.fill(arrays, count, place)
                for name in missing:
                    constant = self._backend.xp.full(FILLS[name], self.outputs[name].dtype)
                    self._batches.put(arrays, name, constant, count, place)
        if self._copies:
            self._check_copies()
        return self._batches.finish(arrays) if out is None else out

    def _seat(self, counts: tuple[int, ...]) -> Seating:
        # A graph must own what it reads, so it gets a seating of its own.
        capturing = self._backend.capturing
        if self._seating is not None and self._seating.counts == counts and not capturing:
            return self._seating
        xp, total = self._backend.xp, sum(counts)
        source = xp.concatenate([xp.zeros(count) + index for index, count in enumerate(counts)])
        offsets = list(accumulate(counts, initial=0))
        places = [Placement(total, offset) for offset in offsets[:-1]]
        if self.interleave:
            centres = [(xp.cast(xp.arange(n), torch.float64) + 0.5) / max(n, 1) for n in counts]
            order = xp.argsort(xp.concatenate(centres))
            source, rows = source[order], xp.argsort(order)
            spans = pairwise(offsets)
            places = [Placement(total, 0, xp.copy(rows[start:stop])) for start, stop in spans]
        seating = Seating(counts, places, source)
        if not capturing:
            self._seating = seating
        return seating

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


def _common_outputs(samplers: tuple[Sampler, ...]) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    for index, sampler in enumerate(samplers):
        for name, output in sampler.outputs.items():
            if outputs.setdefault(name, output) != output:
                raise ValueError(
                    f"Mix cannot join {name!r}: sampler {index} gives {output.describe()}, and an "
                    f"earlier one {outputs[name].describe()}"
                )
    for index, sampler in enumerate(samplers):
        if lacking := [name for name in outputs if name not in sampler.outputs | FILLS]:
            raise ValueError(
                f"Mix needs the same keys from all, and sampler {index} lacks {lacking}"
            )
    if "source" in outputs:
        raise ValueError("the field 'source' is named like an output of Mix; rename it")
    return outputs
