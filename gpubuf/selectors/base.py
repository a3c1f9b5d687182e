"""The interface between a sampler and its selector."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from gpubuf.backend import require
from gpubuf.starts import Starts
from gpubuf_kernels.arrays import Array, to_tensor
from gpubuf_kernels.types import RANDOM_BITS, Stream


def _is_built_in(method: Any) -> bool:
    return str(method.__module__).startswith("gpubuf.")


class Selector:
    """Chooses among the valid starts of one sampler.

    Implement `draw`, and whichever of `setup`, `describe`, `state_dict` and `load_state_dict` you
    need. They may call `uniform`, `random`, `is_valid` and `all_starts`. Ids are int64 tensors on
    `self.device`.
    """

    outputs: ClassVar[Mapping[str, torch.dtype]] = {}
    """The entries [B] that `describe` adds to each batch."""

    def setup(self) -> None:
        """Called once, when the sampler is made."""

    def draw(self, count: int) -> torch.Tensor:
        """Choose `count` valid starts. At least one exists."""
        raise NotImplementedError(f"{type(self).__name__} must implement draw(count)")

    def describe(self, start_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """A new tensor [B] for each of `outputs`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Copies of all that later draws depend on, random numbers from this class aside."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""

    @property
    def device(self) -> torch.device:
        return self._starts.backend.device

    def uniform(self, count: int) -> torch.Tensor:
        """`count` valid starts, each equally likely."""
        return to_tensor(self._starts.uniform(self._stream, count))

    def random(self, count: int) -> torch.Tensor:
        """float64 numbers in [0, 1) from the sampler's own random state."""
        return to_tensor(self._fractions(count))

    def is_valid(self, ids: torch.Tensor) -> torch.Tensor:
        """Which ids are valid starts now."""
        return to_tensor(self._starts.contains(self._starts.backend.xp.asarray(ids)))

    def all_starts(self) -> torch.Tensor:
        """Every valid start. This takes time in proportion to them, and waits for a device."""
        return to_tensor(self._starts.all())

    # The rest serves the sampler and the built-in selectors.

    def attach(self, starts: Starts, stream: Stream) -> None:
        if "_attached" in vars(self):
            raise ValueError(f"this {type(self).__name__} already serves a sampler; make another")
        self._attached = starts, stream
        try:
            self.setup()
        except BaseException:
            del self._attached
            raise

    @property
    def _starts(self) -> Starts:
        if "_attached" not in vars(self):
            raise RuntimeError(f"pass this {type(self).__name__} to a sampler as select= first")
        return self._attached[0]

    @property
    def _stream(self) -> Stream:
        return self._attached[1]

    def choose(self, count: int) -> Array:
        """`draw`, with the result checked unless this package made it."""
        drawn = self.draw(count)
        xp = self._starts.backend.xp
        if _is_built_in(type(self).draw):
            return xp.asarray(drawn)
        name = f"{type(self).__name__}.draw"
        if getattr(drawn, "dtype", None) is not torch.int64 or drawn.shape != (count,):
            raise TypeError(f"{name} must return an int64 tensor [{count}], not {drawn!r}")
        starts = xp.copy(xp.asarray(drawn))
        require(self._starts.contains(starts), f"{name} returned ids that are not valid starts")
        return starts

    def outputs_for(self, starts: Array) -> dict[str, Array]:
        """`describe`, checked likewise."""
        described = self.describe(to_tensor(starts))
        if not _is_built_in(type(self).describe):
            found = {name: (value.dtype, [*value.shape]) for name, value in described.items()}
            if found != {name: (dtype, [len(starts)]) for name, dtype in self.outputs.items()}:
                raise TypeError(
                    f"{type(self).__name__}.describe must return a tensor [{len(starts)}] for each "
                    f"of its outputs, {dict(self.outputs)}, not {found}"
                )
            described = {name: value.detach().clone() for name, value in described.items()}
        return {name: self._starts.backend.xp.asarray(v) for name, v in described.items()}

    def _bits(self, count: int) -> Array:
        return self._starts.backend.kernels.random_bits(self._stream, count)

    def _fractions(self, count: int) -> Array:
        return self._starts.backend.xp.cast(self._bits(count), torch.float64) * 2.0**-RANDOM_BITS

    def _saved(self, array: Array) -> torch.Tensor:
        return to_tensor(array).to("cpu", copy=True)

    def _saved_ids(self, ids: Array) -> dict[str, torch.Tensor]:
        """Ids as positions, so that they fit any buffer that was given the same steps."""
        ledger = self._starts.ledger
        return {
            "positions": self._saved(ids - ledger.origin),
            "heads": self._saved(ledger.head - ledger.origin),
        }

    def _loaded_ids(self, state: Mapping[str, Any]) -> Array:
        ledger, xp = self._starts.ledger, self._starts.backend.xp
        heads = xp.asarray(state["heads"]) + ledger.origin
        if len(heads) != ledger.envs:
            raise ValueError(
                f"the state is for {len(heads)} envs, and the buffer has {ledger.envs}"
            )
        if (heads > ledger.head).any():
            raise ValueError("the state is newer than the buffer; load the buffer saved with it")
        return xp.asarray(state["positions"]) + ledger.origin
