"""A sampler's options: errors that name it, and no change that it would ignore."""

import functools
import inspect
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

from gpubuf._arguments import hint, refuse_unknown

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def constructor(init: Constructor) -> Constructor:
    """Marks the `__init__` of an `Options` class. Its parameters are that class's options."""
    options = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **given: Any) -> None:
        name = type(self).__name__
        if unknown := [option for option in given if option not in options]:
            meant = hint(unknown[0], options, self._ELSEWHERE)
            raise TypeError(f"{name} has no option {unknown[0]!r}{meant}")
        try:
            init(self, *args, **given)
        except (TypeError, ValueError) as error:
            if error.args and not str(error).startswith(name):
                error.args = (f"{name}: {error}",)
            raise
        self._named = [*options[: len(args)], *given]
        self._fixed = frozenset({*options, "selector"}) - self._SETTABLE

    return checked  # type: ignore[return-value]


class Options:
    _SETTABLE: frozenset[str] = frozenset()
    _ELSEWHERE: ClassVar[dict[str, str]] = {}  # where other objects' options are set
    _fixed: frozenset[str] = frozenset()
    _named: list[str]  # the options that were given

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            kind = type(self).__name__
            raise AttributeError(f"{name!r} is fixed once a {kind} is made; make another {kind}")
        if self._fixed:
            refuse_unknown(self, name, self._ELSEWHERE)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        """The call that made it, without the buffer and a subset's ids."""
        values = {name: getattr(self, name, ...) for name in self._named if name != "buffer"}
        values |= {k: dict(v) for k, v in values.items() if isinstance(v, MappingProxyType)}
        shown = (
            f"{name}={'...' if v is ... else getattr(v, '__name__', None) or repr(v)}"
            for name, v in values.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"
