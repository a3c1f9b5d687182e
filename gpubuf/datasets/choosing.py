"""Which episodes are read: `episodes=`, and then `shard=`."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpubuf import _arguments as arguments
from gpubuf._threads import progress
from gpubuf.datasets.align import Run, Unopened

EpisodeNumbers = Iterable[int] | str | None


class Choice(NamedTuple):
    """The episodes to read, in order."""

    runs: list[Run]  # also those of other shards, so that every rank finds the same fields
    run: np.ndarray  # for each episode, its place in `runs`
    episode: np.ndarray  # and its place in that run
    steps: np.ndarray


def numbered(where: str, numbers: np.ndarray, episodes: Iterable[int]) -> np.ndarray:
    """The place of each of `episodes` among the sorted `numbers`."""
    if not isinstance(episodes, Iterable):
        raise TypeError(f"episodes must be a sequence of numbers or a split, not {episodes!r}")
    places = []
    for episode in episodes.tolist() if hasattr(episodes, "tolist") else episodes:
        if isinstance(episode, bool | np.bool_):
            raise TypeError("episodes must be numbers, not a mask; pass np.flatnonzero(mask)")
        number = arguments.integer("each of episodes", episode, 0)
        if number > numbers[-1] or numbers[place := numbers.searchsorted(number)] != number:
            raise ValueError(
                f"{where}: has no episode {number}; its {len(numbers):,} episodes are numbered "
                f"from {numbers[0]} to {numbers[-1]}"
            )
        places.append(place)
    return np.array(places, int)


def splits_of(entries: Sequence[Run | Unopened]) -> list[str]:
    return sorted({split for entry in entries for split in entry.splits})


def choose(
    where: str,
    entries: Sequence[Run | Unopened],
    episodes: EpisodeNumbers,
    shard: tuple[int, int] | None,
) -> Choice:
    rank, world_size = map(operator.index, (0, 1) if shard is None else shard)
    if not 0 <= rank < world_size:
        raise ValueError(f"shard=(rank, world_size) needs 0 <= rank < world_size, not {shard}")
    counts = np.array([len(e.lengths) if isinstance(e, Run) else 1 for e in entries])
    firsts = counts.cumsum() - counts
    entry = np.repeat(np.arange(len(entries)), counts)
    index = np.arange(len(entry)) - firsts[entry]
    if episodes is None:
        chosen = np.arange(len(entry))
    elif isinstance(episodes, str):
        if episodes not in (known := splits_of(entries)):
            raise ValueError(f"{where}: has no split {episodes!r}; it has {known or 'none'}")
        chosen = np.flatnonzero(np.array([episodes in e.splits for e in entries])[entry])
    else:
        own = [e.number if isinstance(e, Unopened) else None for e in entries]
        numbers = [first if n is None else n for first, n in zip(firsts, own, strict=True)]
        chosen = numbered(where, np.array(numbers)[entry] + index, episodes)
    if not len(chosen):
        raise ValueError("episodes= names no episode")

    ours = chosen[rank::world_size]
    opened = {*entry[ours].tolist()} or {int(entry[chosen[0]])}  # an empty shard has fields too
    kept = [i for i in np.unique(entry[chosen]) if i in opened or isinstance(entries[i], Run)]
    runs = []
    with progress("scanning", len(kept), "episode") as bar:
        for place in kept:
            runs.append(e if isinstance(e := entries[place], Run) else e.open())
            bar.update()
    run = np.searchsorted(kept, entry[ours])
    places = (counts[kept].cumsum() - counts[kept])[run] + index[ours]
    return Choice(runs, run, index[ours], np.concatenate([r.steps for r in runs])[places])
