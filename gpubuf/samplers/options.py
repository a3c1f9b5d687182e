"""A sampler's options: errors that name it, and no change that it would ignore."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from gpubuf._arguments import hint

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def constructor(init: Constructor) -> Constructor:
    """Marks the `__init__` of an `Options` class. Its parameters are that class's options."""
    options = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **given: Any) -> None:
        name = type(self).__name__
        if unknown := [option for option in given if option not in options]:
            raise TypeError(f"{name} has no option {unknown[0]!r}{hint(unknown[0], options)}")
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
    _fixed: frozenset[str] = frozenset()
    _named: list[str]  # the options that were given

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            kind = type(self).__name__
            raise AttributeError(f"{name!r} is fixed once a {kind} is made; make another {kind}")
        new = self._fixed and not name.startswith("_") and not hasattr(self, name)
        if new and (meant := hint(name, self._fixed | self._SETTABLE)):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}{meant}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        """The call that made it, without the buffer and a subset's ids."""
        values = {name: getattr(self, name, ...) for name in self._named if name != "buffer"}
        shown = (
            f"{name}={'...' if v is ... else getattr(v, '__name__', None) or repr(v)}"
            for name, v in values.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"
