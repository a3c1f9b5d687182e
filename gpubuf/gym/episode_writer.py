"""Turning what envs return into episodes, which never continue over a gap."""

import weakref
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from gpubuf._store import inputs
from gpubuf._store.device import Array, Device
from gpubuf._store.writer import part_of
from gpubuf.buffer import Buffer
from gpubuf.gym.columns import Columns, Copies
from gpubuf.gym.leaves import Keys
from gpubuf.gym.pauses import Pauses
from gpubuf_kernels.dtypes import NUMPY_DTYPES, to_numpy, to_tensor

RESULT_PLACES = {"reward": 1, "terminated": 2, "truncated": 3}  # in what `env.step` returns
FLAGS = dict.fromkeys(("terminated", "truncated", "is_last"), inputs.FLAG)
"""Worked on as bools, whatever their fields are."""


class Stage(Enum):
    """How far a call got, which says what is still true if it goes no further."""

    SETTLED = auto()  # the kept observations are the envs' newest, and follow the stored steps
    MOVING = auto()  # they follow the stored steps, but the envs may have left them
    WRITING = auto()  # neither is certain


SETTLED, MOVING, WRITING = Stage


class EpisodeWriter:
    """Call `begin` before the envs move, then `step` or `reset`, and `recover` if that fails.

    Args:
        observations, actions: where each of these fields lies in the env's nests.
        constants: one step's value of each further field.
    """

    def __init__(
        self,
        buffer: Buffer,
        mode: AutoresetMode,
        observations: Mapping[str, Keys],
        actions: Mapping[str, Keys],
        constants: Mapping[str, np.ndarray],
    ) -> None:
        self._arguments = buffer, mode, observations, actions, constants
        fields, envs, device = buffer.fields, buffer.num_envs, buffer._device
        self._buffer, self._storage, self._device = buffer, buffer._storage, device
        self._mode = mode
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._observations = Columns(observations, fields, envs, device)
        self._actions = Columns(actions, fields, envs, device)
        places = {n: (place,) for n, place in RESULT_PLACES.items() if n in fields or n in FLAGS}
        self._results = Columns(places, {**fields, **FLAGS}, envs, device)
        odd = {name: (name,) for name, flag in FLAGS.items() if fields.get(name, flag) != flag}
        self._odd_flags = Columns(odd, fields, envs, device) if odd else None
        self._constants: dict[str, Array] = {
            name: np.repeat(row[None], envs, 0) for name, row in constants.items()
        }
        self._seen, self._taken, self._final = (Copies(device) for _ in range(3))
        self._pauses: Pauses | None = None
        self._stage = SETTLED
        self._blind = True  # whether some envs' newest observations may be unknown
        self._foreign: np.ndarray | None = None  # [E]: whose newest steps are someone else's

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # a copy carries on as after a gap

    def take(self, actions: Any) -> None:
        """Check and copy the next step's actions, which envs may clip in place."""
        self._taken.keep(self._actions.checked(actions))

    def begin(self, stepping: bool) -> None:
        # Refuse now, while nothing is lost by it. A reset writes only to end open episodes.
        if self._device.frozen and (stepping or self._open().any()):
            with self._device.lock:
                self._storage.permit_change()
        if self._stage is not SETTLED:
            self.recover()
        self._stage = MOVING

    def recover(self) -> None:
        """End all episodes if a call was cut short. It may be cut short itself."""
        if self._stage is SETTLED:
            return
        if self._stage is MOVING and not self._device.frozen:
            self._close(np.arange(self._buffer.num_envs))
        self._buffer.end_episode()
        self._blind = True
        if self._pauses is not None:
            self._pauses.skip_a_step()
        self._stage = SETTLED

    def _set_up(self, arrived: Mapping[str, Array]) -> Pauses:
        """The first observations show whether the env lives on the buffer's GPU."""
        on_device = any(isinstance(value, torch.Tensor) for value in arrived.values())
        if on_device:
            rows = {name: to_tensor(value) for name, value in self._constants.items()}
            self._constants = Copies(self._device).keep(rows)
        self._seen.keep(arrived)
        place = self._device if on_device else Device()
        self._pauses = Pauses(self._buffer.num_envs, self._mode, place)
        return self._pauses

    def step(self, result: tuple[Any, ...], finals: Any, played_on: np.ndarray | None) -> None:
        """Store the step that `env.step` gave this result for.

        Args:
            finals: under same-step resets, as `finals_in` gives them.
            played_on: the envs [n] that did not reset although it was due.
        """
        arrived, step = self._observations.checked(result[0]), self._results.checked(result)
        pauses = self._pauses or self._set_up(arrived)
        terminated, truncated, final = step["terminated"], step["truncated"], arrived
        # Where the final observation is missing, a termination gets the last one again, so that
        # `lag` can deliver it. A truncation gets none, since it would bootstrap from it.
        unfinished = playing = None
        if not self._same_step:
            if played_on is not None and not self._blind:
                pauses.lift(played_on)
            playing, last = pauses.advance(terminated, truncated)
        elif played_on is not None or isinstance(finals, list):
            final, known = self._gathered(finals, played_on, arrived)
            playing, last = pauses.advance(terminated, to_numpy(truncated) & known)
            unfinished = to_numpy(truncated) & ~known
        # An array that is also the observation has been overwritten by the reset.
        elif finals is not None and not self._observations.share_an_array(finals, result[0]):
            final = self._observations.checked(finals)
            playing, last = pauses.advance(terminated, truncated)
        else:
            final, last, unfinished = self._seen.arrays, terminated, truncated
            if self._blind:
                playing, _ = pauses.advance(terminated, truncated)
        step["is_last"] = last
        step = self._with_flags_cast(step)
        step = {**step, **self._seen.arrays, **self._taken.arrays, **self._constants}

        self._stage = WRITING
        self._append(step, playing, final if _may_be_set(last) else None)
        if unfinished is not None and _may_be_set(unfinished):
            self._storage.end_episode(unfinished)
        self._seen.keep(arrived)
        self._blind = False
        self._stage = SETTLED

    def _append(
        self, step: dict[str, Array], mask: Array | None, final: dict[str, Array] | None
    ) -> None:
        with self._device.lock:
            self._end_others_episodes()
            self._storage.append(step, None, None, mask, final, recorded=True)

    def _end_others_episodes(self) -> None:
        """The newest steps may be an earlier run's, or have been added by someone else since."""
        if (make_way := self._storage.recording()) != self._make_way:
            if make_way:
                make_way(None, None)
            self._foreign = np.ones(self._buffer.num_envs, bool)
            self._storage.recording = weakref.WeakMethod(self._make_way)
        if self._foreign is not None:
            self._storage.end_episode(self._foreign)
            self._foreign = None

    def _make_way(self, envs: Array | None, mask: Array | None) -> None:
        """Someone else is about to add steps to these envs, so their episodes end here."""
        everyone = np.arange(self._buffer.num_envs)
        listed = everyone if envs is None else to_numpy(envs)
        taken = np.isin(everyone, listed if mask is None else listed[to_numpy(mask)])
        foreign, self._foreign = self._foreign, None
        ours = taken if foreign is None else taken & ~foreign
        try:
            if ours.any() and self._stage is not WRITING:
                self._close(everyone[ours])
            if ours.any():
                self._storage.end_episode(ours)
        finally:
            self._foreign = taken if foreign is None else taken | foreign

    def _gathered(
        self, finals: Any, played_on: np.ndarray | None, arrived: Mapping[str, Array]
    ) -> tuple[dict[str, Array], np.ndarray]:
        """Final observations [E, ...] from several sources, and which envs have one."""
        known = np.zeros(self._buffer.num_envs, bool)
        if finals is None or isinstance(finals, list):
            self._final.keep(self._seen.arrays)
            for env, nest in enumerate(finals or ()):
                if nest is not None:
                    self._final.replace(np.array([env]), self._observations.checked(nest, 1))
                    known[env] = True
        else:
            self._final.keep(self._observations.checked(finals))
            known[:] = True
        if played_on is not None:
            self._final.replace(played_on, part_of(arrived, played_on))
            known[played_on] = True
        return self._final.arrays, known

    def reset(self, observation: Any, envs: np.ndarray, spares_others: bool) -> None:
        """Begin new episodes in these envs [n], and in the others if they turn out to be reset."""
        everyone = np.arange(self._buffer.num_envs)
        partial = len(envs) < len(everyone)
        if partial and self._observations.rows_in(observation) == len(envs):  # as EnvPool gives
            rows = self._observations.checked(observation, len(envs))
            pauses = self._pauses or self._set_up(part_of(rows, np.zeros_like(everyone)))
        else:
            rows = self._observations.checked(observation)
            pauses = self._pauses or self._set_up(rows)
            others = np.setdiff1d(everyone, envs) if partial and not spares_others else None
            if others is not None and self._seen.differ(others, rows):
                if self._mode is not AutoresetMode.NEXT_STEP:
                    envs = everyone
                else:  # noise looks like a reset too, so one that is due may still come
                    self._restart(others, part_of(rows, others))
            rows = part_of(rows, envs) if len(envs) < len(everyone) else rows
        if len(envs):
            self._restart(envs, rows)
            pauses.lift(envs)
        self._blind &= len(envs) < len(everyone)
        self._stage = SETTLED

    def _restart(self, envs: np.ndarray, rows: Mapping[str, Array]) -> None:
        self._close(envs)  # first, so that `recover` cannot take a new observation for a final one
        self._seen.replace(envs, rows)

    def _open(self) -> np.ndarray:
        """[E]: the envs whose kept observation follows a stored step. Waits for a device."""
        self._end_others_episodes()
        with self._device.lock, self._device:
            return ~to_numpy(self._storage.ledger.closed)

    def _close(self, envs: np.ndarray) -> None:
        """End the open episodes of these envs [n], with their newest observation as the last."""
        chosen = np.zeros(self._buffer.num_envs, bool)
        chosen[envs] = self._open()[envs]
        if not chosen.any():
            return
        step: dict[str, Array] = {
            name: np.zeros((len(chosen), *field.shape), NUMPY_DTYPES[field.dtype])
            for name, field in self._buffer.fields.items()
            if name not in self._seen.arrays
        }
        step["is_last"] = chosen
        self._append(self._with_flags_cast(step) | self._seen.arrays, chosen, None)

    def _with_flags_cast(self, step: dict[str, Array]) -> dict[str, Array]:
        return step | self._odd_flags.checked(step) if self._odd_flags else step


def _may_be_set(flags: Array) -> bool:
    """On the host, looking is free and spares most steps some work."""
    return type(flags) is not np.ndarray or bool(np.count_nonzero(flags))
