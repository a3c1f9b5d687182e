"""The final observations of envs that reset in the same step, and whether to believe them."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import ObservationWrapper
from gymnasium.vector import VectorObservationWrapper

from gpubuf.gym.layers import comes_from, layers_of, listen
from gpubuf.gym.leaves import Keys
from gpubuf_kernels.dtypes import to_numpy

UNTOUCHED, REBUILT, CHANGED = range(3)
"""What a wrapper did to an array. One that is rebuilt has the same values, at least this time."""

KEEP_OBSERVATIONS = (
    *("gymnasium.core.", "gymnasium.wrappers.common."),
    *("gymnasium.vector.", "gymnasium.wrappers.vector.", "gpubuf."),
)
"""Wrappers from here pass observations on or convert the info alike, observation wrappers aside."""


def finals_in(info: Any) -> Any:
    """None, or a batch of observations, or a list with an observation or None for each env."""
    if isinstance(info, list):  # one for each env
        final = [each.get("final_obs", each.get("final_observation")) for each in info]
    else:
        final = info.get("final_obs" if "final_obs" in info else "final_observation")
        if isinstance(final, np.ndarray) and final.dtype == object:
            final = list(final)
    return None if isinstance(final, list) and all(each is None for each in final) else final


def _arrays(nest: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if hasattr(nest, "items") or isinstance(nest, tuple):
        for key, part in enumerate(nest) if isinstance(nest, tuple) else nest.items():
            yield from _arrays(part, (*path, key))
    elif nest is not None:
        yield path, nest


def _final_arrays(final: Any) -> Iterator[tuple[tuple[int, Keys], Any]]:
    for env, nest in enumerate(final if isinstance(final, list) else [final]):
        yield from (((env, path), array) for path, array in _arrays(nest))


def _on_host(array: Any) -> np.ndarray:
    return to_numpy(array) if isinstance(array, torch.Tensor) else np.asarray(array)


class _Trace:
    """An array on its way into a wrapper. A tensor counts its changes, so it need not be read."""

    def __init__(self, array: Any) -> None:
        self._array = array
        counts = isinstance(array, torch.Tensor) and not array.is_inference()
        self._version = array._version if counts else None
        self._values = None if counts else _on_host(array).copy()

    def fate(self, array: Any) -> int:
        same = array is self._array
        if self._values is None:
            return UNTOUCHED if same and array._version == self._version else CHANGED
        values = _on_host(array)
        floats = values.dtype.kind == self._values.dtype.kind == "f"
        if not np.array_equal(values, self._values, equal_nan=floats):
            return CHANGED
        return UNTOUCHED if same else REBUILT


class Watch:
    """Sees whether a wrapper does as much to final observations as it does to the others.

    Args:
        paths: the parts of its observations that matter, or None for all.
    """

    def __init__(self, wrapper: Any, inner: Any, paths: Collection[Keys] | None) -> None:
        self.bypassed = False  # in the latest step
        self._name, self._paths = type(wrapper).__name__, paths
        self._heard = self._warned = False
        self._traces: tuple[dict[Any, _Trace], dict[Any, _Trace]] | None = None
        # The most that it ever did to each part: a clip leaves most values as they are.
        self._to_observations: Counter[Keys] = Counter()
        self._to_finals: Counter[Keys] = Counter()
        listen(inner, "step", self._note_input)
        listen(wrapper, "step", self._judge_output)

    def _note_input(self, result: Any) -> None:
        self._heard = True
        if (final := finals_in(result[-1])) is not None:
            self._traces = (
                {path: _Trace(array) for path, array in _arrays(result[0])},
                {place: _Trace(array) for place, array in _final_arrays(final)},
            )

    def _judge_output(self, result: Any) -> None:
        heard, traces, final = self._heard, self._traces, finals_in(result[-1])
        self._heard, self._traces = False, None
        # Without traces, the final observations are the wrapper's own work.
        self.bypassed = final is not None and (
            not heard or (traces is not None and self._neglects(result[0], final, *traces))
        )

    def _neglects(
        self, observation: Any, final: Any, observed: dict[Any, _Trace], finals: dict[Any, _Trace]
    ) -> bool:
        for path, array in _arrays(observation):
            if self._paths is None or path in self._paths:
                fate = observed[path].fate(array) if path in observed else CHANGED
                self._to_observations |= {path: fate}  # type: ignore[arg-type]
        for place, array in _final_arrays(final):
            fate = finals[place].fate(array) if place in finals else CHANGED
            self._to_finals |= {place[1]: fate}  # type: ignore[arg-type]
        return not self._to_observations <= self._to_finals

    def warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._name} may change observations without changing info['final_obs'] alike, "
                "so the Recorder leaves those out. Change both in its step(), or wrap each env.",
                stacklevel=4,
            )


def watches_for(envs: Any, stored: Collection[Keys]) -> list[Watch]:
    """One for each wrapper that may change observations."""
    doubtful = [
        (wrapper, inner)
        for wrapper, inner in pairwise(layers_of(envs))
        if isinstance(wrapper, VectorObservationWrapper | ObservationWrapper)
        or not comes_from(wrapper, "step", *KEEP_OBSERVATIONS)
    ]
    # Further in, any part may go into one that is stored.
    return [Watch(*pair, None if depth else stored) for depth, pair in enumerate(doubtful)]
