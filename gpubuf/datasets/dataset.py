"""A scanned dataset: which fields it gives, under which names, and its episodes."""

import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gpubuf.datasets.align import FLAGS, Run, Steps
from gpubuf.datasets.catalog import Paths, find_files, scan
from gpubuf.datasets.columns import NUMERIC, Column, common_type
from gpubuf.datasets.stream import Block, Spec, stream
from gpubuf.errors import FormatError

Relabel = Callable[[Steps], Any]

PIXEL_NAME = re.compile(r"obs|.*(image|rgb|pixels)[^/]*")
ALWAYS = re.compile("|".join([*FLAGS, "reward", "action(/.*)?"]))
SMALLEST_GREY = 32  # a smaller matrix of bytes is more likely a grid of symbols


def pixel_spec(run: Run, column: Column) -> Spec:
    """The column's spec, with a layout if its rows are shaped like frames."""
    shape, dtype = column.shape, column.dtype
    if len(shape) == 2 and min(shape) >= SMALLEST_GREY and dtype == np.uint8:
        return Spec((*shape, 1), dtype, "HWC")
    if len(shape) != 3:
        return Spec(shape, dtype)
    if shape[0] <= 4 < shape[2]:
        return Spec(shape, dtype, "CHW")
    if shape[2] <= 4 < shape[0]:
        return Spec(shape, dtype, "HWC")
    return Spec(shape, dtype, run.layout or "HWC")


def not_bytes(where: str, name: str, dtype: np.dtype) -> FormatError:
    return FormatError(
        f"{where}: {name!r} holds {dtype} pixels, where uint8 bytes from 0 to 255 are expected. "
        "Floats in [0, 1] must be multiplied by 255 and saved as uint8"
    )


class Dataset:
    """Files whose headers have been read. The options are those of `read_episodes`.

    Fields go by the names that the formats give them until they leave: `names` maps each
    delivered name to that source.
    """

    def __init__(
        self,
        path: Paths,
        format: str | None = None,
        keys: Collection[str] | None = None,
        rename: Mapping[str, str] | None = None,
        relabel: Relabel | None = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        rank, world_size = map(operator.index, (0, 1) if shard is None else shard)
        if not 0 <= rank < world_size:
            raise ValueError(f"shard=(rank, world_size) needs 0 <= rank < world_size, not {shard}")
        self.files = find_files(path)
        self.format, self.runs = scan(self.files, format)
        self.where = str(self.files[0]) + (" and the files after it" if self.files[1:] else "")
        self.relabel = relabel
        self.lengths = np.concatenate([run.steps for run in self.runs])  # of every episode
        self.chosen = np.zeros(len(self.lengths), bool)
        self.chosen[rank::world_size] = True

        self._usual: dict[str, Column | None] = {}
        extras: dict[str, Column] = {}
        for run in self.runs:
            self._usual.update(run.observations | run.results)
            extras.update(run.extras)
        self._usual |= dict.fromkeys([*(["reward"] if relabel else []), *FLAGS])
        self.available = self._renamed(list(self._usual | extras), rename or {})
        self._keys = [keys] if isinstance(keys, str) else keys
        self._named = {name for key in self._keys or () for name in self._select(key)}

    def _source(self, key: str, sources: Collection[str]) -> str | None:
        """The field called `key`, by its own name or an observation's name in the file."""
        if key in sources:
            return key
        observations = self.runs[0].observations.items()
        found = [name for name, c in observations if f"/{c.pieces[0].key}".endswith(f"/{key}")]
        return found[0] if len(found) == 1 else None

    def _renamed(self, sources: list[str], rename: Mapping[str, str]) -> dict[str, str]:
        names = {}
        for key, name in rename.items():
            source = self._source(key, sources)
            if source is None:
                raise FormatError(f"{self.where}: has no {key!r} to rename; it has {sources}")
            names[source] = name
        # An extra that was not asked for gives way to a field that takes its name.
        kept = [s for s in sources if s in names or s in self._usual or s not in names.values()]
        available = {names.get(source, source): source for source in kept}
        if len(available) < len(kept):
            raise ValueError(f"rename={dict(rename)} would give two fields the same name")
        return available

    def _select(self, key: str) -> list[str]:
        """The delivered names that an entry of `keys` stands for."""
        if key in self.available:
            return [key]
        source = self._source(key, self.available.values())
        found = [n for n, s in self.available.items() if s == source or s.startswith(f"{key}/")]
        if not found:
            raise FormatError(f"{self.where}: has no {key!r}; it has {list(self.available)}")
        return found

    def names(self) -> dict[str, str]:
        """The fields that `keys` and `rename` ask for, each with its source."""
        names = {}
        for name, source in self.available.items():
            if name in self._named or ALWAYS.fullmatch(source):
                names[name] = source
            elif self._keys is None and (source in self._usual or name != source):
                column = self._usual.get(source)
                if column is not None and column.dtype.kind in "SU":
                    warnings.warn(f"{self.where}: leaving out the text in {source!r}", stacklevel=3)
                else:
                    names[name] = source
        return names

    def specs(self, sources: Collection[str], floats: Collection[str] = ()) -> dict[str, Spec]:
        """Check these fields in every file, and describe them. Those in `floats` are no pixels."""
        found: dict[str, list[Column]] = {name: [] for name in sources if name not in FLAGS}
        if self.relabel and not all("reward" in run.results for run in self.runs):
            found.pop("reward", None)
        for run in self.runs:
            columns = run.columns
            for name, parts in found.items():
                if name not in columns:
                    raise FormatError(
                        f"{run.where}: has no {name!r}, which other episodes have; "
                        "name the fields to read with keys="
                    )
                run.check(name, columns[name])
                parts.append(columns[name])
        specs = {}
        for name, parts in found.items():
            run, column = self.runs[0], common_type(parts)
            spec = pixel_spec(run, column)
            if spec.dtype != np.uint8 or name not in run.observations:
                pixels = spec.layout and spec.shape[spec.layout.index("C")] in (1, 3, 4)
                if pixels and PIXEL_NAME.fullmatch(name) and not (run.typed or name in floats):
                    raise not_bytes(run.where, name, spec.dtype)
                spec = Spec(column.shape, column.dtype)
            specs[name] = spec
        return specs | dict.fromkeys(FLAGS, Spec((), np.dtype(bool)))

    def delivered(self, specs: Mapping[str, Spec]) -> dict[str, Spec]:
        """`specs` as the fields leave `blocks`."""
        return {**specs, **({"reward": Spec((), np.dtype("f4"))} if self.relabel else {})}

    def blocks(self, specs: Mapping[str, Spec], chosen: np.ndarray) -> Iterator[Block]:
        """The episodes marked in `chosen`, relabelled, under their source names."""
        names = self.names() if self.relabel else {}
        return map(lambda block: self._relabelled(block, names), stream(self.runs, chosen, specs))

    def _relabelled(self, block: Block, names: Mapping[str, str]) -> Block:
        if self.relabel is None:
            return block
        rewards = np.empty(len(block.steps["is_last"]), np.float32)
        closing = np.concatenate([span.closing for span in block.spans])
        for part, closes in zip(episode_slices(block), closing, strict=True):
            episode = {n: block.steps[s][part] for n, s in names.items() if s in block.steps}
            new = self.relabel(episode)
            new = np.asarray(new.detach().cpu() if hasattr(new, "detach") else new)
            steps = part.stop - part.start
            if new.shape not in ((steps,), (steps, 1)) or new.dtype.kind not in NUMERIC:
                raise ValueError(
                    f"relabel must return a number for each of the episode's {steps} steps, "
                    f"but gave {new.dtype} {new.shape}"
                )
            rewards[part] = new.reshape(-1)
            if closes:
                rewards[part.stop - 1] = 0
        return Block(block.spans, block.steps | {"reward": rewards})

    def episodes(self, names: Mapping[str, str], chosen: np.ndarray) -> Iterator[Steps]:
        blocks = self.blocks(self.specs(names.values()), chosen)

        def split() -> Iterator[Steps]:
            for block in blocks:
                parts = episode_slices(block)
                # Copied out of a shared block, so that keeping one episode does not keep them all.
                own = np.copy if len(parts) > 1 else np.asarray
                for part in parts:
                    yield {name: own(block.steps[source][part]) for name, source in names.items()}
                del block

        return split()


def episode_slices(block: Block) -> list[slice]:
    stops = np.concatenate([span.steps for span in block.spans]).cumsum().tolist()
    return list(map(slice, [0, *stops], stops))


def read_episodes(
    path: Paths,
    *,
    format: str | None = None,
    keys: Collection[str] | None = None,
    rename: Mapping[str, str] | None = None,
    relabel: Relabel | None = None,
    shard: tuple[int, int] | None = None,
) -> Iterator[Steps]:
    """Yield a dataset's episodes in order, each a dict of NumPy arrays `[steps, ...]`.

    Step t holds an observation, the `action` taken from it, and the `reward`, `terminated` and
    `truncated` that followed, with `is_first` and `is_last`. A final observation is a step of its
    own, with zeros for the action and its results.

    Args:
        path: a file, a folder, or a list of either.
        format: one of storm, exorl, vd4rl, macaw, dreamer, dreamerv3, d4rl, minari, robomimic,
            maniskill and ogbench. By default it is recognised from the files.
        keys: the fields to read besides the action, reward and flags. By default, all
            observations. A group's name, such as "infos", stands for everything in it.
        rename: `{name: new name}`.
        relabel: takes an episode and returns its new rewards, `[steps]`; reward t follows from
            state t + 1. The value for a final observation is replaced by 0.
        shard: `(rank, world_size)`, to keep every `world_size`-th episode.

    Raises:
        FormatError: a file cannot be read. Damaged headers are found by this call, and damaged
            values when their episode is reached.
    """
    dataset = Dataset(path, format, keys, rename, relabel, shard)
    return dataset.episodes(dataset.names(), dataset.chosen)
