"""Keeping signal handlers out of work that takes several steps.

The hot path needs none of this: each of its changes is one launch.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = sorted(signal.valid_signals())


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Python's handlers run once the block is over.

    Gives a function that long work calls wherever a plain Ctrl-C may stop it.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield lambda: None
        return
    handlers: dict[int, Any] = {
        n: handler for n in SIGNALS if callable(handler := signal.getsignal(n))
    }
    caught: dict[int, Any] = {}
    over = False

    def catch(number: int, frame: Any) -> None:
        if over:  # another handler raised before this one was put back
            handlers[number](number, frame)
        else:
            caught[number] = frame

    def allow_interrupt() -> None:
        if signal.SIGINT in caught and handlers[signal.SIGINT] is signal.default_int_handler:
            del caught[signal.SIGINT]
            raise KeyboardInterrupt

    try:
        for number in handlers:
            signal.signal(number, catch)
        yield allow_interrupt
    finally:
        over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught.items():
            handlers[number](number, frame)
