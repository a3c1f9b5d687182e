"""What a buffer holds, for people to read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from gpubuf.fields import Image, Store
from gpubuf.storage import Storage
from gpubuf_kernels.arrays import NUMPY, to_numpy


class Episodes(NamedTuple):
    """The live part of each episode, env by env. Without flags, each env is one episode."""

    firsts: np.ndarray  # ids
    lengths: np.ndarray
    returns: np.ndarray | None  # sums of all the reward's values


def episodes_of(storage: Storage) -> Episodes:
    """This reads every live step's reward. The caller holds the guard."""
    ledger, xp = storage.ledger, storage.backend.xp
    oldest, rewarded = to_numpy(ledger.oldest), "reward" in storage.columns
    parts = [(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))]
    for ids in ledger.live_ids(1 << 16):
        firsts = oldest[ids % ledger.envs]
        if ledger.episodic:
            firsts = np.maximum(firsts, to_numpy(ledger.episodes(xp.asarray(ids))[0]))
        rewards = np.zeros(len(ids))
        if rewarded:
            rewards = NUMPY.cast(storage.read_to_host("reward", ids), torch.float64)
        parts.append(_totals(firsts, np.ones(len(ids)), rewards.reshape(len(ids), -1).sum(1)))
    firsts, lengths, returns = _totals(*map(np.concatenate, zip(*parts, strict=True)))
    order = (firsts % ledger.envs).argsort(kind="stable")
    return Episodes(firsts[order], lengths[order].astype(int), returns[order] if rewarded else None)


def _totals(
    keys: np.ndarray, lengths: np.ndarray, returns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    distinct, groups = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(groups, lengths), np.bincount(groups, returns)


def spread(values: np.ndarray) -> str:
    parts = {"mean": values.mean(), "min": values.min(), "median": np.median(values)}
    return ", ".join(f"{name} {v:,.6g}" for name, v in (parts | {"max": values.max()}).items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def contents(storage: Storage, store: Store) -> Iterator[str]:
    """A line for each field, then the episodes. The caller holds the guard."""
    filled = storage.ledger.count() > 0
    for name, column in storage.columns.items():
        field = column.field
        kind = f"Image {field.layout}" if isinstance(field, Image) else str(field.dtype)
        parts = [f"{name!r}: {kind.removeprefix('torch.')} {list(field.shape)}"]
        if (field.store or store) != "device":
            parts.append(f"in {field.store or store}")
        if name in storage.compressed and filled:
            parts.append(f"compressed {storage.compressed[name].ratio():.1f} times")
        yield ", ".join(parts)
    if storage.ledger.episodic and filled:
        _, lengths, returns = episodes_of(storage)
        yield f"{counted(len(lengths), 'episode')}: {spread(lengths)} steps"
        if returns is not None:
            yield f"returns: {spread(returns)}"
