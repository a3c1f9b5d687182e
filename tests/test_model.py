"""Every sampler and selector against the plain model, under random sequences of calls."""

import gc
import tracemalloc
from itertools import pairwise

import pytest

from scenario import Scenario
from workload import Workload


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(seed):
    Scenario(seed, device="cpu").run(200)


@pytest.mark.parametrize(
    "seed", [104, *(pytest.param(n, marks=pytest.mark.varied) for n in (100, 101, 102, 103))]
)
def test_random_calls_on_each_backend(backend, seed):
    Scenario(seed, rows=8).run(50 if backend == "interpreter" else 200)


def test_memory_stays_flat_over_a_long_run():
    tracemalloc.start()
    workload = Workload(device="cpu")

    def held_after(rounds):
        for _ in range(rounds):
            workload.round(8)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    try:
        held = [held_after(100) for _ in range(4)]
    finally:
        tracemalloc.stop()
    # Caches fill now and then; a leak would show in every stretch.
    assert min(later - earlier for earlier, later in pairwise(held)) < 10_000
