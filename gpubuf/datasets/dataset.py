"""A scanned source: its chosen episodes, their fields, and their steps."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf.datasets import frames
from gpubuf.datasets.align import STEP_FLAGS, Steps
from gpubuf.datasets.blocks import Blocks
from gpubuf.datasets.casting import UserArray, as_numpy, exactly
from gpubuf.datasets.choosing import Choice, EpisodeNumbers, choose, splits_of
from gpubuf.datasets.containers.column import NUMERIC, Column, common_type
from gpubuf.datasets.naming import Names
from gpubuf.datasets.refusals import blaming
from gpubuf.datasets.sources import Source, scan
from gpubuf.fields import AnyField, Field, Image

Relabel = Callable[[Steps], UserArray]


def checked_size(size: Sequence[int]) -> frames.FrameSize:
    if np.shape(size) != (2,):
        raise ValueError(f"size must be (height, width), not {size!r}")
    height, width = (arguments.integer("each of size", side, 1, 1 << 14) for side in size)
    return height, width


class Dataset:
    """A source whose headers have been read. The options are those of `read_episodes`."""

    def __init__(
        self,
        source: Source,
        format: str | None = None,
        episodes: EpisodeNumbers = None,
        keys: Collection[str] | None = None,
        rename: Mapping[str, str] | None = None,
        images: Collection[str] | None = None,
        size: frames.FrameSize | None = None,
        relabel: Relabel | None = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        self.size = None if size is None else checked_size(size)
        self.relabel = relabel
        with ExitStack() as cleanup:
            self.where, self.format, self.paths, entries = scan(source, format, cleanup)
            self.choice = choose(self.where, entries, episodes, shard)
        self.splits = splits_of(entries)
        self.runs, self.lengths = self.choice.runs, self.choice.steps
        self.names = Names(self.where, self.runs, rename or {}, ["reward"] if relabel else [])
        self.images = None if images is None else self.names.sources(images)
        self._keys = keys
        self.names.sources(() if keys is None else keys)  # a wrong key is an error even if unused

    @cached_property
    def delivered(self) -> dict[str, str]:
        """The names that `keys` and `rename` ask for, each with its source."""
        return self.names.delivered(self._keys, also=self.images or ())

    def fields(self, sources: Collection[str], plain: Collection[str] = ()) -> dict[str, AnyField]:
        """Check these sources in every file, and describe them. Those in `plain` may be floats."""
        fields: dict[str, AnyField] = {}
        for name in sources:
            unread = name == "reward" and not all(name in run.results for run in self.runs)
            if name not in STEP_FLAGS and not (unread and self.relabel):
                column = self._checked(name)
                with blaming(f"{self.runs[0].where}, {name!r}"):
                    field = self._field(name, column, name in plain)
                    if isinstance(field, Image) and self.size:
                        field = frames.resized(field, self.size)
                fields[name] = field
        return fields | dict.fromkeys(STEP_FLAGS, Field((), torch.bool))

    def _checked(self, name: str) -> Column:
        """A column of the shape and dtype that hold this source in every run."""
        columns = [run.checked(name) for run in self.runs]
        for file in dict.fromkeys(file for column in columns for file in column.files):
            with blaming(file.path):
                file.check_present()
        return common_type(columns)

    def _field(self, name: str, column: Column, plain: bool) -> AnyField:
        run = self.runs[0]
        declared = run.declared.get(name)
        if any(other.declared.get(name) != declared for other in self.runs):
            declared = column.field  # the files differ in width
        if self.images is not None:
            if name not in self.images:
                return declared if isinstance(declared, Field) else column.field
            if not isinstance(declared, Image):
                return frames.image_for(column.shape, run.layout)
        if declared is not None:
            return declared
        if name in run.observations and frames.looks_like_frames(column):
            return frames.image_for(column.shape, run.layout)
        if column.dtype != np.uint8 and not plain and frames.looks_like_colour(name, column):
            raise frames.not_bytes(run.where, name, column.dtype)
        return column.field

    def steps(
        self, fields: Mapping[str, AnyField], start: int, stop: int
    ) -> Generator[Steps, None, None]:
        """Steps `start` to `stop` of the chosen episodes, in blocks, under their source names.

        An episode that is cut at either end gets its flags there.
        """
        reader = Blocks(self.choice, fields)
        blocks = (reader.between_episodes if self.relabel else reader.anywhere)(start, stop)
        with closing(reader.read(blocks)) as loaded:
            for block in blocks:
                part = slice(max(0, start - block.start), stop - block.start)
                steps = {key: rows[part] for key, rows in self._relabelled(next(loaded)).items()}
                steps["is_first"][0] |= block.start <= start
                if block.stop >= stop:
                    steps["truncated"][-1] |= not (steps["is_last"][-1] or steps["terminated"][-1])
                    steps["is_last"][-1] = True
                yield steps
                del steps

    def episodes(
        self, names: Mapping[str, str], among: np.ndarray | slice = slice(None)
    ) -> Iterator[Steps]:
        """The chosen episodes, or those of them that `among` picks, with these names."""
        choice = Choice(self.runs, *(values[among] for values in self.choice[1:]))
        reader = Blocks(choice, self.fields(names.values()))

        def split() -> Iterator[Steps]:
            with closing(reader.read(reader.between_episodes(0, reader.edges[-1]))) as blocks:
                for block in map(self._relabelled, blocks):
                    parts = episode_slices(block)
                    # Copied out of a shared block, so that keeping one does not keep them all.
                    own = np.copy if len(parts) > 1 else np.asarray
                    for part in parts:
                        yield {name: own(block[source][part]) for name, source in names.items()}
                    del block

        return split()

    def _relabelled(self, block: Steps) -> Steps:
        if self.relabel is None:
            return block
        rewards = np.empty(len(block["is_last"]), np.float32)
        for part in episode_slices(block):
            episode = {n: block[s][part] for n, s in self.delivered.items() if s in block}
            new, steps = as_numpy(self.relabel(episode)), part.stop - part.start
            if new.shape not in ((steps,), (steps, 1)) or new.dtype.kind not in NUMERIC:
                raise ValueError(
                    f"relabel must return a number for each of the episode's {steps} steps, "
                    f"but gave {new.dtype} {new.shape}"
                )
            acted = block["terminated"][part.stop - 1] or block["truncated"][part.stop - 1]
            new = np.append(new.reshape(-1)[:-1], new.flat[-1] if acted else 0)
            with blaming("what relabel returned"):
                rewards[part] = exactly(new, torch.float32)
        return block | {"reward": rewards}


def episode_slices(block: Steps) -> list[slice]:
    stops = (np.flatnonzero(block["is_last"]) + 1).tolist()
    return [slice(*ends) for ends in pairwise([0, *stops])]
