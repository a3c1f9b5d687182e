"""Preparing a twin once, so that a call is one compiled call, which no signal can interrupt.

A twin is a `Program` of stages, each a small function `(given, call, work, first, stop)`.
`given[0]` is the stage's structs, `call` the words of this call, and `work` the address of
temporary memory. `call[0]` counts the rows, of which the stage does `[first, stop)`. It returns 0,
or a fault.

Stages are compiled one by one when a program first needs them, and Numba keeps them on disk.
"""

import ctypes
import hashlib
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpubuf_kernels.core import team
from gpubuf_kernels.core.basics_twin import DTYPES, I32, I64, at, helper, ints, keep, primitive
from gpubuf_kernels.core.structs import Size, code_for, members

# Numba notices a change only in a function's own file, so its cache is also keyed by all of ours.
SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()[:12]

CHUNK_BYTES = 1 << 19  # that a thread takes at a time
SHARED_BYTES = 1 << 20  # with less, waking other threads takes longer than the work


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
HEAD, BODY, TAIL, CHUNK, WORK, WORK_A_ROW, PARALLEL, STAGES = range(8)  # a prepared program
CLAIMED, FAULT, PROGRAM, CALL, CREW = range(5)  # what a call's threads share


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


@primitive(types.void(*[types.int64] * 4))
def _in_parallel(builder, gomp_parallel, function, argument, threads):
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32])
    builder.call(
        at(builder, gomp_parallel, kind), [function, argument, builder.trunc(threads, I32), I32(0)]
    )


@helper
def _run_stages(program, low, high, call, work, first, stop):
    for stage in range(low, high):
        fault = _invoke(program + 8 * (STAGES + 2 * stage), call, work, first, stop)
        if fault:
            return fault
    return 0


def _take_chunks(crew):
    shared = ints(crew)
    p, call = ints(shared[PROGRAM]), shared[CALL]
    first = _atomic_add(crew + 8 * CLAIMED, p[CHUNK])
    while first < ints(call)[0]:
        stop = min(first + p[CHUNK], ints(call)[0])
        fault = _run_stages(shared[PROGRAM], p[HEAD], p[BODY], call, crew + 8 * CREW, first, stop)
        if fault:
            shared[FAULT] = fault
        first = _atomic_add(crew + 8 * CLAIMED, p[CHUNK])
    return 0


def _lead(program, call, threads, share):
    """Run a program. With several threads, each runs `share`, which is `_take_chunks`."""
    p, rows = ints(program), ints(call)[0]
    memory = np.empty(8 * CREW + p[WORK] + p[WORK_A_ROW] * ((rows + 15) & -16), np.uint8)
    crew = np.int64(memory.ctypes.data)
    shared, work = ints(crew), crew + 8 * CREW
    fault = _run_stages(program, 0, p[HEAD], call, work, 0, rows)
    if threads > 1 and not fault:
        shared[CLAIMED], shared[FAULT], shared[PROGRAM], shared[CALL] = 0, 0, program, call
        _in_parallel(p[PARALLEL], share, crew, threads)
        fault = shared[FAULT]
    for first in range(0, 0 if threads > 1 else rows, p[CHUNK]):
        stop = min(first + p[CHUNK], rows)
        fault = fault or _run_stages(program, p[HEAD], p[BODY], call, work, first, stop)
    fault = fault or _run_stages(program, p[BODY], p[TAIL], call, work, 0, rows)
    keep(memory)
    return fault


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
        self._table = np.array(
            [*ends, chunk, program.work, program.work_a_row, team.PARALLEL, *table]
        )
        self._address = ctypes.c_void_p(self._table.ctypes.data)
        lead = _compiled(_lead, *[types.int64] * 4).address
        # Short calls keep the GIL: to get it back from a busy thread takes milliseconds.
        self._short = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(lead)
        self._long = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(lead)
        self._pack: Any = None

    def __call__(self, *words: int) -> int:
        if self._pack is None:
            self._pack = struct.Struct(f"{len(words)}q").pack
        if words[0] * self._cost < SHARED_BYTES:
            return self._short(self._address, self._pack(*words), None, None)
        threads = team.size()
        share = _compiled(_take_chunks, types.int64).address if threads > 1 else None
        return self._long(self._address, self._pack(*words), threads, share)
