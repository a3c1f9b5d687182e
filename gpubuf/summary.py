"""What a buffer holds, for people to read."""

from typing import NamedTuple

import numpy as np
import torch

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
