"""Inside `torch.compile`, each call is one graph break and gives what it gives eagerly."""

from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import gpubuf
from builders import FLAG, assert_same
from gpubuf import Buffer, Field, Mix, Prioritized, Transitions


def trainer():
    buffer = Buffer({"obs": Field((2,)), "reward": Field(), "terminated": FLAG, "is_last": FLAG}, 9)
    priorities, never = Prioritized(), torch.zeros(1, dtype=torch.bool, device=buffer.device)
    sampler = Transitions(buffer, gamma=0.9, select=priorities, seed=0)
    mix = Mix(sampler, Transitions(buffer, gamma=0.9, seed=1))

    def add(obs):
        buffer.add({"obs": obs, "reward": obs[:, 0], "terminated": never, "is_last": never})

    def step(obs):
        buffer.add({"obs": obs * 2, "reward": obs[:, 0], "terminated": never, "is_last": never})
        obs = obs + 1
        batch = sampler.sample(4)
        error = (batch["next_obs"] - obs).abs().sum(1)
        priorities.update(batch["start_id"], error)
        error = error * 2
        buffer.update(batch["id"], {"reward": error})
        error = error + 1
        return {"error": error, "mixed": mix.sample(2, 2)["reward"] - 1}

    add(torch.zeros(1, 2, device=buffer.device))
    return step, buffer.device


@pytest.mark.heavy
def test_calls_are_single_breaks_with_eager_results_and_no_recompiles(backend):
    torch._dynamo.reset()
    (eager, device), counter = trainer(), CompileCounter()
    compiled = torch.compile(trainer()[0], backend=counter)
    for time in range(14):
        obs = torch.full((1, 2), float(time), device=device)
        assert_same(compiled(obs), eager(obs))
        assert counter.frame_count == 6  # one before each of the five calls, and one after
    traced = [code() for code in torch._dynamo.convert_frame.input_codes.seen]
    files = {Path(code.co_filename) for code in traced if code}
    assert Path(__file__) in files
    assert not [file for file in files if file.is_relative_to(Path(gpubuf.__file__).parent)]
