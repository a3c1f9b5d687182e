"""Episodes, read in blocks of bounded size, one block ahead of whoever uses them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from gpubuf.datasets.align import FLAGS, Run, Span, Steps, align
from gpubuf.datasets.columns import File, Shape, blaming
from gpubuf.work import in_parallel

BLOCK_BYTES = 32 << 20  # a block is larger only if it is one episode
STEP_OVERHEAD = 48  # bytes of indices that aligning a step can take


class Spec(NamedTuple):
    """What one step of a field looks like. `layout` is set for pixels alone."""

    shape: Shape
    dtype: np.dtype
    layout: Literal["HWC", "CHW"] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Block(NamedTuple):
    spans: list[Span]
    steps: Steps


def plan(runs: Sequence[Run], chosen: np.ndarray, limit: int) -> list[list[Span]]:
    """Cut the episodes marked in `chosen` into blocks of at most `limit` steps, or one episode."""
    blocks: list[list[Span]] = []
    room, marks = 0, iter(chosen.tolist())
    for run in runs:
        for episode, (steps, wanted) in enumerate(zip(run.steps.tolist(), marks, strict=False)):
            if not wanted:
                continue
            if steps > room:
                blocks.append([])
                room = limit
            room -= steps
            spans = blocks[-1]
            if spans and spans[-1].run is run and spans[-1].last == episode:
                spans[-1].last += 1
            else:
                spans.append(Span(run, episode, episode + 1))
    return blocks


def load(spans: list[Span], specs: Mapping[str, Spec], keep_open: set[File]) -> Block:
    offsets = [0, *itertools.accumulate(int(span.steps.sum()) for span in spans)]
    with blaming(spans[0].run.where):
        steps = {
            name: (np.zeros if name in FLAGS else np.empty)((offsets[-1], *spec.shape), spec.dtype)
            for name, spec in specs.items()
        }
    # Spans that share a file make one job, because a compressed file is read front to back.
    jobs: list[tuple[list[int], set[File]]] = []
    for index, span in enumerate(spans):
        files = span.files
        if not jobs or not (files & jobs[-1][1] or span.run is spans[index - 1].run):
            jobs.append(([], set()))
        jobs[-1][0].append(index)
        jobs[-1][1].update(files)

    def read(job: tuple[list[int], set[File]]) -> None:
        for i in job[0]:
            align(spans[i], {k: array[offsets[i] : offsets[i + 1]] for k, array in steps.items()})
        for file in job[1] - keep_open:
            file.verify()
            file.close()

    in_parallel(read, jobs, enabled=all(file.overlaps for file in jobs[0][1]))
    return Block(spans, steps)


def stream(runs: Sequence[Run], chosen: np.ndarray, specs: Mapping[str, Spec]) -> Iterator[Block]:
    """The episodes marked in bool `chosen`. Drop each block before asking for the next."""
    limit = BLOCK_BYTES // (sum(spec.nbytes for spec in specs.values()) + STEP_OVERHEAD)
    blocks = plan(runs, chosen, limit)
    sizes = [sum(int(span.steps.sum()) for span in spans) for spans in blocks]

    def load_block(index: int) -> Block:
        needed_next = blocks[index + 1][0].files if index + 1 < len(blocks) else set()
        return load(blocks[index], specs, needed_next)

    index = 0
    try:
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for index in range(len(blocks)):
                current = [ahead.result() if ahead else load_block(index)]
                fits = index + 1 < len(blocks) and sizes[index] + sizes[index + 1] <= 3 * limit
                ahead = reader.submit(load_block, index + 1) if fits else None
                yield current.pop()  # so that this frame holds no reference meanwhile
    finally:
        for span in itertools.chain(*blocks[index : index + 3]):
            for file in span.files:
                file.close()
