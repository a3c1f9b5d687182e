"""The actors example learns at its replay ratio, and survives an actor that is killed."""

import importlib
import multiprocessing
import re
from contextlib import closing
from itertools import islice

import pytest
import torch
from torch import nn

from gpubuf import Buffer, Transitions


@pytest.fixture
def actors(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")  # spawned processes import it too
    return importlib.import_module("actors")


def test_it_learns_at_the_replay_ratio(actors, capsys):
    actors.main()
    played, trained, value, best = map(float, re.findall(r"\d+\.?\d+", capsys.readouterr().out))
    assert trained / played == actors.REPLAY_RATIO
    assert value == pytest.approx(best, abs=0.02)
    assert not multiprocessing.active_children()


def test_a_killed_actor_leaves_no_gap_inside_an_episode(actors):
    buffer = Buffer(actors.FIELDS, 10_000, device="cpu")
    policy = nn.Embedding.from_pretrained(torch.zeros(actors.GOAL + 1, 2))
    with closing(actors.collect(buffer, policy)) as rollouts:
        for _ in rollouts:
            # From here no move leads to the start, so a restart that is not marked would show.
            steps = buffer.steps()
            if steps["position"][-2:].min() > 2 and not steps["is_last"][-2:].any():
                break
        (victim,) = multiprocessing.active_children()
        victim.kill()
        victim.join()
        assert list(islice(rollouts, 3)) == [0] * 3

    after, cut = buffer.steps(), len(steps["position"])
    assert after["is_last"][cut - 1] and after["position"][cut] == 0
    transitions = Transitions(buffer, gamma=1)
    batch = transitions.at(transitions.starts())
    moved = (batch["position"] + 2 * batch["action"] - 1).clamp_min(0)
    assert torch.equal(batch["next_position"], moved)


def test_an_actors_own_error_stops_the_run(actors):
    rollouts = actors.collect(Buffer(actors.FIELDS, 100, device="cpu"), nn.Linear(3, 2))
    with pytest.raises(RuntimeError, match="actor 0 failed"):
        next(rollouts)
