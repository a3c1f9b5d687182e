"""Copying envs' steps, with their numbers and boundaries, into a storage that is still empty."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpubuf import _arguments as arguments
from gpubuf._store import inputs
from gpubuf._store.device import Array
from gpubuf._store.ledger import rounds
from gpubuf._store.storage import BLOCK_BYTES, Storage
from gpubuf.fields import BOUNDARY_FLAGS, AnyField, check_fields, portable
from gpubuf_kernels.dtypes import to_numpy


def opening_flags(storage: Storage, opens: torch.Tensor) -> dict[str, Array]:
    """The values for `append` that begin an episode wherever `opens` [L, n] is set."""
    field = storage.fields.get("is_first", inputs.FLAG)
    return {"is_first": opens.to(storage.device.place, field.dtype)}


def copied_fields(
    old: Mapping[str, AnyField], wanted: Any, fill: Mapping[str, Any], keep_stores: bool
) -> tuple[dict[str, AnyField], dict[str, np.ndarray]]:
    """A copy's fields, from new ones, names or None. With them come the constants of the added."""
    if not isinstance(wanted, Mapping):
        names = old if wanted is None else arguments.names("fields", wanted, old)
        wanted = {name: old[name] for name in names}
    fields = check_fields(wanted)
    for name, field in fields.items():
        if field == old.get(name):
            fields[name] = replace(field, store=portable(field.store) if keep_stores else None)
    added = [name for name in fields if name not in old and name not in BOUNDARY_FLAGS]
    if set(arguments.names("fill", fill, added)) != set(added):
        raise ValueError(f"the buffer lacks the fields {added}; give each a constant in fill=")
    return fields, {name: inputs.constant(name, fill[name], fields[name]) for name in added}


def transfer(
    target: Storage, sources: Sequence[tuple[Storage, np.ndarray]], constants: Mapping[str, Array]
) -> None:
    """Each source's listed envs become the target's next ones, and keep their newest steps.

    `constants` holds one step's value for each field that the sources lack.
    """
    new = target.ledger
    slots = np.split(np.arange(new.envs), np.cumsum([len(envs) for _, envs in sources])[:-1])
    oldest, firsts = np.zeros(new.envs, np.int64), np.full(new.envs, -1)
    closed, kept = np.ones(new.envs, bool), []
    for (source, envs), lanes in zip(sources, slots, strict=True):
        old = source.ledger
        with source.device.lock, source.device:
            lengths = np.minimum(old.lengths()[envs], new.ring)
            begin = to_numpy(old.head)[envs] - lengths * old.envs
            oldest[lanes] = new.origin + (begin - old.origin) // old.envs * new.envs + lanes
            if old.episodic:
                bounds = old.episodes(torch.from_numpy(begin).to(source.device.place))
                lost = (begin - to_numpy(bounds[:, 0])) // old.envs
                firsts[lanes] = np.where(lengths > 0, oldest[lanes] - lost * new.envs, -1)
            closed[lanes] = to_numpy(old.closed)[envs] & old.episodic
            kept.append((begin, lengths))
    with target.device.lock, target.device:
        new.resume(oldest, firsts)
    for (source, _), lanes, (begin, lengths) in zip(sources, slots, kept, strict=True):
        _copy_steps(target, lanes, source, begin, lengths, constants)
    if new.episodic:
        target.end_episode(closed)


def _copy_steps(
    target: Storage,
    lanes: np.ndarray,
    source: Storage,
    begin: np.ndarray,
    lengths: np.ndarray,
    constants: Mapping[str, Array],
) -> None:
    old = source.ledger
    names = [name for name in target.fields if name in source.fields and name not in BOUNDARY_FLAGS]
    block = max(1, BLOCK_BYTES // sum(field.nbytes + 8 for field in target.fields.values()))
    for steps, envs in rounds(lengths, block):
        with source.device.lock, source.device:
            ids = torch.from_numpy(begin[envs] + steps * old.envs).to(source.device.place)
            given = dict(zip(names, source.read(names, ids), strict=True))
            values = opening_flags(target, old.opens(ids)) if old.episodic else {}
        for name, value in given.items():
            field = target.fields[name]
            values[name] = inputs.check(f"field {name!r}", value, field, ids.shape, target.device)
        for name, constant in constants.items():
            values[name] = np.broadcast_to(constant, (*ids.shape, *constant.shape))
        target.extend(values, len(steps), lanes[envs])
