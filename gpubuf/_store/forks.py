"""What a forked process may do with the buffers that it inherits: read those that were frozen."""

import mmap
import os
import threading
import weakref


class Ownership:
    """One buffer's lock, and whether this process is the one that made the buffer."""

    def __init__(self, on_cpu: bool) -> None:
        self.lock = threading.RLock()
        self.frozen = False
        self.inherited = False
        self._on_cpu = on_cpu
        self._changed: mmap.mmap | None = None  # a byte that the owner shares with its children
        _all.add(self)

    def check_read(self) -> None:
        if self._changed is None:
            raise RuntimeError(
                "this buffer belongs to another process. Workers can sample only a CPU buffer that "
                "was frozen before they started; send steps to its owner to add them."
            )
        if self._changed[0]:
            raise RuntimeError(
                "the process that owns this buffer has changed it, or its priorities, since this "
                "worker started. Start the workers anew, or sample in that process."
            )

    def note_change(self) -> None:
        if self.inherited:
            raise RuntimeError(
                "this buffer belongs to another process, which alone can change or save it"
            )
        if self._changed is not None:
            self._changed[0] = 1
            self._changed = None


_all: "weakref.WeakSet[Ownership]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.shared = [o for o in _all if o.frozen and o._on_cpu and not o.inherited]
    for ownership in _forking.shared:
        ownership.lock.acquire()  # no other thread may be halfway through a call
        if ownership._changed is None:
            ownership._changed = mmap.mmap(-1, 1)


def _in_parent() -> None:
    while _forking.shared:
        _forking.shared.pop().lock.release()


def _in_child() -> None:
    for ownership in _all:
        if not ownership.inherited and ownership not in _forking.shared:
            ownership._changed = None
        ownership.lock, ownership.inherited = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
