"""Checks of plain arguments, with errors that name them."""

import difflib
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Whole floats pass too: configs write a million as 1e6."""
    try:
        whole = isinstance(value, float) and value.is_integer()
        number = int(value) if whole else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    _check_range(name, number, least, most)
    return number


def real(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real) and getattr(value, "ndim", None) != 0:
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    _check_range(name, float(value), least, most)
    return float(value)


def _check_range(name: str, number: float, least: float, most: float) -> None:
    if not least <= number <= most:
        limits = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise ValueError(f"{name} must be {limits}, not {number}")


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if not any(value == option for option in options):
        raise ValueError(
            f"{name} must be one of {list(options)}, not {value!r}{hint(value, options)}"
        )
    return value


def hint(wrong: Any, known: Iterable[Any], elsewhere: Mapping[str, str] | None = None) -> str:
    """The end of an error message that names the nearest choice, if one is near."""
    if elsewhere and wrong in elsewhere:
        return f". Did you mean {elsewhere[wrong]}?"
    near = difflib.get_close_matches(str(wrong), [str(name) for name in known], 1)
    return f". Did you mean {near[0]!r}?" if near else ""


def refuse_unknown(thing: object, name: str, elsewhere: Mapping[str, str] | None = None) -> None:
    """Setting a public attribute that one of our classes lacks would do nothing, silently."""
    kind = type(thing)
    if name[0] != "_" and not (hasattr(kind, name) or name in vars(thing)):
        if not kind.__module__.startswith("gpubuf."):
            return  # a user's subclass keeps what it likes
        known = (other for other in dir(thing) if other[0] != "_")
        meant = hint(name, known, elsewhere)
        raise AttributeError(f"{kind.__name__} has no option {name!r}{meant}")


def names(name: str, value: str | Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    """One field's name or several, without repeats."""
    chosen = (value,) if isinstance(value, str) else tuple(dict.fromkeys(value))
    if unknown := [key for key in chosen if key not in known]:
        raise ValueError(
            f"{name} names the unknown fields {unknown}; there are {list(known)}"
            f"{hint(unknown[0], known)}"
        )
    return chosen
