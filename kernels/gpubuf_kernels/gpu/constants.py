"""Passing structured settings to kernels at compile time."""

from functools import lru_cache
from typing import Any

import triton
import triton.language as tl


class Constant:
    """A tuple, or nest of tuples, that Triton takes for one constexpr.

    Given the tuple itself, Triton would take it apart on every launch, and its releases disagree
    on whether the names survive.
    """

    def __init__(self, items: tuple[Any, ...]) -> None:
        self._items = items
        self.__dict__.update(zip(getattr(items, "_fields", ()), map(_wrap, items), strict=False))

    def __getitem__(self, index: Any) -> Any:
        return _wrap(self._items[index])

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)  # keys Triton's caches


@lru_cache(maxsize=None, typed=True)
def constant(items: tuple[Any, ...]) -> Constant:
    return Constant(items)


def _wrap(item: Any) -> Any:
    if not isinstance(item, tuple):
        return item
    # Compiled functions take only constexprs, and interpreted ones only the values themselves.
    return constant(item) if triton.knobs.runtime.interpret else tl.constexpr(constant(item))
