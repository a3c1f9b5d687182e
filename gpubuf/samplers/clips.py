"""Fields at chosen offsets from an anchor: frame skip, action chunks and histories."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal

from gpubuf import _arguments as arguments
from gpubuf._eager import eager
from gpubuf.buffer import Buffer
from gpubuf.fields import is_result
from gpubuf.samplers.base import DEFAULT_PIXELS, PixelForms, Sampler
from gpubuf.samplers.offsets import Offsets, check_offsets
from gpubuf.samplers.options import constructor
from gpubuf.selectors import Selector
from gpubuf_kernels.ledger.queue import Rule
from gpubuf_kernels.plan.plan import View


@eager
class Clips(Sampler):
    """Each row is one *anchor* step, and each field is read at its own offsets from it.

    A field with offsets of some shape comes as `[B, *shape, ...]`, and any other as `[B, ...]`. A
    field's *reach* is its episode. For actions and their results, it ends before a final
    observation.

    >>> buffer = Buffer({"x": Field(), "is_last": Field((), torch.bool)}, capacity=9)
    >>> buffer.extend({"x": [10, 11, 12]}, env=0, episode=True)
    >>> clips = Clips(buffer, {"x": [-1, 0, 2]})
    >>> batch = clips.at(clips.starts()[:2])
    >>> batch["x"].tolist()
    [[10.0, 10.0, 12.0], [10.0, 11.0, 12.0]]
    >>> batch["x_mask"].tolist()
    [[False, True, True], [True, True, False]]

    Args:
        offsets: for some fields, an integer or an array of integers, in steps from the anchor.
        pad: an offset beyond the field's reach gives the nearest step in it ("edge") or "zeros",
            and a bool `<key>_mask` tells which are in reach. None rules such anchors out.
        keys, pixels, stride, select, subset, seed: as for every `Sampler`.
    """

    @constructor
    def __init__(
        self,
        buffer: Buffer,
        offsets: Mapping[str, Any],
        *,
        pad: Literal["edge", "zeros"] | None = "edge",
        keys: Iterable[str] | None = None,
        pixels: PixelForms = DEFAULT_PIXELS,
        stride: int = 1,
        select: Selector | None = None,
        subset: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(buffer, keys, pixels, stride, select, subset, seed)
        self.pad = arguments.choice("pad", pad, ("edge", "zeros", None))
        given = check_offsets(offsets, self._storage, pad)
        self.offsets = MappingProxyType(dict(offsets))
        fields = dict.fromkeys(self.keys, Offsets()) | given
        lead = max((field.behind for field in fields.values()), default=0)
        length = 1 + max((field.ahead for field in fields.values()), default=0)
        acts = max((1 + field.ahead for key, field in fields.items() if is_result(key)), default=0)
        back = self._reach_back(fields)
        if pad is not None:
            rule = Rule(length, acts=min(acts, 1), back=back)
            needs = f"{length} steps of one episode, or a closed episode"
        elif lead + length <= self._ledger.ring:
            rule = Rule(length, span=length, acts=acts, lead=lead, back=back)
            needs = f"{lead + length} consecutive steps of one episode"
        else:
            raise ValueError(
                f"with pad=None the offsets need {lead + length} consecutive steps, and each env's "
                f"ring holds {self._ledger.ring}"
            )

        draw = self._begin(rule, length, needs)
        for key, (view, shape, _, _) in fields.items():
            draw.fetch(key, key, view, self._delivery(key), shape)
        for key, (view, shape, _, _) in given.items() if pad else ():
            draw.show(f"{key}_mask", view._replace(mask=True), shape)
        draw.show("id", View())
        self._finish()
