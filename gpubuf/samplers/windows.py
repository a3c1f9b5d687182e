"""Runs of consecutive steps."""

from collections.abc import Iterable
from typing import Any, Literal

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf.buffer import Buffer
from gpubuf.samplers.base import DEFAULT_PIXELS, PixelForms, Sampler
from gpubuf.samplers.options import constructor
from gpubuf.selectors import Selector
from gpubuf_kernels.ledger.queue import Rule
from gpubuf_kernels.plan.plan import View


@eager
class Windows(Sampler):
    """Windows of `length` consecutive steps of one env: `[B, T, ...]`.

    >>> buffer = Buffer({"x": Field()}, capacity=3)
    >>> buffer.extend({"x": [0, 1, 2, 3, 4]}, env=0)
    >>> Windows(buffer, length=3).sample(2)["x"].tolist()
    [[2.0, 3.0, 4.0], [2.0, 3.0, 4.0]]

    Args:
        episodes: "cross" ignores boundaries, and "within" keeps clear of them. "pad" also starts
            at the later steps of closed episodes, and "whole" only at the first step of those that
            are alive in full; both deliver zeros after the episode's end, and a bool "mask".
        lag: fields delivered one step late, and zero on an episode's first step.
        first_only: fields fetched for the window's first step alone, as `[B, ...]`.
        time_major: deliver `[T, B, ...]`.
        keys, pixels, stride, select, subset, seed: as for every `Sampler`.
    """

    @constructor
    def __init__(
        self,
        buffer: Buffer,
        length: int,
        *,
        episodes: Literal["cross", "within", "pad", "whole"] = "cross",
        lag: Iterable[str] = (),
        first_only: Iterable[str] = (),
        time_major: bool = False,
        keys: Iterable[str] | None = None,
        pixels: PixelForms = DEFAULT_PIXELS,
        stride: int = 1,
        select: Selector | None = None,
        subset: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(buffer, keys, pixels, stride, select, subset, seed)
        self.length = length = arguments.integer("length", length, 1)
        self.episodes = arguments.choice("episodes", episodes, ("cross", "within", "pad", "whole"))
        self.time_major = time_major = bool(time_major)
        self.lag = lag = arguments.names("lag", lag, buffer.fields)
        self.first_only = first_only = arguments.names("first_only", first_only, buffer.fields)
        padded = episodes in ("pad", "whole")
        if length > self._ledger.ring and not padded:
            raise ValueError(
                f"length={length} can never be drawn: each env's ring holds {self._ledger.ring} "
                f"steps (capacity={buffer.capacity}, num_envs={buffer.num_envs})"
            )
        if subset is not None and episodes == "cross":
            raise ValueError(
                'windows that cross episodes would leave the subset; pass episodes="within"'
            )

        rule, needs = {
            "cross": (Rule(length, crosses=True), f"{length} consecutive steps of one env"),
            "within": (Rule(length, span=length), f"{length} consecutive steps of one episode"),
            "pad": (Rule(length), f"{length} steps of one episode, or a closed episode"),
            "whole": (Rule(closed_only=True, firsts_only=True), "a closed episode, alive in full"),
        }[episodes]
        keys = tuple(dict.fromkeys(self.keys + first_only))
        lagged = 1 + self._history(key for key in keys if key in lag) if lag else 0
        draw = self._begin(rule._replace(back=max(self._history(keys), lagged)), length, needs)

        window = View(steps=length, bounded=padded, zeros=padded)
        for key in keys:
            if key in first_only:
                draw.fetch(key, key, View(lag=key in lag), self._delivery(key))
            else:
                view = window._replace(lag=key in lag)
                draw.fetch(key, key, view, self._delivery(key), (length,), time_major)
        draw.show("id", window, (length,), time_major)
        if padded:
            draw.show("mask", window._replace(mask=True), (length,), time_major)
        self._finish()
