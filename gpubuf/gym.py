"""Recording Gymnasium vector environments."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf import arguments, inputs
from gpubuf.buffer import Buffer
from gpubuf.fields import AnyField, Field, image_of, observation_name, squeezed
from gpubuf_kernels.dtypes import NUMPY, Array, arrays_of

try:
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
except ImportError as error:
    raise ImportError("gpubuf.gym needs Gymnasium: pip install 'gymnasium>=1.1'") from error

ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
RESULTS: dict[str, AnyField] = {
    "reward": Field(),
    **dict.fromkeys(("terminated", "truncated", "is_first", "is_last"), inputs.FLAG),
}


class Leaf(NamedTuple):
    """One array in a nested space."""

    name: str
    path: tuple[Any, ...]
    space: Any

    def of(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


def _walk(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _walk(part, (*path, key))
    elif isinstance(space, ARRAY_SPACES):
        yield path, space
    else:
        raise TypeError(f"cannot store {space}: a space must be made of arrays of a fixed shape")


def _leaves(envs: Any) -> tuple[list[Leaf], list[Leaf]]:
    """Those of the observation, and those of the action."""
    if not hasattr(envs, "single_observation_space"):
        raise TypeError(f"expected a vector env, such as gymnasium.make_vec(...), not {envs}")

    def named(space: Any, *prefix: str) -> list[Leaf]:
        return [Leaf("/".join(map(str, prefix + path)), path, leaf) for path, leaf in _walk(space)]

    space = envs.single_observation_space
    observations = named(space, "obs") if isinstance(space, ARRAY_SPACES) else named(space)
    observations = [leaf._replace(name=observation_name(leaf.name)) for leaf in observations]
    return observations, named(envs.single_action_space, "action")


def _frame_shape(space: Any) -> tuple[int, ...]:
    """Greyscale frames gain a channel axis, and a stack of one frame loses its axis."""
    shape = space.shape
    return (*shape, 1) if len(shape) == 2 else shape[1:] if shape[:-3] == (1,) else shape


def _is_frame(space: Any) -> bool:
    bytes_ = isinstance(space, spaces.Box) and space.dtype == np.uint8 and (space.high == 255).all()
    large = len(space.shape) != 2 or min(space.shape) >= 32
    return bool(bytes_ and large and len(_frame_shape(space)) == 3)


def fields_for(envs: Any, *, images: Iterable[str] | None = None) -> dict[str, AnyField]:
    """The fields that a `Recorder` fills for a vector env.

    `images` names the observations that are frames. By default they are the uint8 boxes that reach
    255 and have three axes, or two of at least 32.
    """
    observations, actions = _leaves(envs)
    if images is None:
        images = [leaf.name for leaf in observations if _is_frame(leaf.space)]
    frames = arguments.names("images", images, [leaf.name for leaf in observations])
    fields = {
        name: image_of(_frame_shape(space)) if name in frames else Field(space.shape, space.dtype)
        for name, _, space in observations + actions
    }
    return fields | RESULTS


def _autoreset_mode(envs: Any, given: Any) -> AutoresetMode:
    metadata, core = getattr(envs, "metadata", {}), getattr(envs, "unwrapped", envs)
    # Some envs write their mode into a dict that others share, where it may since have changed.
    stated = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    if metadata is getattr(core, "metadata", None):
        stated = getattr(core, "autoreset_mode", stated)
    names = {mode.value.lower(): mode for mode in AutoresetMode}
    spelt = [str(getattr(m, "value", m)).lower().replace("_", "") for m in (stated, given) if m]
    modes = {names[arguments.choice("autoreset", name, names)] for name in spelt}
    if not modes:
        raise ValueError(
            "the env's metadata gives no autoreset_mode; pass autoreset='NextStep', 'SameStep' or "
            "'Disabled' (ManiSkill and Isaac Lab reset in the same step)"
        )
    if len(modes) > 1:
        raise ValueError(f"autoreset={given!r} contradicts the env, whose mode is {stated}")
    return modes.pop()


class Recorder(VectorWrapper):
    """Adds each step of a vector env to a buffer, and changes nothing that the env returns.

    A step is stored once its action has been taken. An episode's final observation is a step of its
    own, and `reset` ends the episodes that were under way.

    Args:
        buffer: has `fields_for(envs)`; it may leave out any of them but "is_last".
        autoreset: the env's `AutoresetMode`, if its metadata does not say.
        fill: a constant for each further field of the buffer.
    """

    def __init__(
        self,
        envs: Any,
        buffer: Buffer,
        autoreset: AutoresetMode | str | None = None,
        *,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(VectorEnv())  # Isaac Lab's batched envs are not VectorEnvs by type
        self.env = envs
        observations, actions = _leaves(envs)
        self.buffer, fields = buffer, buffer.fields
        self.mode = _autoreset_mode(envs, autoreset)
        if envs.num_envs != buffer.num_envs:
            raise ValueError(
                f"there are {envs.num_envs} envs, and the buffer has {buffer.num_envs}"
            )
        self._observations = [leaf for leaf in observations if leaf.name in fields]
        self._actions = [leaf for leaf in actions if leaf.name in fields]
        self._unwanted = RESULTS.keys() - fields.keys()
        self._shapes = {name: (envs.num_envs, *field.shape) for name, field in fields.items()}
        self._constants = {
            name: self._constant(name, (fill or {})[name])
            for name in arguments.names("fill", fill or (), fields)
        }
        given = {leaf.name for leaf in observations + actions} | RESULTS.keys()
        if unfilled := [name for name in fields if name not in given | self._constants.keys()]:
            raise ValueError(f"the env does not give the fields {unfilled}; name them in fill=")
        if "is_last" not in fields or not self._observations:
            raise ValueError("the buffer needs an 'is_last' field and an observation")
        for name, _, space in self._observations + self._actions:
            if squeezed(space.shape) != squeezed(fields[name].shape):
                raise ValueError(f"field {name!r} is {fields[name]}, and the env gives {space}")
        blank = fields.keys() - {leaf.name for leaf in self._observations}
        self._zeros = {name: self._constant(name, np.uint8(0)) for name in blank}
        self._is_ale = type(getattr(envs, "unwrapped", envs)).__name__ == "AtariVectorEnv"
        self._began: Any = -1  # the frame at which each of its games began
        self._seen: dict[str, Array] = {}  # the observations that the next action answers
        self._first: Array = None  # whether they begin an episode
        self._idle: Array = None  # whether they ended one, so that a reset comes next

    def _constant(self, name: str, value: Any) -> Array:
        """A value for every env, kept where the buffer needs it."""
        backend, field = self.buffer.backend, self.buffer.fields[name]
        rows = np.broadcast_to(inputs.as_array(name, value), self._shapes[name]).copy()
        return backend.xp.asarray(
            inputs.check(f"field {name!r}", rows, field, (self.num_envs,), backend)
        )

    def _arrays(self, leaves: list[Leaf], value: Any) -> dict[str, Array]:
        """Copies, since simulators reuse their outputs and may clip actions in place."""
        arrays = {}
        for leaf in leaves:
            array = inputs.as_array(leaf.name, leaf.of(value))
            arrays[leaf.name] = self._shaped(leaf.name, arrays_of(array).copy(array))
        return arrays

    def _shaped(self, name: str, array: Array) -> Array:
        """Axes of size 1 may differ from the field's. Anything else is for `add` to refuse."""
        shape = self._shapes[name]
        if array.shape == shape or squeezed(array.shape) != squeezed(shape):
            return array
        return array.reshape(shape)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        chosen = self._chosen(options or {})  # before the env, which may take the mask away
        observation, info = self.env.reset(seed=seed, options=options)
        self._went_on(info)
        seen = self._arrays(self._observations, observation)
        xp = arrays_of(next(iter(seen.values())))
        chosen = xp.asarray(chosen)
        if not self._seen:
            self.buffer.end_episode()  # it may hold the open episodes of an earlier run
            self._first, self._idle = chosen, ~chosen
        else:
            self._close(self._seen, chosen & ~self._first & ~self._idle)
            self._first, self._idle = self._first | chosen, self._idle & ~chosen
            for name, new in seen.items():  # the other envs' rows need not be meaningful
                seen[name] = xp.where(
                    chosen.reshape(-1, *[1] * (new.ndim - 1)), new, self._seen[name]
                )
        self._seen = seen
        return observation, info

    def _chosen(self, options: dict[str, Any]) -> Array:
        """The envs to reset: Gymnasium gives a mask, and ManiSkill indices."""
        index = inputs.as_array("reset_mask", options.get("reset_mask", options.get("env_idx")))
        xp = arrays_of(index)
        chosen = xp.zeros(self.num_envs, torch.bool)
        chosen[slice(None) if index.dtype == object else index] = True
        return chosen

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        if not self._seen:
            raise RuntimeError("call reset() on the Recorder before step(), and after an env fails")
        step = self._seen | self._arrays(self._actions, actions) | self._constants
        before = self._seen
        try:
            result = self.env.step(actions)
            self._record(step, *result)
        except BaseException:
            # The envs may have moved on without their step, so no episode may continue over it.
            self.buffer.end_episode()
            self._first = ~self._idle
            self._seen = {} if self._seen is before else self._seen
            raise
        return result

    def _record(
        self,
        step: dict[str, Array],
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
    ) -> None:
        xp = arrays_of(self._idle)
        terminated = xp.truth(xp.asarray(inputs.as_array("terminated", terminated))).reshape(-1)
        truncated = xp.truth(xp.asarray(inputs.as_array("truncated", truncated))).reshape(-1)
        went_on = self._went_on(info)
        if went_on is not None and self.mode is AutoresetMode.NEXT_STEP:
            self._first, self._idle = self._first | (self._idle & went_on), self._idle & ~went_on
        elif went_on is not None and "final_obs" in info:
            final = info["final_obs"].copy()
            final[went_on] = observation[went_on]
            info = {"final_obs": final}
        before, idle, done = self._seen, self._idle, terminated | truncated
        results = {
            "reward": inputs.as_array("reward", reward),
            "terminated": terminated,
            "truncated": truncated,
            "is_first": self._first,
            "is_last": done,
        }
        for name, value in results.items():
            if name not in self._unwanted:
                step[name] = self._shaped(name, value)

        self._seen = self._arrays(self._observations, observation)
        if self.mode is AutoresetMode.SAME_STEP:
            self._first = done
        elif self.mode is AutoresetMode.NEXT_STEP:
            self._first, self._idle = idle, done & ~idle
        else:
            self._first, self._idle = done & idle, done | idle
        # On the host, looking is free and spares most steps the masks.
        mask = None if xp is NUMPY and not np.count_nonzero(idle) else ~idle
        if xp is NUMPY and not np.count_nonzero(done):
            self.buffer.add(step, mask=mask)
        elif final := self._seen if self.mode is not AutoresetMode.SAME_STEP else self._final(info):
            self.buffer.add(step, mask=mask, final=final)
        else:
            # Without the final observation, a termination gets the last one again, so that `lag`
            # can deliver it. A truncation gets none: nothing may bootstrap from an invented state.
            step["is_last"] = self._shaped("is_last", done & ~terminated)
            self.buffer.add(step, mask=mask)
            self._close(before, terminated)

    def _went_on(self, info: Any) -> np.ndarray | None:
        """For ale-py's vector env, which games are the same as at the last call.

        With `life_loss_info` it reports a termination and does not reset, unlike any other env.
        """
        if not self._is_ale or not isinstance(info, dict):
            return None
        began, self._began = self._began, info["frame_number"] - info["episode_frame_number"]
        return began == self._began

    def _final(self, info: Any) -> dict[str, Array]:
        """The observations from before a reset in the same step, if the env gives them."""
        if isinstance(info, list):  # one for each env
            info = {"final_obs": [each.get("final_obs") for each in info]}
        final = info.get("final_obs", info.get("final_observation"))
        if final is None or (isinstance(final, list) and all(each is None for each in final)):
            return {}
        if not (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)):
            return self._arrays(self._observations, final)
        # Gymnasium lists one observation for each env that ended, and None for the others.
        dense = {name: arrays_of(seen).copy(seen) for name, seen in self._seen.items()}
        for env, observation in enumerate(final):
            for leaf in self._observations if observation is not None else ():
                rows = dense[leaf.name]
                row = arrays_of(rows).asarray(inputs.as_array(leaf.name, leaf.of(observation)))
                rows[env] = row.reshape(rows.shape[1:])
        return dense

    def _close(self, observations: dict[str, Array], mask: Array) -> None:
        """End the masked envs' episodes with these final observations."""
        if isinstance(mask, np.ndarray) and not mask.any():
            return
        self.buffer.add(
            self._zeros | observations | {"is_last": self._shaped("is_last", mask)}, mask=mask
        )
