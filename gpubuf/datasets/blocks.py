"""The chosen episodes' steps, read in blocks, one block ahead of whoever uses them."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from gpubuf.datasets.align import Steps, align
from gpubuf.datasets.casting import host_dtype
from gpubuf.datasets.choosing import Choice
from gpubuf.datasets.containers.column import Column, File, run_copies, verify_and_close
from gpubuf.datasets.frames import as_frames
from gpubuf.fields import AnyField, Image

STEP_BLOCK_BYTES = 32 << 20
STEP_OVERHEAD = 96  # bytes of indices that aligning a step can take


class Blocks:
    """Steps are counted through all the chosen episodes, and any range of them can be read."""

    def __init__(self, choice: Choice, fields: Mapping[str, AnyField]) -> None:
        self.choice, self.fields = choice, fields
        self.edges = np.concatenate([[0], choice.steps.cumsum()])  # of the episodes
        step_bytes = sum(field.nbytes for field in fields.values()) + STEP_OVERHEAD
        self.most_steps = max(1, STEP_BLOCK_BYTES // step_bytes)
        self._open: set[File] = set()

    def anywhere(self, start: int, stop: int) -> list[range]:
        """Blocks for steps `start` to `stop`, which end wherever they are full."""
        return [range(*ends) for ends in pairwise([*range(start, stop, self.most_steps), stop])]

    def between_episodes(self, start: int, stop: int) -> list[range]:
        """Blocks of the whole episodes that those steps touch. One long episode can be a block."""
        cuts = [int(self.edges.searchsorted(start, "right")) - 1]
        last = int(self.edges.searchsorted(stop))
        while cuts[-1] < last:
            full = int(self.edges.searchsorted(self.edges[cuts[-1]] + self.most_steps, "right")) - 1
            cuts.append(min(last, max(full, cuts[-1] + 1)))
        return [range(*ends) for ends in pairwise(self.edges[cuts].tolist())]

    def _prepare(self, name: str, column: Column) -> Column:
        field = self.fields[name]
        return as_frames(column, field) if isinstance(field, Image) else column

    def _load(self, block: range, last: bool) -> Steps:
        steps = {
            name: np.zeros((len(block), *field.shape), host_dtype(field.dtype))
            for name, field in self.fields.items()
        }
        for piece in self.anywhere(block.start, block.stop):  # one, unless an episode is longer
            part = slice(piece.start - block.start, piece.stop - block.start)
            ends = last and piece.stop == block.stop
            self._fill(piece, {name: rows[part] for name, rows in steps.items()}, ends)
        return steps

    def _fill(self, block: range, steps: Steps, last: bool) -> None:
        numbers = np.arange(block.start, block.stop)
        episodes = self.edges.searchsorted(numbers, "right") - 1
        times, runs = numbers - self.edges[episodes], self.choice.run[episodes]
        copies, unfinished = [], set()
        for low, high in pairwise([0, *(np.flatnonzero(np.diff(runs)) + 1), len(block)]):
            run, out = self.choice.runs[runs[low]], {k: v[low:high] for k, v in steps.items()}
            indices = self.choice.episode[episodes[low:high]]
            planned = list(align(run, indices, times[low:high], out, self._prepare))
            copies += [copy for column in planned for copy in column]
            # The next block goes on where each column stops, and a compressed file cannot jump.
            unfinished = {column[-1].segment.file for column in planned if column and not last}
        for file in self._open - {copy.segment.file for copy in copies}:
            verify_and_close(file)
        self._open = unfinished
        run_copies(copies, keep_open=unfinished)

    def read(self, blocks: Sequence[range]) -> Generator[Steps, None, None]:
        """Each block as arrays `[steps, ...]`. Drop one before asking for the next."""

        def load(index: int) -> Steps:
            return self._load(blocks[index], last=index + 1 == len(blocks))

        try:
            with ThreadPoolExecutor(1) as reader:
                ahead = None
                for index in range(len(blocks)):
                    current = [(ahead or reader.submit(load, index)).result()]
                    pair = blocks[index : index + 2]
                    fits = len(pair) == 2 and sum(map(len, pair)) <= 3 * self.most_steps
                    ahead = reader.submit(load, index + 1) if fits else None
                    yield current.pop()  # so that this frame holds no reference meanwhile
        finally:
            while self._open:
                self._open.pop().close()
