"""From an env's spaces to a buffer's fields."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from gpubuf import _arguments as arguments
from gpubuf._store.inputs import FLAG
from gpubuf.fields import AnyField, Field, image_of, observation_name

Keys: TypeAlias = tuple[Any, ...]  # that lead to a place in nested dicts and tuples

ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
RESULTS: dict[str, AnyField] = {
    "reward": Field(),
    **dict.fromkeys(("terminated", "truncated", "is_first", "is_last"), FLAG),
}


class Leaf(NamedTuple):
    """A part of a nested space that has no parts itself."""

    name: str
    path: Keys
    space: Any


def _walk(space: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _walk(part, (*path, key))
    else:
        yield path, space


def leaves_of(envs: Any) -> tuple[list[Leaf], list[Leaf]]:
    """Those of the observation, and those of the action."""
    if not hasattr(envs, "single_observation_space"):
        raise TypeError(f"expected a vector env, such as gymnasium.make_vec(...), not {envs}")
    observations = [
        Leaf(observation_name("/".join(map(str, path or ["obs"]))), path, space)
        for path, space in _walk(envs.single_observation_space)
    ]
    actions = [
        Leaf("/".join(map(str, ["action", *path])), path, space)
        for path, space in _walk(envs.single_action_space)
    ]
    counts = Counter(leaf.name for leaf in observations + actions)
    if shared := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"several parts of the env's spaces would be named {shared}; rename them")
    return observations, actions


def check_storable(leaf: Leaf) -> None:
    if not isinstance(leaf.space, ARRAY_SPACES):
        raise TypeError(
            f"cannot store {leaf.name!r}, since {leaf.space} is not an array of a fixed shape; "
            f"leave it out with fields_for(envs, omit=[{leaf.name!r}])"
        )


def _frame_shape(space: Any) -> tuple[int, ...]:
    """Greyscale frames gain a channel axis, and a stack of one frame loses its axis."""
    shape = space.shape
    return (*shape, 1) if len(shape) == 2 else shape[1:] if shape[:-3] == (1,) else shape


def _is_frame(space: Any) -> bool:
    bytes_ = isinstance(space, spaces.Box) and space.dtype == np.uint8 and (space.high == 255).all()
    large = len(space.shape) != 2 or min(space.shape) >= 32
    return bool(bytes_ and large and len(_frame_shape(space)) == 3)


def fields_for(
    envs: Any, *, images: Iterable[str] | None = None, omit: Iterable[str] = ()
) -> dict[str, AnyField]:
    """The fields that a `Recorder` fills for a vector env.

    >>> import gymnasium
    >>> from gpubuf.gym import fields_for
    >>> list(fields_for(gymnasium.make_vec("CartPole-v1")))
    ['obs', 'action', 'reward', 'terminated', 'truncated', 'is_first', 'is_last']

    Args:
        images: the observations that are frames. By default they are the uint8 boxes that reach
            255 and have three axes, or two of at least 32.
        omit: the fields to leave out, such as a `Text` observation.
    """
    observations, actions = leaves_of(envs)
    names = [*(leaf.name for leaf in observations + actions), *RESULTS]
    omitted = arguments.names("omit", omit, names)
    kept = [leaf for leaf in observations + actions if leaf.name not in omitted]
    for leaf in kept:
        check_storable(leaf)
    seen = {name: space for name, _, space in observations if name not in omitted}
    if images is None:
        images = [name for name, space in seen.items() if _is_frame(space)]
    frames = arguments.names("images", images, seen)
    fields = {
        name: image_of(_frame_shape(space)) if name in frames else Field(space.shape, space.dtype)
        for name, _, space in kept
    }
    return fields | {name: field for name, field in RESULTS.items() if name not in omitted}
