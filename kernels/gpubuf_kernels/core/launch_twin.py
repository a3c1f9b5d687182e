"""Preparing a twin once, so that a call is one compiled call, which no signal can interrupt.

A twin is a `Program` of stages, each a small function `(given, call, work, first, stop)`.
`given[0]` is the stage's structs, `call` the words of this call, and `work` the address of
temporary memory. `call[0]` counts the rows, of which the stage does `[first, stop)`. It returns 0,
or a fault.

Stages are compiled one by one when a program first needs them, and Numba keeps them on disk.
"""

import ctypes
import hashlib
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpubuf_kernels.core.basics_twin import DTYPES, I64, at, helper, ints, keep, primitive
from gpubuf_kernels.core.structs import Size, code_for, members

# Numba notices a change only in a function's own file, so its cache is also keyed by all of ours.
SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()[:12]

CHUNK_BYTES = 1 << 19  # that a thread takes at a time
BYTES_A_THREAD = 1 << 20  # with less, waking it takes longer than the work
PATIENCE = 1 << 19  # how often a helper looks for the start of a call that may never come


class Program(NamedTuple):
    """`head` and `tail` do all rows at once. Between them, `body` does chunks, on several threads.

    Each stage is a function and its structs.
    """

    head: Sequence[tuple[Any, ...]] = ()
    body: Sequence[tuple[Any, ...]] = ()
    tail: Sequence[tuple[Any, ...]] = ()
    cost: int = 0  # bytes that the body moves for each row
    work: int = 0  # bytes of temporary memory...
    work_a_row: int = 0  # ...and more for each padded row


@cache
def _type_of(kind: Any) -> Any:
    if kind is float:
        return types.float64
    if get_origin(kind) is Annotated and kind is not Size:
        return types.CPointer(getattr(types, get_args(kind)[1]))
    if hasattr(kind, "_fields"):
        return types.BaseTuple.from_types([_type_of(k) for k in members(kind).values()], kind)
    return types.int64


def _words_of(value: Any, kind: Any) -> Iterator[int]:
    """A member as C would lay it out. None is zeros, and tuples of structs are left to stages."""
    if hasattr(kind, "_fields"):
        for name, member in members(kind).items():
            yield from _words_of(getattr(value, name, None), member)
    elif value is None or isinstance(value, tuple):
        yield 0
    elif kind is float:
        yield np.float64(value).view(np.int64).item()
    elif isinstance(value, torch.Tensor):
        yield value.data_ptr()
    else:
        yield DTYPES.index(value) if kind is torch.dtype else int(value)


@cache
def _compiled(function: Any, *parameters: Any) -> Any:
    function.__qualname__ = f"{function.__name__}-{SOURCES}"
    return numba.cfunc(types.int64(*parameters), cache=True, error_model="numpy")(function)


WORDS = types.CPointer(types.int64)
HEAD, BODY, TAIL, CHUNK, WORK, WORK_A_ROW, STAGES = range(7)  # a prepared program
CLAIMED, DONE, CHUNKS, FAULT, PROGRAM, CALL, MEMORY, CREW = range(8)  # what a call's threads share


@intrinsic
def _invoke(_, stage, call, work, first, stop):
    def generate(context, builder, _, values):
        function, given = (
            builder.load(builder.gep(at(builder, values[0], I64), [I64(i)])) for i in (0, 1)
        )
        function = at(builder, function, ir.FunctionType(I64, [I64] * 5))
        return builder.call(function, [given, *values[1:]])

    return types.int64(*[types.int64] * 5), generate


@primitive(types.int64(types.int64, types.int64))
def _atomic_add(builder, address, amount):
    return builder.atomic_rmw("add", at(builder, address, I64), amount, "acq_rel")


@primitive(types.int64(types.int64))
def _atomic_load(builder, address):
    return builder.load_atomic(at(builder, address, I64), "acquire", 8, typ=I64)


@helper
def _run_stages(program, low, high, call, work, first, stop):
    for stage in range(low, high):
        fault = _invoke(program + 8 * (STAGES + 2 * stage), call, work, first, stop)
        if fault:
            return fault
    return 0


@helper
def _take_chunks(crew):
    shared = ints(crew)
    chunk = _atomic_add(crew + 8 * CLAIMED, 1)
    while chunk < shared[CHUNKS]:
        p, call = ints(shared[PROGRAM]), shared[CALL]
        first = chunk * p[CHUNK]
        stop = min(first + p[CHUNK], ints(call)[0])
        fault = _run_stages(shared[PROGRAM], p[HEAD], p[BODY], call, shared[MEMORY], first, stop)
        if fault:
            shared[FAULT] = fault
        _atomic_add(crew + 8 * DONE, 1)
        chunk = _atomic_add(crew + 8 * CLAIMED, 1)


def _lead(program, call, crew):
    """Run a program. It returns only once its helpers have let go of every chunk."""
    p, rows = ints(program), ints(call)[0]
    memory = np.empty(8 * CREW + p[WORK] + p[WORK_A_ROW] * ((rows + 15) & -16), np.uint8)
    work = np.int64(memory.ctypes.data) + 8 * CREW
    if not crew:
        crew = work - 8 * CREW
        for word in range(CREW):
            ints(crew)[word] = 0
    shared = ints(crew)
    fault = _run_stages(program, 0, p[HEAD], call, work, 0, rows)
    if fault:
        return fault
    shared[PROGRAM], shared[CALL], shared[MEMORY] = program, call, work
    _atomic_add(crew + 8 * CHUNKS, (rows + p[CHUNK] - 1) // p[CHUNK])
    _take_chunks(crew)
    while _atomic_load(crew + 8 * DONE) < shared[CHUNKS]:
        pass
    fault = shared[FAULT] or _run_stages(program, p[BODY], p[TAIL], call, work, 0, rows)
    keep(memory)
    return fault


def _assist(crew):
    for _ in range(PATIENCE):
        if _atomic_load(crew + 8 * CHUNKS):
            _take_chunks(crew)
            break
    return 0


class _Helpers:
    """Threads that wait for calls to help with. A forked child starts without any."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[Any] = SimpleQueue()
        self.count = 0

    def invite(self, count: int) -> Any:
        """Returns the memory that the call shares with them, and which they keep alive."""
        while self.count < count:
            function = _compiled(_assist, types.int64)
            assist = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(function.address)
            threading.Thread(target=self._serve, args=[assist], name="gpubuf", daemon=True).start()
            self.count += 1
        crew = (ctypes.c_int64 * CREW)()
        for _ in range(count):
            self.calls.put(crew)
        return crew

    def _serve(self, assist: Callable[[Any], int]) -> None:
        while True:
            assist(self.calls.get())


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


class Launch:
    """Call it with the kernel's words. It returns 0, or the fault that stopped it."""

    def __init__(self, kernel: Any) -> None:
        self._program = program = code_for(kernel, "twin")  # which keeps the tensors alive
        self._cost = program.cost
        stages = [*program.head, *program.body, *program.tail]
        self._given, table = [], []
        for function, *structs in stages:
            given = types.CPointer(types.Tuple([_type_of(s.__class__) for s in structs]))
            compiled = _compiled(function, given, WORDS, types.int64, types.int64, types.int64)
            self._given.append(np.array([w for s in structs for w in _words_of(s, type(s))]))
            table += [compiled.address, self._given[-1].ctypes.data]
        ends = len(program.head), len(stages) - len(program.tail), len(stages)
        chunk = max(1, CHUNK_BYTES // max(1, program.cost))
        self._table = np.array([*ends, chunk, program.work, program.work_a_row, *table])
        self._address = ctypes.c_void_p(self._table.ctypes.data)
        lead = _compiled(_lead, *[types.int64] * 3).address
        # Short calls keep the GIL: to get it back from a busy thread takes milliseconds.
        self._short = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(lead)
        self._long = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(lead)
        self._pack: Any = None

    def __call__(self, *words: int) -> int:
        if self._pack is None:
            self._pack = struct.Struct(f"{len(words)}q").pack
        threads = words[0] * self._cost // BYTES_A_THREAD
        if not threads:
            return self._short(self._address, self._pack(*words), None)
        helpers = min(threads, torch.get_num_threads() - 1)
        return self._long(self._address, self._pack(*words), _helpers.invite(helpers))
