"""Every sampler and selector against the plain model, under random sequences of calls."""

import pytest
from scenario import Scenario


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(seed):
    Scenario(seed, device="cpu").run(200)


@pytest.mark.parametrize("seed", range(100, 106))
def test_random_calls_on_each_backend(backend, seed):
    Scenario(seed, rows=8).run(50 if backend == "interpreter" else 200)
