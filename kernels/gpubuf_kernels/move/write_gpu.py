"""Adding and overwriting in Triton: first decide where each row goes, then scatter them all."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpubuf_kernels.codec.encode_gpu import encode, encoder_sizes
from gpubuf_kernels.core.basics_gpu import array, finish, ints, is_given, items, take_turn, wait_for
from gpubuf_kernels.core.launch_gpu import Kernel
from gpubuf_kernels.core.structs import padded, power_of_two
from gpubuf_kernels.ledger.account_gpu import LANES, LENGTH, POSITIONS, SIZE, TARGETS, account
from gpubuf_kernels.ledger.cursors_gpu import BLOCK, live
from gpubuf_kernels.move.tiles_gpu import (
    Tiling,
    copy_tile,
    frame_tile,
    load_word,
    programs_for,
    transposed,
    words_at,
)
from gpubuf_kernels.move.write import Append, Overwrite, Write

CLAIM = tl.constexpr(1 << 30)  # above every epoch


class _Job(NamedTuple):
    write: Write
    tiling: Tiling

    @classmethod
    def of(cls, write: Write) -> "_Job":
        if not write.channels:
            return cls(write, Tiling.for_copies(write.width))
        pixels = write.width // write.channels
        word = 1 if pixels % 4 else 4
        return cls(write, Tiling.of(word, pixels // word, word, 256))


@triton.jit
def _places(at, call, work, row, size, plain, J: tl.constexpr):
    """Where rows come from and go to, whether they go anywhere, and whether they are given."""
    W: tl.constexpr = J.write
    if W.archive is None:
        target = tl.load(array(work, size, TARGETS) + row, row < size, -1)
        ring = words_at(at[W.ring], J.tiling)
    else:
        target = tl.load(array(work, size, POSITIONS) + row, row < size, -1)
        ring = words_at(array(work, size, W.staged), J.tiling)
    words: tl.constexpr = W.width // J.tiling.word
    values, finals = words_at(call[W.values], J.tiling), words_at(call[W.finals], J.tiling)
    source = tl.where(row < plain, values, finals) + tl.where(row < plain, row, row - plain) * words
    given = (row < plain) | is_given(call[W.finals], row >= plain)
    return source, ring + target * words, target >= 0, given


@triton.jit
def _scatter(at, call, work, program, size, plain, J: tl.constexpr):
    """Do this job's share, if `program` is one of its own. Returns its number among the rest."""
    W: tl.constexpr = J.write
    T: tl.constexpr = J.tiling
    programs = programs_for(size, T)
    if (program >= 0) & (program < programs):
        if W.channels == 0:
            row, column = copy_tile(program, T)
            source, target, kept, given = _places(at, call, work, row, size, plain, J)
            inside = kept & (column < T.words)
            words = tl.load(source + column, inside & given, 0)
            tl.store(target + column, words, inside)
        else:
            row, column = frame_tile(program, T)
            source, target, kept, given = _places(at, call, work, row, size, plain, J)
            inside, words = kept & (column < T.words), ()
            for j in tl.static_range(W.channels):
                word = load_word(source + (column * W.channels + j), inside & given, T)
                words = words + (word,)
            words = transposed(words, T.word, False)
            for j in tl.static_range(W.channels):
                tl.store(target + (j * T.words + column), words[j], inside)
    return program - programs


@triton.jit
def _scatter_all(at, call, work, turn, before, size, plain, JOBS: tl.constexpr):
    """The phase after the first `before` turns. Returns the turn at which it ends."""
    after = before
    for j in tl.static_range(len(JOBS)):
        after += programs_for(size, JOBS[j].tiling)
    if (turn >= before) & (turn < after):
        wait_for(at, before)
        program = turn - before
        for j in tl.static_range(len(JOBS)):
            program = _scatter(at, call, work, program, size, plain, JOBS[j])
    return after


class _Appending(NamedTuple):
    append: Append
    jobs: tuple[_Job, ...]
    lanes: int  # envs in a tile of the accounting
    steps: int  # of each env in it


@triton.jit
def _append(at, call, work, C: tl.constexpr):
    size, lanes = tl.cast(call[SIZE], tl.int64), tl.cast(call[LANES], tl.int64)
    turn, before = take_turn(at).to(tl.int64), tl.cdiv(lanes, C.lanes)
    if turn < before:
        account(at, call, work, items(turn, C.lanes), C.append, C.steps)
    before = _scatter_all(at, call, work, turn, before, size, lanes * call[LENGTH], C.jobs)
    for j in tl.static_range(len(C.jobs)):
        if C.jobs[j].write.archive is not None:
            before = encode(at, call, work, turn, before, C.append, C.jobs[j].write)
    finish(at)


def append(struct: Append) -> Kernel:
    jobs = tuple(map(_Job.of, struct.writes))
    # With fewer lanes than threads, Triton 3.6 fails to lay out a tile of one step.
    lanes = 128 if struct.single else min(power_of_two(struct.cursors.envs), 4)
    tuned = _Appending(struct, jobs, lanes, 1 if struct.single else 256)
    geometries = [write.archive.geometry for write in struct.writes if write.archive is not None]

    def sizes(size: int, count: int) -> tuple[int, int]:
        encoders = [encoder_sizes(geometry, size, count) for geometry in geometries]
        programs = -(-count // lanes) + sum(job.tiling.programs(size) for job in jobs)
        work = padded(size) * struct.work + max((nbytes for _, nbytes in encoders), default=0)
        return programs + sum(more for more, _ in encoders), work

    return Kernel(_append, tuned, sizes)


class _Overwriting(NamedTuple):
    overwrite: Overwrite
    jobs: tuple[_Job, ...]


@triton.jit
def _overwrite(at, call, work, C: tl.constexpr):
    """Each given row claims its step's stamp with its own number, and the highest wins."""
    S: tl.constexpr = C.overwrite
    turn, size = take_turn(at).to(tl.int64), tl.cast(call[0], tl.int64)
    width = tl.cdiv(size, BLOCK)
    if turn < 2 * width:
        row = items(turn % width, BLOCK)
        ids = live(at, tl.load(ints(call[1]) + row, row < size, -1), S.cursors)
        target, claim = ids % at[S.cursors.capacity], (row + CLAIM).to(tl.int32)
        if turn < width:
            tl.atomic_max(at[S.writes[0].stamps] + target, claim, ids >= 0, "relaxed")
        else:
            wait_for(at, width)
            won = tl.load(at[S.writes[0].stamps] + target, ids >= 0, 0) == claim
            tl.store(array(work, size, TARGETS) + row, tl.where(won, target, -1), row < size)
            tl.debug_barrier()  # every thread that holds a row has seen its claim
            for j in tl.static_range(len(S.writes)):
                tl.store(at[S.writes[j].stamps] + target, tl.load(at[S.epoch]), won)
    _scatter_all(at, call, work, turn, 2 * width, size, size, C.jobs)
    finish(at)


def overwrite(struct: Overwrite) -> Kernel:
    jobs = tuple(map(_Job.of, struct.writes))

    def sizes(size: int) -> tuple[int, int]:
        return 2 * -(-size // BLOCK.value) + sum(j.tiling.programs(size) for j in jobs), 8 * size

    return Kernel(_overwrite, _Overwriting(struct, jobs), sizes)
