"""The wrapper as users call it."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf._store import inputs
from gpubuf.buffer import Buffer
from gpubuf.fields import squeezed
from gpubuf.gym import layers
from gpubuf.gym.episode_writer import EpisodeWriter
from gpubuf.gym.finals import finals_in, watches_for
from gpubuf.gym.leaves import RESULTS, Keys, Leaf, check_storable, leaves_of

FIXED = {"env", "envs", "buffer", "mode", "autoreset", "autoreset_mode", "fill"}


@eager
class Recorder(VectorWrapper):
    """Adds each step of a vector env to a buffer, and changes nothing that the env returns.

    A step is stored once its action has been taken. An episode's final observation is a step of its
    own, and `reset` ends the episodes that were under way. So does any exception.

    >>> import gymnasium
    >>> from gpubuf.gym import Recorder, fields_for
    >>> envs = gymnasium.make_vec("Pendulum-v1", num_envs=2)
    >>> envs = Recorder(envs, Buffer(fields_for(envs), capacity=100, num_envs=2))
    >>> _ = envs.reset(seed=0), envs.step(envs.action_space.sample())
    >>> len(envs.buffer)
    2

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
        observations, actions = (_stored(leaves, buffer) for leaves in leaves_of(envs))
        layers.check_lockstep(envs)
        mode, fields, fill = layers.autoreset_mode(envs, autoreset), buffer.fields, fill or {}
        if envs.num_envs != buffer.num_envs:
            raise ValueError(
                f"there are {envs.num_envs} envs, and the buffer has {buffer.num_envs}"
            )
        if "is_last" not in fields or not observations:
            raise ValueError("the buffer needs an 'is_last' field and an observation")
        further = [name for name in fields if name not in {*observations, *actions, *RESULTS}]
        if given := [name for name in arguments.names("fill", fill, fields) if name not in further]:
            raise ValueError(f"the env gives the fields {given}, so fill= cannot")
        if unfilled := [name for name in further if name not in fill]:
            raise ValueError(f"the env does not give the fields {unfilled}; name them in fill=")
        constants = {name: inputs.constant(name, fill[name], fields[name]) for name in further}

        self.env, self.buffer, self.mode = envs, buffer, mode
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._watches = watches_for(envs, set(observations.values())) if self._same_step else []
        core = layers.layers_of(envs)[-1]
        self._lives = layers.Lives(core, mode) if layers.is_atari(core) else None
        self._resets, self._was_reset = layers.Resets(envs), False
        self._writer = EpisodeWriter(buffer, mode, observations, actions, constants)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED and hasattr(self, "_writer"):
            raise AttributeError(f"a Recorder's {name} cannot be changed; make a new Recorder")
        super().__setattr__(name, value)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        try:
            self._writer.begin(stepping=False)
            result, restarted, spares_others = self._resets(seed, options)
            self._was_reset = True
            self._writer.reset(result[0], restarted, spares_others)
        except BaseException:
            self._writer.recover()
            raise
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        if not self._was_reset:
            raise RuntimeError("call reset() on the Recorder before step()")
        writer = self._writer
        try:
            writer.take(actions)
            writer.begin(stepping=True)
            result = self.env.step(actions)
            finals = self._finals(result[4]) if self._same_step else None
            writer.step(result, finals, self._lives.played_on if self._lives else None)
        except BaseException:
            writer.recover()
            raise
        return result

    def _finals(self, info: Any) -> Any:
        for watch in self._watches:
            if watch.bypassed:
                watch.warn_once()
                return None
        return finals_in(info)


def _stored(leaves: list[Leaf], buffer: Buffer) -> dict[str, Keys]:
    """The paths of the leaves that the buffer has fields for."""
    fields = buffer.fields
    stored = [leaf for leaf in leaves if leaf.name in fields]
    for leaf in stored:
        check_storable(leaf)
        if squeezed(leaf.space.shape) != squeezed(fields[leaf.name].shape):
            raise ValueError(
                f"field {leaf.name!r} is {fields[leaf.name]}, and the env gives {leaf.space}"
            )
    return {leaf.name: leaf.path for leaf in stored}
