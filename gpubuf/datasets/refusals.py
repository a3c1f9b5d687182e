"""What readers refuse, and how the refusal comes to name its file."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from gpubuf.errors import FormatError

# A few bytes can declare any amount of work. docs/datasets.md states these limits.
MOST_ARRAY_ROWS = 10**8  # of one array
MOST_ROW_BYTES = 256 << 20
MOST_EPISODES = 10**7  # of one file
MOST_LISTED = 10**6  # episodes or tasks that one file of metadata counts
MOST_NESTING = 32
MOST_SHARING = 64  # how many times larger a file may grow when its references are followed


class Refusal(ValueError):
    """A cause that is worded for users, and lacks only the name of the file."""


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Turn whatever a parser raises on damaged bytes into a FormatError that names the file."""
    try:
        yield
    except (FormatError, ImportError, Warning):
        raise
    except Refusal as error:
        raise FormatError(f"{where}: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise FormatError(f"{where}: cannot be read; damaged or cut off ({cause})") from error


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise Refusal(f"nests more than {MOST_NESTING} levels deep, or contains itself")


def check_sharing(followed: int, stored: int) -> None:
    if followed > MOST_SHARING * stored:
        raise Refusal(f"repeats shared parts until it is over {MOST_SHARING} times its own size")


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
