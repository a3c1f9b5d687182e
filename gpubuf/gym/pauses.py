"""Which envs are between two episodes."""

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from gpubuf._store.device import Array, Device
from gpubuf_kernels.record.pauses import NO_PAUSE, ONE_STEP, UNTIL_RESET, Advance

AFTER_END = {
    AutoresetMode.SAME_STEP: NO_PAUSE,
    AutoresetMode.NEXT_STEP: ONE_STEP,
    AutoresetMode.DISABLED: UNTIL_RESET,
}


class Pauses:
    """Kept where the env's flags are, so that they need not travel. At first, all envs pause."""

    def __init__(self, envs: int, mode: AutoresetMode, device: Device) -> None:
        self._device, self._words = device, (envs,)
        with device.lock, device:
            self._pause = device.state(envs, torch.uint8).fill_(ONE_STEP)
            playing, done = (device.state(envs, torch.bool) for _ in range(2))
            self._advance = device.prepare(Advance(self._pause, AFTER_END[mode], playing, done))
        self._results = (playing.numpy(), done.numpy()) if device.on_host else (playing, done)

    def advance(self, terminated: Array, truncated: Array) -> tuple[Array, Array]:
        """From a step's bools [E]: whether it belongs to an episode, and whether it ends one."""
        device = self._device
        with device.lock, device:
            device.run(self._advance, self._words, (terminated, truncated))
        return self._results

    def skip_a_step(self) -> None:
        with self._device.lock, self._device:
            self._pause.fill_(ONE_STEP)

    def lift(self, envs: np.ndarray) -> None:
        """These envs [n] play their next step."""
        with self._device.lock, self._device:
            self._pause[envs] = NO_PAUSE
