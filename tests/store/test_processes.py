"""A buffer belongs to one process. Workers may sample it once it is frozen."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from builders import counting
from gpubuf import Buffer, Image, OnlineFirst, Prioritized, Shuffled, Windows

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")


def in_child(call, meanwhile=lambda: None):
    """What a forked child gets from a call, or the error's text."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def work():
        theirs.recv()
        try:
            theirs.send(call())
        except RuntimeError as error:
            theirs.send(str(error))

    child = context.Process(target=work, daemon=True)
    child.start()
    ours.send(meanwhile())
    assert ours.poll(120)
    return ours.recv()


class Batches(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (batch["step"].flatten().tolist() for batch in self.make())


def loader(make, **options):
    return DataLoader(
        Batches(make), batch_size=None, num_workers=2, multiprocessing_context="fork", **options
    )


@pytest.fixture
def frozen(tmp_path):
    buffer = counting(1000, 1000, device="cpu", store=tmp_path / "rings")
    buffer.frozen = True
    return buffer


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("select", [lambda: None, Shuffled, Prioritized])
def test_workers_draw_their_own_batches_in_every_epoch(frozen, select, persistent):
    sampler = Windows(frozen, 1, select=select(), seed=0)
    drawn = [sampler.sample(8)["step"].flatten().tolist()]
    batches = loader(lambda: (sampler.sample(8) for _ in range(2)), persistent_workers=persistent)
    drawn += [*batches, *batches, sampler.sample(8)["step"].flatten().tolist()]
    assert len(set(map(tuple, drawn))) == 10


def test_workers_share_an_epoch_that_their_parent_made(frozen):
    epoch = Windows(frozen, 1, seed=0).epoch(64)
    batches = loader(lambda: epoch)
    first, second = ([step for batch in batches for step in batch] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(1000))


def test_samplers_that_workers_make_with_one_seed_differ(frozen):
    first, second = loader(lambda: [Windows(frozen, 1, seed=0).sample(8)])
    assert first != second


def test_workers_repeat_under_a_seed_and_share_an_epoch(frozen):
    sampler = Windows(frozen, 1, seed=0)
    next(sampler.epoch(1))
    runs = [
        list(loader(lambda: sampler.epoch(64), generator=torch.Generator().manual_seed(0)))
        for _ in range(2)
    ]
    assert runs[0] == runs[1]
    assert sorted(step for batch in runs[0] for step in batch) == list(range(1000))


def test_a_child_changes_nothing(frozen, tmp_path):
    selector, ids = Prioritized(), frozen.steps(keys=["id"])["id"][:1]
    Windows(frozen, 1, select=selector)

    def thawed_add():
        frozen.frozen = False
        frozen.add({"step": [-1], "env": [0]})

    for call in (
        thawed_add,
        lambda: frozen.update(ids, {"step": [-1]}),
        lambda: selector.update(ids, [2]),
        lambda: frozen.save(tmp_path / "saved"),
    ):
        assert "another process" in in_child(call)
    online = Windows(frozen, 1, select=OnlineFirst())
    assert "same fresh windows" in in_child(lambda: online.sample(1))
    assert frozen.steps()["step"].tolist() == list(range(1000))


def test_a_child_cannot_read_a_buffer_that_may_change(frozen):
    sampler = Windows(frozen, 1)

    def draw():
        return len(sampler.sample(3)["id"])

    def thaw_and_add():
        frozen.frozen = False
        frozen.add({"step": [1000], "env": [0]})

    assert in_child(draw) == 3
    assert "has changed it" in in_child(draw, meanwhile=thaw_and_add)
    for call in (draw, frozen.__len__, frozen.steps):
        assert "frozen before they started" in in_child(call)


def test_large_draws_follow_torchs_threads_and_survive_a_fork():
    frames = np.random.default_rng(0).integers(256, size=(64, 64, 64, 3), dtype=np.uint8)

    def draw(threads):
        """Returns how many threads it started."""
        torch.set_num_threads(threads)
        buffer = Buffer({"obs": Image((64, 64, 3))}, 64, device="cpu")
        buffer.extend({"obs": frames[:1]}, env=0)
        before = psutil.Process().num_threads()
        buffer.extend({"obs": frames}, env=0)
        got = Windows(buffer, 64).sample(8)["obs"].numpy()
        assert (got == (frames.transpose(0, 3, 1, 2) / np.float32(255))).all()
        return psutil.Process().num_threads() - before

    try:
        with ThreadPoolExecutor(1) as fresh:  # OpenMP keeps a team for each calling thread
            assert list(fresh.map(draw, [1, 3])) == [0, 2]
        draw(2)
        assert in_child(lambda: [draw(1), draw(3)]) == [0, 0]
    finally:
        torch.set_num_threads(1)
