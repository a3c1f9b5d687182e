"""The table of episodes, and statistics over their steps. The caller holds the lock."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch

from gpubuf._store import inputs
from gpubuf._store.ledger import Ledger, spans
from gpubuf._store.storage import BLOCK_BYTES, Storage
from gpubuf.errors import NotReady
from gpubuf.fields import is_result

CACHED_BYTES = 8 << 20  # of a block that the CPU goes over several times


class Episodes(NamedTuple):
    """The live part of each episode, by env and then by age. Without flags, an env is one."""

    firsts: torch.Tensor  # the ledger's ids of their oldest live steps
    lengths: torch.Tensor
    closed: torch.Tensor

    def rows(self, chosen: Any) -> "Episodes":
        return Episodes(*(column[chosen] for column in self))


def episodes_of(storage: Storage) -> Episodes:
    """This takes time in proportion to the episodes, not to their steps."""
    ledger = storage.ledger
    envs = (ledger.oldest < ledger.head).nonzero()[:, 0]
    oldest, head = ledger.oldest[envs], ledger.head[envs]
    if (bounds := ledger.cursors.bounds) is None:
        return Episodes(oldest, (head - oldest) // ledger.envs, envs < 0)
    rows = ledger.episode_rows(oldest)
    counts = (ledger.cursors.episode[envs] - rows) % ledger.capacity // ledger.envs + 1
    firsts, ends = bounds[spans(rows, counts, ledger.envs) % ledger.capacity].unbind(1)
    env = ends % ledger.envs
    firsts = firsts.clamp_min(ledger.oldest[env])
    closed = (ends < ledger.head[env]) | ledger.closed[env]
    return Episodes(firsts, (ends - firsts) // ledger.envs, closed)


def subset_steps(storage: Storage, subset: Any) -> torch.Tensor:
    """The ledger's ids [n] for the steps that a user's `subset=` names."""
    if not storage.ledger.episodic:
        raise ValueError(
            "subset= names episodes, so the buffer needs an 'is_first' or 'is_last' field"
        )
    subset = list(subset) if isinstance(subset, set | frozenset) else subset
    given = inputs.as_array("subset", subset, storage.device)
    if str(given.dtype).endswith("bool"):
        raise TypeError('subset= takes ids, not a mask: pass buffer.episodes()["id"][mask]')
    given = inputs.check_ids("subset", given, storage.device)
    ids = storage.ledger.live(given).reshape(-1)
    if not len(ids):
        raise ValueError("subset= names no episode")
    if (dead := ids < 0).any():
        public = given if isinstance(given, torch.Tensor) else torch.tensor(given.copy())
        ids[dead] = _survivors(storage.ledger, public.to(ids.device).reshape(-1)[dead])
    if unknown := int((ids < 0).sum()):
        raise ValueError(
            f"subset= must hold ids in episodes that have live steps, as buffer.episodes()['id'] "
            f"gives them, and {unknown} of its {len(ids)} are not: they are overwritten, another "
            "buffer's, or no ids. For episode numbers, pass buffer.episodes()['id'][numbers]."
        )
    return ids


def _survivors(ledger: Ledger, public: torch.Tensor) -> torch.Tensor:
    """For overwritten steps, the oldest live step of their episode, or -1."""
    env = public % ledger.envs
    oldest = ledger.oldest[env]
    ids = public - (ledger.public(oldest) - oldest)
    eaten = (ledger.episodes(oldest)[:, 0] <= ids) & (ids < oldest) & (oldest < ledger.head[env])
    return torch.where(eaten & (ledger.public(ids) == public), oldest, -1)


def _pieces(storage: Storage, key: str, episodes: Episodes) -> Iterator[tuple[int, Episodes]]:
    """Cut episodes into blocks. Each comes with the row of the first episode that it is part of."""
    through = episodes.lengths.cumsum(0)
    block = CACHED_BYTES if storage.device.on_host else BLOCK_BYTES
    size = max(1, block // 8 // prod(storage.fields[key].shape))
    edges = torch.arange(0, int(episodes.lengths.sum()) + size, size, device=through.device)
    for number, (low, high) in enumerate(pairwise(torch.searchsorted(through, edges).tolist())):
        firsts, lengths, closed = episodes.rows(slice(low, high + 1))
        before = through[low : high + 1] - lengths - number * size  # from the block's first step
        begin, end = (-before).clamp_min(0), lengths.clamp_max(size - before)
        yield low, Episodes(firsts + begin * storage.ledger.envs, end - begin, closed)


def _values(storage: Storage, key: str, piece: Episodes) -> torch.Tensor:
    """A new tensor `[steps, values in a step]`."""
    ids = spans(piece.firsts, piece.lengths, storage.ledger.envs)
    return storage.read([key], ids)[0].reshape(len(ids), -1)


def returns_of(storage: Storage, episodes: Episodes) -> torch.Tensor:
    """float64 `[N, *shape]`: the sums of the live rewards."""
    shape = storage.fields["reward"].shape
    sums = episodes.firsts.new_zeros((len(episodes.firsts), prod(shape)), dtype=torch.float64)
    for row, piece in _pieces(storage, "reward", episodes):
        rewards = _values(storage, "reward", piece).double()
        found = torch.segment_reduce(rewards, "sum", lengths=piece.lengths)
        sums[row : row + len(found)] += found
    return sums.reshape(-1, *shape)


def _counted(storage: Storage, key: str, subset: Any) -> Episodes:
    """The steps that statistics of a field cover."""
    ledger, episodes = storage.ledger, episodes_of(storage)
    if subset is not None:
        chosen = ledger.episode_rows(subset_steps(storage, subset))
        episodes = episodes.rows(torch.isin(ledger.episode_rows(episodes.firsts), chosen))
    if is_result(key) and len(episodes.firsts):
        last, filler = episodes.firsts + (episodes.lengths - 1) * ledger.envs, episodes.closed
        results = [name for name in storage.fields if is_result(name) and name != "discount"]
        for values in storage.read(results, last):
            filler = filler & ~values.reshape(len(last), -1).bool().any(1)
        episodes = episodes._replace(lengths=episodes.lengths - filler.long())
    if not episodes.lengths.sum():
        raise NotReady(f"there is no step to take statistics of {key!r} from")
    return episodes


def moments(storage: Storage, key: str, subset: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The float64 mean and population standard deviation."""
    shape, count = storage.fields[key].shape, 0
    mean = squares = torch.zeros(prod(shape), dtype=torch.float64, device=storage.device.place)
    for _, piece in _pieces(storage, key, _counted(storage, key, subset)):
        # Merging blocks by their means keeps a large offset from cancelling the spread.
        values = _values(storage, key, piece).double()
        ones = values.new_ones(len(values))  # a product sums narrow rows faster than `sum` does
        first = values[0].nan_to_num(0, 0, 0)  # measured from here, a constant is exactly 0
        average = ones @ values.sub_(first) / len(values)
        share, shift = len(values) / (count + len(values)), first + average - mean
        squares = squares + ones @ values.sub_(average).square_() + shift.square() * (count * share)
        mean, count = mean + shift * share, count + len(values)
    return mean.reshape(shape), (squares / count).sqrt().reshape(shape)


def quantiles(storage: Storage, key: str, levels: list[float], subset: Any) -> torch.Tensor:
    """float64 `[len(levels), *shape]`, interpolated. Only levels inside need all values at once."""
    episodes, field = _counted(storage, key, subset), storage.fields[key]
    blocks = (_values(storage, key, piece) for _, piece in _pieces(storage, key, episodes))
    if set(levels) <= {0, 1}:
        values = next(blocks).double()
        for block in blocks:
            values = torch.cat([*(end[None] for end in values.aminmax(dim=0)), block.double()])
        ends = values.aminmax(dim=0)
        return torch.stack([ends[int(level)] for level in levels]).reshape(-1, *field.shape)
    count, done = int(episodes.lengths.sum()), 0
    values = storage.device.empty(count * prod(field.shape), field.dtype).view(count, -1)
    for block in blocks:
        values[done : (done := done + len(block))] = block
    ranks = values.new_tensor(levels, dtype=torch.float64) * (count - 1)
    found = []
    for columns in values.split(max(1, BLOCK_BYTES // 8 // count), 1):
        ordered = columns.T.double().contiguous().sort().values
        low, high = ordered[:, ranks.floor().long()], ordered[:, ranks.ceil().long()]
        between = torch.where(low == high, low, torch.lerp(low, high, ranks.frac()))
        found.append(torch.where(ordered[:, -1:].isnan(), torch.nan, between))
    return torch.cat(found).T.reshape(-1, *field.shape)
