"""A `replay_buffer_class` for the off-policy algorithms of Stable-Baselines3 (SB3)."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf.buffer import Buffer
from gpubuf.fields import Field, Store, squeezed
from gpubuf.samplers.base import Sampler
from gpubuf_kernels.ledger.queue import Rule
from gpubuf_kernels.plan.plan import View

Observations: TypeAlias = np.ndarray | Mapping[str, np.ndarray]
Arrays: TypeAlias = dict[str, np.ndarray]

# A step holds an observation and what led to it. So a transition is whole as soon as it is added,
# whereas in the usual alignment its next observation would arrive only with the following one.
ACTION, REWARD, DONE = "led_by/action", "led_by/reward", "led_by/done"


class _LedBy(Sampler):
    """Transitions over up to `n_steps` steps of that alignment, with their rewards unsummed."""

    def __init__(self, buffer: Buffer, observed: Iterable[str], n_steps: int) -> None:
        # SB3's buffers draw from NumPy's generator, and leave torch's to the networks.
        super().__init__(buffer, seed=int(np.random.randint(1 << 62, dtype=np.int64)))
        self.n_steps, single = n_steps, n_steps == 1
        draw = self._begin(Rule(2, span=2), 1, "a transition")
        last = View(shift=n_steps, bounded=not single)
        each = View(shift=1, steps=n_steps, bounded=not single, zeros=not single)
        for key in observed:
            draw.fetch(key, key, View())
            draw.fetch(f"next_{key}", key, last)
        draw.fetch(ACTION, ACTION, View(shift=1))
        draw.fetch(DONE, DONE, last)
        draw.fetch(REWARD, REWARD, each, shape=() if single else (n_steps,))
        if not single:
            draw.show("mask", each._replace(mask=True), (n_steps,))
        self._finish()


@eager
class ReplayBuffer(buffers.ReplayBuffer):
    """SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer` over one `Buffer`.

    Each observation is stored once. An episode goes on while `obs` is the last `next_obs`, so an
    env may be reset at any time. SB3's arrays, such as `observations`, do not exist.

    >>> from stable_baselines3 import DQN
    >>> from gpubuf.sb3 import ReplayBuffer
    >>> model = DQN("MlpPolicy", "CartPole-v1", buffer_size=99, replay_buffer_class=ReplayBuffer)
    >>> list(model.learn(8).replay_buffer.sample(5).next_observations.shape)
    [5, 4]

    Args:
        buffer_size: transitions over all envs. Each episode after an env's oldest takes the room
            of one more, for its first observation.
        optimize_memory_usage: changes nothing.
        handle_timeout_termination: False counts a time limit as a termination.
        n_steps: the most rewards to sum. SB3 does not pass on the model's own `n_steps`.
        gamma: the model's discount. It is required if `n_steps` is above 1.
        store: where the steps lie, as for `Buffer`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        store: Store = "device",
    ) -> None:
        self.n_steps = arguments.integer("n_steps", n_steps, 1)
        if gamma is None and n_steps > 1:
            raise ValueError(
                f"n_steps={n_steps} needs the model's gamma in replay_buffer_kwargs too"
            )
        self.gamma = 1.0 if gamma is None else arguments.real("gamma", gamma, 0, 1)
        n_envs = arguments.integer("n_envs", n_envs, 1)
        length = max(arguments.integer("buffer_size", buffer_size, 1) // n_envs, 1)

        parts = _spaces(observation_space)
        observed = {name: _field_for(part) for name, part in parts.items()}
        action_dtype: Any = self._maybe_cast_dtype(action_space.dtype)
        others = {
            ACTION: Field((get_action_dim(action_space),), action_dtype),
            **dict.fromkeys((REWARD, DONE), Field((1,))),
            "is_first": Field((), torch.bool),
        }
        self._buffer = Buffer(
            observed | others,
            (length + 1) * n_envs,
            num_envs=n_envs,
            device=get_device(device),
            store=store,
        )
        # Not the parent's constructor, which allocates its arrays.
        buffers.BaseBuffer.__init__(self, length, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        # With optimize_memory_usage, `learn` marks a reset here. `add` sees resets for itself.
        self.dones = {}  # type: ignore[assignment]

        self._keys = list(observation_space) if isinstance(observation_space, spaces.Dict) else None
        self._forms = {
            name: ((n_envs, *f.shape), parts[name].dtype) for name, f in observed.items()
        }
        self._blank = {
            name: torch.zeros((n_envs, *field.shape), dtype=field.dtype, device="cpu").numpy()
            for name, field in others.items()
        }
        self._newest: list[np.ndarray] | None = None  # each part of the last `next_obs`, as given
        self._ended: np.ndarray | None = None  # bool [n_envs], if it ended any episode
        self._sampler: _LedBy | None = None

    @property
    def buffer(self) -> Buffer:
        """The steps. It cannot be replaced, since `add` relies on its fields and newest step."""
        return self._buffer

    @property
    def device(self) -> torch.device:
        """Where batches arrive. Setting it, as `load_replay_buffer` does, moves the steps."""
        return self._buffer.device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        wanted, now = get_device(device), self._buffer.device
        if wanted.type != now.type or wanted.index not in (None, now.index or 0):
            self._buffer, self._sampler = self._buffer.copy(device=wanted), None

    def add(  # type: ignore[override]
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[Mapping[str, Any]],
    ) -> None:
        """Add one transition for each env. All arguments are `[n_envs, ...]`."""
        given = self._parts("obs", obs)
        newest = [part.copy("K") for part in self._parts("next_obs", next_obs)]
        step = self._observed("next_obs", newest)
        step[ACTION] = self._result(ACTION, action)
        step[REWARD] = self._result(REWARD, reward)
        step[DONE] = terminated = self._result(DONE, done)
        ended = terminated.ravel() != 0 if np.count_nonzero(terminated) else None
        if self.handle_timeout_termination:
            if len(infos) != self.n_envs:
                raise ValueError(f"infos has {len(infos)} entries for {self.n_envs} envs")
            if late := [env for env, info in enumerate(infos) if info.get("TimeLimit.truncated")]:
                ended, step[DONE] = terminated.ravel() != 0, terminated.flatten()
                ended[late], step[DONE][late] = True, 0

        storage, last = self._buffer._storage, self._newest
        before = None
        if last is None or self._ended is not None or not all(map(_identical, given, last)):
            before = self._observed("obs", given)
        self._newest = None  # if a write is interrupted, the next transition must not build on it
        if before is not None:
            starting = self._starting(before, last)
            storage.append(self._blank | before | {"is_first": starting}, mask=starting)
        storage.append(step)
        self._ended, self._newest = ended, newest
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def _parts(self, label: str, obs: Any) -> list[np.ndarray]:
        if self._keys is None:
            return [np.asarray(obs)]
        if not (isinstance(obs, Mapping) and obs.keys() >= {*self._keys}):
            raise ValueError(f"{label} must be a dict with the keys {self._keys}")
        return [np.asarray(obs[key]) for key in self._keys]

    def _observed(self, label: str, parts: Sequence[np.ndarray]) -> Arrays:
        """An observation's parts by field, cast as SB3 casts them."""
        fields = {}
        for (name, (shape, dtype)), part in zip(self._forms.items(), parts, strict=False):
            if part.shape != shape and squeezed(part.shape) != squeezed(shape):
                where = label + name.removeprefix("obs")
                raise ValueError(f"{where} has the shape {part.shape}, but needs {shape}")
            fields[name] = np.ascontiguousarray(part, dtype)
        return fields

    def _result(self, name: str, value: Any) -> np.ndarray:
        """Cast as SB3 casts it."""
        blank = self._blank[name]
        array = np.asarray(value, blank.dtype)
        if array.size != blank.size:
            label = name.removeprefix("led_by/")
            raise ValueError(f"{label} has the shape {array.shape}, but needs {blank.shape}")
        return array

    def _starting(self, obs: Arrays, last: Sequence[np.ndarray] | None) -> np.ndarray:
        """bool `[n_envs]`: the envs in which `obs` begins an episode.

        SB3 does not say when it resets an env, so this compares bytes, which suits NaN as well.
        """
        if last is None:
            return np.ones(self.n_envs, bool)
        starting = np.zeros(self.n_envs, bool) if self._ended is None else self._ended
        for name, newest in self._observed("next_obs", last).items():
            row = f"V{newest.nbytes // self.n_envs}"
            starting = starting | (np.frombuffer(obs[name], row) != np.frombuffer(newest, row))
        return starting

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Observations `[B, ...]`, actions `[B, A]`, and float32 dones and rewards `[B, 1]`.

        With `n_steps` above 1 there are discounts `[B, 1]`. `env` normalizes as it would now.
        """
        if self._sampler is None or self._sampler.n_steps != self.n_steps:
            self._sampler = _LedBy(self._buffer, self._forms, self.n_steps)
        batch = self._sampler.sample(batch_size)
        rewards, discounts = batch[REWARD], None
        if env is not None:
            rewards = _through(env.normalize_reward, rewards)
        if self.n_steps > 1:  # the sum is made here, since VecNormalize clips each reward alone
            weights, powers = _powers(self.gamma, self.n_steps, rewards.device)
            rewards = rewards.mul_(weights).sum(1)
            discounts = powers.take(batch["mask"].sum(1, keepdim=True))
        kind: Any = ReplayBufferSamples if self._keys is None else DictReplayBufferSamples
        obs, next_obs = self._delivered(batch, "", env), self._delivered(batch, "next_", env)
        return kind(obs, batch[ACTION], next_obs, batch[DONE], rewards, discounts)

    def _delivered(self, batch: dict[str, torch.Tensor], prefix: str, env: Any) -> Any:
        """The observations whose fields have this prefix, in the form of the space."""
        normalizes = env is not None and env.norm_obs
        if self._keys is None:
            obs = batch[prefix + "obs"]
            return _through(env.normalize_obs, obs) if normalizes else obs
        parts = {key: batch[f"{prefix}obs/{key}"] for key in self._keys}
        if not normalizes:
            return parts
        arrays = env.normalize_obs({key: parts[key].cpu().numpy() for key in env.norm_obs_keys})
        return parts | {key: self.to_torch(array, copy=False) for key, array in arrays.items()}

    def reset(self) -> None:
        """Drop every transition."""
        self._newest = None
        self._buffer.clear()
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        """Without the sampler: as in SB3, the seed of the run that loads it decides the draws."""
        return vars(self) | {"_sampler": None}


def _spaces(space: spaces.Space) -> dict[str, Any]:
    """The observation's spaces, by field."""
    if not isinstance(space, spaces.Dict):
        return {"obs": space}
    if nested := [key for key, part in space.items() if isinstance(part, spaces.Dict)]:
        raise ValueError(f"the observation space nests a Dict at {nested}; SB3 needs a flat one")
    return {f"obs/{key}": part for key, part in space.items()}


def _field_for(space: Any) -> Field:
    """Never an `Image`: SB3's policies take frames as bytes, and scale them themselves."""
    return Field(get_obs_shape(space), space.dtype)  # type: ignore[arg-type]


def _identical(one: np.ndarray, other: np.ndarray) -> bool:
    """In the order of memory, since frames come as transposed views."""
    alike = one.strides == other.strides and one.dtype == other.dtype
    return alike and one.ravel("K").tobytes() == other.ravel("K").tobytes()


def _through(function: Any, values: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(function(values.cpu().numpy())).to(values.device)


@lru_cache(8)
def _powers(gamma: float, count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """`gamma ** i`: below `count` as `[count, 1]`, and up to it as `[count + 1]`."""
    powers = torch.tensor([gamma**i for i in range(count + 1)], dtype=torch.float32, device=device)
    return powers[:-1, None], powers
