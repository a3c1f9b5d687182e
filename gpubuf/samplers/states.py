"""A sampler's random state, and making sure that a saved state fits before it is loaded."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from gpubuf import _arguments as arguments
from gpubuf._store.starts import Starts
from gpubuf._store.storage import Storage
from gpubuf.fields import BOUNDARY_FLAGS
from gpubuf.selectors import Selector
from gpubuf_kernels.dtypes import to_numpy

WITNESSES = 16  # steps whose checksums tell one buffer's contents from another's


def _key(entropy: list[int]) -> int:
    words = np.random.SeedSequence([number % (1 << 64) for number in entropy])
    return int(words.generate_state(1, np.uint64).view(np.int64)[0])


def key_for(seed: int | None) -> int:
    if seed is not None:
        return _key([arguments.integer("seed", seed, -(1 << 63))])
    ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if ranked else 0
    return _key([int(torch.randint(1 << 62, (), device="cpu")), rank])


def key_for_worker(random: list[int]) -> int:
    """A `DataLoader` seeds each worker of each epoch apart, and repeatably."""
    worker = torch.utils.data.get_worker_info()
    return _key([*random, secrets.randbits(63) if worker is None else worker.seed])


def state_of(starts: Starts, random: torch.Tensor, selector: Selector | None) -> dict[str, Any]:
    state: dict[str, Any] = {"random": random.to("cpu", copy=True)}
    state |= {"selector": None, "selector_state": {}}
    if selector is not None:
        state |= {"selector": type(selector).__name__, "selector_state": selector.state_dict()}
    if state["selector_state"]:  # it names starts, so it fits only the same ones
        state |= {"starts": _description(starts), "steps": _witnesses(starts.storage)}
    return state


def restore(state: Any, starts: Starts, random: torch.Tensor, selector: Selector | None) -> None:
    if not (isinstance(state, Mapping) and {"random", "selector", "selector_state"} <= {*state}):
        raise ValueError("this is not the state_dict of a sampler")
    name = None if selector is None else type(selector).__name__
    if state["selector"] != name:
        raise ValueError(f"the state is for select={state['selector']}, not select={name}")
    if "starts" in state:
        ours, theirs = _description(starts), state["starts"].items()
        other = "; ".join(f"{k} is {v}, not {ours.get(k)}" for k, v in theirs if v != ours.get(k))
        if other:
            raise ValueError(f"the state is for a sampler with other options: there, {other}")
        _check_witnesses(state["steps"], starts.storage)
    if selector is not None:
        selector.load_state_dict(state["selector_state"])
    random.zero_()[: len(state["random"])] = state["random"]


def _description(starts: Starts) -> dict[str, Any]:
    firsts = starts.subset
    subset = None if firsts is None else crc32(to_numpy(firsts - starts.ledger.origin).tobytes())
    sizes = {"envs": starts.ledger.envs, "window": starts.window}
    return starts.rule._asdict() | sizes | {"subset": subset}


def _checksums(storage: Storage, name: str, ids: torch.Tensor) -> list[int]:
    return [crc32(row.tobytes()) for row in to_numpy(storage.read_one(name, ids))]


def _comparable(storage: Storage) -> list[str]:
    """The fields that stay as they were added."""
    return [
        k for k, ring in storage.rings.items() if ring.stamps is None and k not in BOUNDARY_FLAGS
    ]


def _witnesses(storage: Storage) -> dict[str, Any]:
    """A few steps from the newest back: their positions, their ids and each field's checksums."""
    ledger = storage.ledger
    lengths = ledger.lengths()
    filled = np.flatnonzero(lengths)
    envs = filled[np.linspace(0, len(filled) - 1, WITNESSES * bool(len(filled))).astype(int)]
    ages = 1 + (lengths[envs] - 1) * np.arange(len(envs)) ** 2 // WITNESSES**2
    ids = ledger.head.new_tensor(to_numpy(ledger.head)[envs] - ages * ledger.envs)
    sums = {name: _checksums(storage, name, ids) for name in _comparable(storage)}
    positions = (ids - ledger.origin).tolist()
    return {"positions": positions, "ids": ledger.public(ids).tolist(), "sums": sums}


def _check_witnesses(saved: Mapping[str, Any], storage: Storage) -> None:
    ledger = storage.ledger
    ids = ledger.head.new_tensor(saved["positions"]) + ledger.origin
    live = (ids >= ledger.oldest[ids % ledger.envs]) & (ids < ledger.head[ids % ledger.envs])
    # The same id is the same step, which needs no comparison.
    foreign = live & (ledger.public(ids) != ids.new_tensor(saved["ids"]))
    rows = foreign.nonzero()[:, 0].tolist()
    for name in saved["sums"].keys() & _comparable(storage):
        if _checksums(storage, name, ids[foreign]) != [saved["sums"][name][row] for row in rows]:
            raise ValueError(
                f"the state is for another buffer: this one's steps differ in {name!r}. Load the "
                "buffer that was saved with it."
            )
