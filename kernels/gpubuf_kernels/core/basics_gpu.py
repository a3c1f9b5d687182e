"""Device functions that all Triton kernels use: addresses, phases, random numbers and flags."""

import triton
import triton.language as tl

from gpubuf_kernels.core import structs

GOLDEN, MIX_1, MIX_2 = map(tl.constexpr, (structs.GOLDEN, structs.MIX_1, structs.MIX_2))
KEY, USED, AUGMENTED = map(tl.constexpr, (structs.KEY, structs.USED, structs.AUGMENTED))
RANDOM_BITS = tl.constexpr(structs.RANDOM_BITS)
UNIT = tl.constexpr(2.0**-structs.RANDOM_BITS)


@triton.jit
def pointer(address, dtype: tl.constexpr, ALIGNMENT: tl.constexpr = 0):
    """An address, or a pointer of any type, as a pointer to `dtype`.

    An ALIGNMENT in bytes allows wide accesses. Triton would drop a hint given outside this call.
    """
    found = tl.cast(address, tl.int64).to(tl.pointer_type(dtype))
    if ALIGNMENT > 0:
        found = tl.multiple_of(found, ALIGNMENT)
    return found


@triton.jit
def ints(address):
    return pointer(address, tl.int64)


@triton.jit
def array(memory, rows, PLACE: tl.constexpr, dtype: tl.constexpr = tl.int64):
    """The array that lies PLACE bytes for each row into some memory."""
    return pointer(memory + (tl.cast(rows, tl.int64) + 15) // 16 * 16 * PLACE, dtype)


@triton.jit
def scratch(call, PLACE: tl.constexpr, dtype: tl.constexpr = tl.int64):
    """An array that the plan leaves for the gather. Both have the rows and its memory as words."""
    return array(call[1], call[0], PLACE, dtype)


@triton.jit
def is_given(address, mask):
    """The mask, or all false for the address 0."""
    return mask & (tl.zeros(mask.shape, tl.int64) + address != 0)


@triton.jit
def items(program, BLOCK: tl.constexpr):
    """int64 [BLOCK]: a program's share of a range."""
    return tl.cast(program, tl.int64) * BLOCK + tl.arange(0, BLOCK)


# A kernel whose work comes in phases is still one launch. Programs take their roles in the order
# in which they start, so one that waits for an earlier phase waits only for programs that run.


@triton.jit
def take_turn(at):
    return tl.atomic_add(at[0], 1, sem="relaxed")


@triton.jit
def wait_for(at, turns):
    """Wait until the programs of the first `turns` turns have finished."""
    while tl.atomic_add(at[0] + 1, 0, sem="acquire") < turns:
        pass
    tl.debug_barrier()


@triton.jit
def finish(at):
    """Every program calls this last. It is true in the one that finishes after all others."""
    tl.debug_barrier()
    last = tl.atomic_add(at[0] + 1, 1, sem="acq_rel") == tl.num_programs(0) - 1
    tl.store(at[0], 0, last)
    tl.store(at[0] + 1, 0, last)
    return last


@triton.jit
def _shifted(bits, SHIFT: tl.constexpr):
    return (bits.to(tl.uint64) >> SHIFT).to(tl.int64)


@triton.jit
def hashed(key, number):
    """Random integers below 2^53."""
    bits = number * GOLDEN + key
    bits = (bits ^ _shifted(bits, 30)) * MIX_1
    bits = (bits ^ _shifted(bits, 27)) * MIX_2
    return _shifted(bits ^ _shifted(bits, 31), 64 - RANDOM_BITS)


@triton.jit
def random_bits(state, number):
    """The numbers that lie this far beyond those used so far."""
    return hashed(tl.load(state + KEY), tl.load(state + USED) + number)


@triton.jit
def random_fractions(state, number):
    return random_bits(state, number).to(tl.float64) * UNIT


@triton.jit
def advance(counter, by):
    """Only the last program to finish may call this."""
    tl.atomic_add(counter, tl.cast(by, tl.int64), sem="relaxed")


@triton.jit
def flag_bits(address, index, mask, F: tl.constexpr):
    return tl.load(pointer(address, F.bits) + index, mask, 0).to(tl.int64) & F.magnitude


@triton.jit
def is_set(address, index, mask, F: tl.constexpr):
    return flag_bits(address, index, mask, F) != 0


@triton.jit
def set_flag(at, row, truth, mask, F: tl.constexpr):
    """Write to a flag's ring, if the buffer has that field."""
    if F.ring is not None:
        tl.store(pointer(at[F.ring], F.bits) + row, truth.to(tl.int64) * F.one, mask)


@triton.jit
def numbers(address, index, mask, other, N: tl.constexpr):
    found = tl.load(pointer(address, N.dtype) + index, mask)
    if N.dtype.is_floating() and N.dtype.primitive_bitwidth < 32:
        found = found.to(tl.float32)
    return tl.where(mask, found.to(tl.float64), other)


@triton.jit
def power(base, exponent):
    return tl.exp(exponent * tl.log(base))


@triton.jit
def exact(NUMBER: tl.constexpr):
    """A float64 constant. A plain one would first be rounded to float32."""
    return tl.full((), NUMBER, tl.float64)
