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
    return _key(
        [
            int(torch.randint(1 << 62, (), device="cpu")),
            torch.distributed.get_rank() if ranked else 0,
        ]
    )


def key_for_worker(random: list[int]) -> int:
    """A `DataLoader` seeds each worker of each epoch apart, and repeatably."""
    worker = torch.utils.data.get_worker_info()
    return _key([*random, secrets.randbits(63) if worker is None else worker.seed])


def state_of(starts: Starts, random: torch.Tensor, selector: Selector | None) -> dict[str, Any]:
    state: dict[str, Any] = {
        "random": random.to("cpu", copy=True),
        "selector": None,
        "selector_state": {},
    }
    if selector is not None:
        state |= {"selector": type(selector).__name__, "selector_state": selector.state_dict()}
    if state["selector_state"]:  # it names starts, so it fits only the same ones
        state |= {"starts": _description(starts), "steps": _witnesses(starts.storage)}
    return state


def restore(state: Any, starts: Starts, random: torch.Tensor, selector: Selector | None) -> None:
    if not isinstance(state, Mapping) or not state.keys() >= {
        "random",
        "selector",
        "selector_state",
    }:
        raise ValueError("this is not the state_dict of a sampler")
    name = None if selector is None else type(selector).__name__
    if state["selector"] != name:
        raise ValueError(f"the state is for select={state['selector']}, not select={name}")
    if "starts" in state:
        ours = _description(starts)
        if other := [
            f"{k} is {v}, not {ours.get(k)}" for k, v in state["starts"].items() if v != ours.get(k)
        ]:
            raise ValueError(
                f"the state is for a sampler with other options: there, {'; '.join(other)}"
            )
        _check_witnesses(state["steps"], starts.storage)
    if selector is not None:
        selector.load_state_dict(state["selector_state"])
    random.zero_()[: len(state["random"])] = state["random"]


def _description(starts: Starts) -> dict[str, Any]:
    subset = None if starts.subset is None else _checksum(starts.subset - starts.ledger.origin)
    return starts.rule._asdict() | {
        "envs": starts.ledger.envs,
        "window": starts.window,
        "subset": subset,
    }


def _checksum(values: torch.Tensor) -> int:
    return crc32(to_numpy(values).tobytes())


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
    ids = torch.from_numpy(to_numpy(ledger.head)[envs] - ages * ledger.envs).to(
        storage.device.place
    )
    names = _comparable(storage)
    sums = {
        k: list(map(_checksum, rows))
        for k, rows in zip(names, storage.read(names, ids), strict=True)
    }
    return {
        "positions": (ids - ledger.origin).tolist(),
        "ids": ledger.public(ids).tolist(),
        "sums": sums,
    }


def _check_witnesses(saved: Mapping[str, Any], storage: Storage) -> None:
    ledger = storage.ledger
    ids = (
        torch.tensor(saved["positions"], dtype=torch.int64, device=storage.device.place)
        + ledger.origin
    )
    live = (ids >= ledger.oldest[ids % ledger.envs]) & (ids < ledger.head[ids % ledger.envs])
    foreign = live & (
        ledger.public(ids) != ids.new_tensor(saved["ids"])
    )  # the same id is the same step
    rows = foreign.nonzero()[:, 0].tolist()
    for name in saved["sums"].keys() & _comparable(storage):
        found = list(map(_checksum, storage.read([name], ids[foreign])[0]))
        if found != [saved["sums"][name][row] for row in rows]:
            raise ValueError(
                f"the state is for another buffer: this one's steps differ in {name!r}. Load the "
                "buffer that was saved with it."
            )
