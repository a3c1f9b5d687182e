"""What twins are written with: raw memory, random numbers and flags.

Twins work on addresses, so that Numba compiles them once for all fields and dtypes.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubuf_kernels.core.structs import GOLDEN, KEY, MIX_1, MIX_2, RANDOM_BITS, USED
from gpubuf_kernels.dtypes import NUMPY_DTYPES

# Without wrappers, they compile sooner.
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper = numba.njit(error_model="numpy", forceinline=True, **_UNWRAPPED)
"""For the functions that twins call."""

DTYPES = list(NUMPY_DTYPES)
"""In a twin, a dtype is its place here."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
LINE = 64  # bytes in a cache line
UNIT = 2.0**-RANDOM_BITS


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM's instructions, callable from twins."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context, builder, _, values):
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        typers = [
            lambda _: (signature, generate),
            lambda _, a: (signature, generate),
            lambda _, a, b: (signature, generate),
            lambda _, a, b, c: (signature, generate),
            lambda _, a, b, c, d: (signature, generate),
        ]
        return intrinsic(typers[len(signature.args)])

    return define


def at(builder: Any, address: Any, element: Any = I8) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def _pointers_to(element: Any, machine: Any) -> Any:
    return primitive(types.CPointer(element)(types.int64))(lambda b, place: at(b, place, machine))


bytes_at = _pointers_to(types.uint8, I8)
uint16s = _pointers_to(types.uint16, I16)
uint32s = _pointers_to(types.uint32, I32)
ints = _pointers_to(types.int64, I64)
float32s = _pointers_to(types.float32, ir.FloatType())
floats = _pointers_to(types.float64, ir.DoubleType())


@intrinsic
def address_of(_, pointer):
    """0 for a member that is None."""
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


@intrinsic
def keep(_, array):
    """Numba frees an array after its last use, which this is."""
    return types.void(array), lambda context, *_: context.get_dummy_value()


@primitive(types.void(types.int64, types.int64, types.int64))
def copy(builder, target, source, count):
    cgutils.raw_memcpy(builder, at(builder, target), at(builder, source), count, 1)


@primitive(types.void(types.int64, types.int64, types.uint8))
def fill(builder, target, count, byte):
    cgutils.memset(builder, at(builder, target), count, byte)


@primitive(types.void(types.int64))
def prefetch(builder, address):
    kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [at(builder, address), I32(0), I32(3), I32(1)])


@primitive(types.float32(types.uint32))
def float_of_bits(builder, bits):
    return builder.bitcast(bits, ir.FloatType())


@primitive(types.uint32(types.float32))
def bits_of_float(builder, number):
    return builder.bitcast(number, I32)


@primitive(types.int64(types.int64))
def trailing_zeros(builder, bits):
    return builder.cttz(bits, ir.IntType(1)(0))


@helper
def array(memory, rows, place):
    """The address of the array that lies `place` bytes for each row into some memory."""
    return memory + ((rows + 15) & -16) * place


@helper
def scratch(call, place):
    return array(call[1], call[0], place)


@helper
def copy_row(target, source, width):
    """`copy`, without a call that would take longer than a short row does."""
    if width > 256:
        copy(target, source, width)
    elif width >= 32:
        done = 0
        while done + 32 < width:
            copy(target + done, source + done, 32)
            done += 32
        copy(target + width - 32, source + width - 32, 32)
    elif width >= 16:
        _copy_ends(target, source, width, 16)
    elif width >= 8:
        _copy_ends(target, source, width, 8)
    elif width >= 4:
        _copy_ends(target, source, width, 4)
    elif width:
        _copy_ends(target, source, width, 1)
        copy(target + width // 2, source + width // 2, 1)


@helper
def _copy_ends(target, source, width, each):
    copy(target, source, each)
    copy(target + width - each, source + width - each, each)


@helper
def _shifted(bits, shift):
    return np.int64(np.uint64(bits) >> np.uint64(shift))


@helper
def hashed(key, number):
    """A random integer below 2^53."""
    bits = wrapping_product(number, GOLDEN, key)
    bits = wrapping_product(bits ^ _shifted(bits, 30), MIX_1, 0)
    bits = wrapping_product(bits ^ _shifted(bits, 27), MIX_2, 0)
    return _shifted(bits ^ _shifted(bits, 31), 64 - RANDOM_BITS)


@primitive(types.int64(types.int64, types.int64, types.int64))
def wrapping_product(builder, a, b, plus):
    """`a * b + plus`. Numba's own operators let LLVM assume that they never overflow."""
    return builder.add(builder.mul(a, b), plus)


@helper
def random_bits(state, number):
    """The number that lies this far beyond those used so far."""
    return hashed(state[KEY], state[USED] + number)


@helper
def flag_bits(address, index, flag):
    if flag.width == 1:
        return np.int64(bytes_at(address)[index])
    bits = np.int64(uint16s(address)[index]) if flag.width == 2 else 0
    if flag.width == 4:
        bits = np.int64(uint32s(address)[index])
    elif flag.width == 8:
        bits = ints(address)[index]
    return bits & flag.magnitude


@helper
def is_set(flag, row):
    """False if the buffer lacks the field."""
    return address_of(flag.ring) != 0 and flag_bits(address_of(flag.ring), row, flag) != 0


@helper
def set_flag(flag, row, truth):
    """Write to a flag's ring, if the buffer has that field."""
    if address_of(flag.ring):
        for byte in range(flag.width):
            flag.ring[row * flag.width + byte] = flag.one >> 8 * byte if truth else 0


FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, INT64 = (
    DTYPES.index(getattr(torch, name))
    for name in ("float16", "bfloat16", "float32", "float64", "int8", "int64")
)
WIDTHS = np.array([dtype.itemsize for dtype in DTYPES])


@helper
def number_at(address, index, dtype):
    """A value of any dtype as a float64."""
    if dtype == FLOAT32:
        return np.float64(float32s(address)[index])
    return _rare_number(address, index, dtype)


@numba.njit(error_model="numpy", **_UNWRAPPED)
def _rare_number(address, index, dtype):
    if dtype == FLOAT64:
        return floats(address)[index]
    bits, width = 0, WIDTHS[dtype]
    for byte in range(width):
        bits |= np.int64(bytes_at(address)[index * width + byte]) << 8 * byte
    if dtype == BFLOAT16:
        return np.float64(float_of_bits(bits << 16))
    if dtype == FLOAT16:
        wide = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13
        if bits & 0x7C00 == 0x7C00:
            wide |= 0x7F800000
        return np.float64(float_of_bits(wide)) * 2.0**112  # the difference of the exponents' biases
    if INT8 <= dtype <= INT64:
        return np.float64(bits << 64 - 8 * width >> 64 - 8 * width)
    return np.float64(np.uint64(bits))
