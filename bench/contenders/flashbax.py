"""Flashbax's trajectory buffers, storing on the device.

Every call is jitted, and the state is donated, so that writes happen in place. Splitting the key,
scaling frames and computing importance weights are inside the draw's one compiled function. The
batch reaches torch through DLPack, without a copy. A transition is a window of two steps, as in
Flashbax's own flat buffer. `period=1` lets every step start a window, as the others do.
"""

from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import torch

from bench.contenders.base import Contender
from bench.work import ALPHA, BETA, Steps


class Flashbax(Contender):
    own_allocator = True

    def setup(self) -> None:
        work = self.work
        if self.device.type == "cuda" and jax.default_backend() != "gpu":
            raise ModuleNotFoundError(name="a CUDA build of JAX")
        length = work.length if work.windows else 2
        options = {
            "add_batch_size": work.envs,
            "sample_batch_size": work.batch,
            "sample_sequence_length": length,
            "period": 1,
            "min_length_time_axis": length,
            "max_length_time_axis": work.ring,
        }
        if work.prioritized:
            self.buffer = flashbax.make_prioritised_trajectory_buffer(
                priority_exponent=ALPHA, device=jax.default_backend(), **options
            )
            self._update = jax.jit(self.buffer.set_priorities, donate_argnums=0)
        else:
            self.buffer = flashbax.make_trajectory_buffer(**options)
        example = {key: jnp.asarray(value.numpy()) for key, value in work.example.items()}
        self.state, self.key = jax.jit(self.buffer.init)(example), jax.random.PRNGKey(0)
        self._add = jax.jit(self.buffer.add, donate_argnums=0)
        self._draw = jax.jit(_drawing(self.buffer, work))

    @property
    def nbytes(self) -> float:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))

    def place(self, values: torch.Tensor) -> Any:
        return jnp.asarray(values.numpy())

    def block(self, start: int, count: int) -> Any:
        steps = self.work.steps(start, count)
        return self.given({key: v.transpose(0, 1).contiguous() for key, v in steps.items()})

    def add(self, step: Any) -> None:
        self.state = self._add(self.state, step)

    def sample(self) -> Steps:
        self.key, indices, arrays = self._draw(self.state, self.key)
        batch = {key: torch.from_dlpack(value) for key, value in arrays.items()}
        for key in self.work.images:
            batch[key] = batch[key].movedim(-1, -3)
        return batch | {"index": indices}

    def update(self, batch: Any, priorities: Any) -> None:
        self.state = self._update(self.state, batch["index"], priorities)

    def settle(self) -> None:
        jax.block_until_ready((self.state, self.key))


def _drawing(buffer: Any, work: Any) -> Any:
    """The function to compile. It must not hold the contender, or JAX's caches would keep it."""

    def draw(state: Any, key: jax.Array) -> tuple[jax.Array, Any, dict[str, jax.Array]]:
        key, spent = jax.random.split(key)
        drawn = buffer.sample(state, spent)
        steps = drawn.experience
        arrays = {name: v if work.windows else v[:, 0] for name, v in steps.items()}
        arrays.pop("is_last", None)
        if not work.windows:
            arrays |= {f"next_{name}": steps[name][:, 1] for name in work.observations}
        for name in work.images:
            arrays[name] = arrays[name].astype(str(work.pixels).removeprefix("torch.")) / 255
        if not work.prioritized:
            return key, None, arrays
        weight = drawn.probabilities**-BETA
        return key, drawn.indices, arrays | {"weight": weight / weight.max()}

    return draw
