"""Preparing a Triton kernel once, so that a launch costs the host little more than the driver does.

Every kernel takes `(at, call, work, STRUCT)`. `STRUCT` is one constexpr, in which each tensor and
`Size` is replaced by its place in the flat tuple `at`: so `at[L.head]` is the pointer to `L.head`.
`call` holds the words of this call, and `work` is the kernel's own temporary memory.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, get_origin

import torch
import triton
import triton.language as tl

from gpubuf_kernels.core.structs import Size, code_for, members

ANY_WORD = (1 << 40) + 1  # compiling for this assumes nothing: neither width, alignment nor 1
KEPT_WORK = 1 << 14  # bytes; a launch that needs more allocates them


class Kernel(NamedTuple):
    function: Any
    struct: Any
    sizes: Callable[..., tuple[int, int]]  # from the first words to programs, and bytes of `work`
    asserts: bool = False


class Constant:
    """A struct or a tuple that Triton takes for one constexpr.

    Given the tuple itself, Triton would take it apart, and its releases disagree on what survives.
    """

    def __init__(self, items: dict[Any, Any]) -> None:
        self._name = f"S{hashlib.sha256(repr(items).encode()).hexdigest()[:24]}"  # keys its caches
        # Compiled functions take only constexprs, and interpreted ones only the values themselves.
        wraps = not triton.knobs.runtime.interpret
        self._items = {
            key: tl.constexpr(item) if wraps and item is not None else item
            for key, item in items.items()
        }
        vars(self).update((key, item) for key, item in self._items.items() if isinstance(key, str))

    def __getitem__(self, index: Any) -> Any:
        return self._items[getattr(index, "value", index)]

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return repr(other) == self._name


def _lowered(value: Any, kind: Any, arguments: list[Any], places: dict[int, int]) -> Any:
    """A member as the kernel sees it. What is not constant is added to `arguments`."""
    if value is None:
        return None
    if kind is Size:
        arguments.append(value)
        return len(arguments) - 1
    if isinstance(value, torch.Tensor):
        if places.setdefault(id(value), len(arguments)) == len(arguments):
            arguments.append(value)
        return places[id(value)]
    if isinstance(value, torch.dtype):
        return getattr(tl, str(value).removeprefix("torch.").replace("bool", "uint8"))
    if get_origin(kind) is tuple:
        return Constant({i: _lowered(v, None, arguments, places) for i, v in enumerate(value)})
    if isinstance(value, tuple):
        kinds = members(type(value))
        return Constant(
            {name: _lowered(getattr(value, name), kinds[name], arguments, places) for name in kinds}
        )
    return value


class Launch:
    """Call it with the kernel's words, on the current device. It never waits.

    Args:
        zeros: makes zeroed int64 state of a given length on the device.
        stream: gives the raw stream to launch on.
    """

    def __init__(
        self, struct: Any, zeros: Callable[[int], torch.Tensor], stream: Callable[[], int]
    ) -> None:
        self.kernel = kernel = code_for(struct, "gpu")
        self._stream = stream
        self._work = zeros(KEPT_WORK // 8)
        self._arguments: list[Any] = [zeros(2)]  # first come the counters that order its programs
        self._constant = _lowered(kernel.struct, None, self._arguments, {})
        self._sizes = lru_cache(64)(kernel.sizes)
        self._counted = kernel.sizes.__code__.co_argcount
        self._kept = self._work.data_ptr()
        self._run: Any = None

    def __call__(self, *words: int) -> None:
        programs, nbytes = self._sizes(*words[: self._counted])
        work = self._kept
        if nbytes > KEPT_WORK:
            work = (temporary := self._work.new_empty(nbytes + 7 >> 3)).data_ptr()  # noqa: F841
        if self._run is None:
            self._load(len(words))
        self._run(programs, 1, 1, self._stream(), *self._fixed, words, work, None)

    def compile(self, words: int) -> Any:
        """For calls with so many words, whatever their values."""
        return self.kernel.function.warmup(
            tuple(ANY_WORD if isinstance(a, int) else a for a in self._arguments),
            (ANY_WORD,) * words,
            ANY_WORD,
            self._constant,
            grid=(1,),
            debug=self.kernel.asserts,  # only debug builds keep assertions
            sanitize_overflow=False,
            enable_fp_fusion=False,  # so that pixels round as the twins' do
        )

    def _load(self, words: int) -> None:
        if triton.knobs.runtime.interpret:
            self._fixed: tuple[Any, ...] = ()
            self._run = self._interpret
            return
        self.compiled = compiled = self.compile(words)
        run = compiled.run
        # An address spares the launcher a question to the driver. Pinned memory needs the answer.
        device = self._work.device
        at = tuple(
            a.data_ptr() if getattr(a, "device", None) == device else a for a in self._arguments
        )
        self._fixed = compiled.function, compiled.packed_metadata, None, None, None, at
        self._run = run

    def _interpret(self, programs: int, *rest: Any) -> None:
        *_, words, work, _ = rest
        self.kernel.function[(programs,)](tuple(self._arguments), words, work, self._constant)
