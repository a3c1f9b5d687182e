"""What an env and its wrappers really do, which is not always what they declare."""

from collections import deque
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from gpubuf import _arguments as arguments
from gpubuf._store import inputs
from gpubuf._store.device import Device
from gpubuf_kernels.dtypes import to_numpy

PARTIAL_RESET_OPTIONS = {
    "gymnasium.vector.": ("reset_mask",),
    "ale_py.": ("reset_mask",),
    "envpool.": ("reset_mask",),
    "mani_skill.": ("env_idx",),
    "gymnasium.envs.": (),
    "isaaclab.": (),
}
"""The options that pick the envs to reset, by the package that `reset` is written in."""


def layers_of(envs: Any) -> list[Any]:
    """The wrappers from the outside in, and then the env."""
    layers = [envs]
    while hasattr(inner := getattr(layers[-1], "__dict__", {}).get("env"), "step"):
        layers.append(inner)
    return layers


def comes_from(layer: Any, method: str, *packages: str) -> bool:
    """Whether a method is written in one of these packages, and not overridden."""
    module = getattr(getattr(type(layer), method, None), "__module__", None)
    return f"{module}.".startswith(packages)


def is_atari(layer: Any) -> bool:
    return any(kind.__name__ == "AtariVectorEnv" for kind in type(layer).__mro__)


class _Tapped(NamedTuple):
    method: Callable[..., Any]
    listener: Callable[[Any], None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.method(*args, **kwargs)
        self.listener(result)
        return result


def listen(layer: Any, method: str, listener: Callable[[Any], None]) -> None:
    """From now on, show the listener what a layer's method returns, before any wrapper has it."""
    setattr(layer, method, _Tapped(getattr(layer, method), listener))


def check_lockstep(envs: Any) -> None:
    """Row i of every step must be env i. EnvPool and ale-py can return whichever are ready."""
    core = layers_of(envs)[-1]
    settings = vars(core) if is_atari(core) else getattr(core, "config", None)
    if not isinstance(settings, dict):
        return
    if (batch := settings.get("batch_size")) and batch < settings.get("num_envs", batch):
        raise ValueError(
            f"the env steps only batch_size={batch} of its {settings['num_envs']} envs at a time, "
            "and a Recorder needs all of them in each step; make it without batch_size"
        )
    if (players := settings.get("max_num_players", 1)) > 1:
        raise ValueError(f"a Recorder needs one row for each env, not max_num_players={players}")


def _stated_mode(envs: Any) -> Any:
    # ManiSkill declares same-step resets even where it makes none.
    switches = [getattr(layer, "auto_reset", None) for layer in layers_of(envs)]
    if False in switches or (comes_from(envs, "step", "mani_skill.envs.") and not any(switches)):
        return AutoresetMode.DISABLED
    metadata, core = getattr(envs, "metadata", {}), getattr(envs, "unwrapped", envs)
    # Some envs write their mode into a dict that others share, where it may since have changed.
    stated = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    unchanged = all(comes_from(w, "step", "gymnasium.") for w in layers_of(envs) if w is not core)
    if unchanged or metadata is getattr(core, "metadata", None):
        return getattr(core, "autoreset_mode", stated)
    return stated


def autoreset_mode(envs: Any, given: Any) -> AutoresetMode:
    stated = _stated_mode(envs)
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


def _reset_noting_options(reset: Any, received: deque[Any], /, *args: Any, **kwargs: Any) -> Any:
    received.append(dict(kwargs.get("options") or {}))
    return reset(*args, **kwargs)


class Resets:
    """Resets the envs, and finds out which of them that restarted."""

    def __init__(self, envs: Any) -> None:
        self._envs, core = envs, layers_of(envs)[-1]
        homes = [home for home in PARTIAL_RESET_OPTIONS if comes_from(core, "reset", home)]
        self._understood = PARTIAL_RESET_OPTIONS[homes[0]] if homes else ()
        self._received: deque[dict[str, Any]] = deque(maxlen=8)  # some envs reset themselves too
        if homes:  # wrappers may drop the options, or translate them
            core.reset = partial(_reset_noting_options, core.reset, self._received)

    def __call__(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, np.ndarray, bool]:
        """The result, the envs [n] that restarted, and whether the others surely did not."""
        asked = dict(options or {})  # the env may take the mask away
        self._received.clear()
        result = self._envs.reset(seed=seed, options=options)
        if not self._received:
            return result, self._chosen(asked, ("reset_mask", "env_idx")), False
        chosen = [self._chosen(each, self._understood) for each in self._received]
        return result, reduce(np.union1d, chosen), True

    def _chosen(self, options: dict[str, Any], understood: tuple[str, ...]) -> np.ndarray:
        everyone = np.arange(self._envs.num_envs)
        for key in understood:
            if options.get(key) is not None:
                index = to_numpy(inputs.as_array(key, options[key], Device()))
                is_mask = key == "reset_mask" or index.dtype == bool
                return np.unique(everyone[index.astype(bool if is_mask else np.int64)])
        return everyone


class Lives:
    """With `life_loss_info`, ale-py reports a termination and plays on, unlike any other env."""

    def __init__(self, core: Any, mode: AutoresetMode) -> None:
        self.played_on: np.ndarray | None = None  # the envs [n] that skipped a reset in this step
        self._resets_late = mode is AutoresetMode.NEXT_STEP
        self._began = np.full(core.num_envs, -1)  # the frame at which each game began
        self._ended = np.zeros(core.num_envs, bool)
        listen(core, "reset", self._note_games)
        listen(core, "step", self._note_step)

    def _note_games(self, result: Any) -> None:
        self._began = result[-1]["frame_number"] - result[-1]["episode_frame_number"]

    def _note_step(self, result: Any) -> None:
        began, ended = self._began, self._ended
        self._note_games(result)
        self._ended = result[2] | result[3]
        due = ended if self._resets_late else self._ended
        (played_on,) = (due & (began == self._began)).nonzero()
        self.played_on = played_on if len(played_on) else None
