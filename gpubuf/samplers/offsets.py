"""Fields that are read at chosen distances from a row's start."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._store.storage import Storage
from gpubuf.fields import is_result
from gpubuf_kernels.plan.plan import View

FARTHEST = 1 << 30


class Offsets(NamedTuple):
    view: View = View()
    shape: tuple[int, ...] = ()
    behind: int = 0  # how far they reach before the start
    ahead: int = 0


def check_offsets(offsets: Any, storage: Storage, pad: str | None) -> dict[str, Offsets]:
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"offsets must map field names to integers or arrays of them, not {offsets!r}"
        )
    arguments.names("offsets", offsets, storage.fields)
    checked = {}
    tables: dict[bytes, torch.Tensor] = {}  # fields with the same offsets share their view
    for key, given in offsets.items():
        try:
            steps = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
        except ValueError:  # it is ragged
            steps = np.empty(0)
        if steps.dtype.kind not in "iu" or not steps.size:
            raise TypeError(
                f"the offsets of {key!r} must be an integer or an array of them, in steps, "
                f"not {given!r}"
            )
        behind, ahead = max(0, -int(steps.min())), max(0, int(steps.max()))
        arguments.integer(f"the farthest offset of {key!r}", max(behind, ahead), 0, FARTHEST)
        flat = steps.astype(np.int64).ravel()
        if flat.tobytes() not in tables:
            with storage.device.lock, storage.device:
                tables[flat.tobytes()] = storage.device.constant(flat)
        edge = {"bounded": True, "zeros": pad == "zeros", "acts": is_result(key)} if pad else {}
        view = View(steps=flat.size, offsets=tables[flat.tobytes()], **edge)  # type: ignore[arg-type]
        checked[key] = Offsets(view, steps.shape, behind, ahead)
    return checked
