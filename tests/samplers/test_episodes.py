"""The table of episodes, and what builds on it: statistics, subsets, epochs and copies."""

import copy

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_same, assert_uniform, count_on, counting, episodes, starts
from gpubuf import (
    Buffer,
    ByEpisode,
    Field,
    Hindsight,
    Image,
    Prioritized,
    Selector,
    Transitions,
    Windows,
)


def listed(columns):
    return {key: column.tolist() for key, column in columns.items() if key != "id"}


def test_the_table_counts_live_steps(backend):
    buffer = episodes(4, 2, 3, capacity=6, rewards=np.arange(9), close=False)
    table = buffer.episodes()
    assert listed(table) == {
        "env": [0] * 3,
        "length": [1, 2, 3],
        "closed": [True, True, False],
        "return": [3, 9, 21],
    }
    assert torch.equal(buffer.episode(-2, ["id"])["id"][0], table["id"][1])
    assert buffer.episode(1)["step"].tolist() == [4, 5]
    with pytest.raises(IndexError, match="holds 3"):
        buffer.episode(3)
    assert listed(counting(2, 9, envs=2).episodes()) == {
        "env": [0, 1],
        "length": [2, 2],
        "closed": [False] * 2,
    }
    assert listed(counting(0, 9).episodes()) == {"env": [], "length": [], "closed": []}


def test_statistics_leave_out_the_filler_of_final_observations(backend):
    buffer = Buffer({"obs": Field(), "action": Field((2,)), "reward": Field(), "is_last": FLAG}, 99)
    actions = np.random.default_rng(0).uniform(200, 300, (3, 5, 2)).astype(np.float32)
    for episode in actions[:2]:
        steps = {"obs": np.ones(5), "action": episode, "reward": np.ones(5)}
        buffer.extend(steps, env=0, episode=True, final={"obs": 0})
    buffer.extend(steps | {"action": actions[2]}, env=0, episode=True)  # its last action is real
    real = actions.reshape(-1, 2)
    np.testing.assert_allclose(
        torch.stack(buffer.stats("action")).cpu(), [real.mean(0), real.std(0)], 1e-5
    )
    for levels in ([0, 1], [1, 0.25]):
        np.testing.assert_allclose(
            buffer.quantiles("action", levels).cpu(), np.quantile(real, levels, 0), 1e-6
        )
    assert buffer.stats("obs")[0].item() == pytest.approx(15 / 17)
    assert torch.equal(
        buffer.quantiles("action", [0], subset=buffer.episodes()["id"][1:2])[0].cpu(),
        torch.tensor(actions[1].min(0)),
    )


def test_quantiles_of_many_blocks(monkeypatch):
    monkeypatch.setattr("gpubuf._store.episodes.CACHED_BYTES", 1 << 10)
    frames = np.random.default_rng(0).integers(256, size=(70, 2, 3, 3), dtype=np.uint8)
    buffer = Buffer({"obs": Image((2, 3, 3))}, 70)
    buffer.extend({"obs": frames}, env=0)
    for levels in ([0, 1], [0.1, 0.5]):
        np.testing.assert_allclose(
            buffer.quantiles("obs", levels).cpu(), np.quantile(frames, levels, 0), 1e-6
        )


@pytest.mark.parametrize("select", [lambda: None, Prioritized, ByEpisode])
def test_a_subset_draws_from_its_episodes_alone_even_as_they_grow(backend, select):
    buffer = episodes(3, 3, 2, capacity=12, close=False)
    subset = buffer.steps(keys=["id"])["id"][[1, 7, 6]]
    sampler = Windows(buffer, 2, episodes="within", subset=subset, select=select(), seed=0)
    buffer.extend(
        {"step": [8, 9, 10], "reward": [0] * 3, "terminated": [0] * 3, "is_last": [1, 0, 0]}, env=0
    )
    assert_uniform(starts(sampler, 300), [0, 1, 6, 7])


def test_bad_subsets_are_named():
    buffer = episodes(3, 3)
    table = buffer.episodes()
    for subset, message in (
        (table["length"] > 0, "not a mask"),
        (table["id"][:0], "no episode"),
        ([0, 1], "2 of its 2 are not"),
        (episodes(3).episodes()["id"], "another buffer's"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            Transitions(buffer, gamma=1, subset=subset)
    with pytest.raises(ValueError, match="outside the subset"):
        Hindsight(buffer, torch.sub, gamma=1, strategy="random", subset=table["id"])


@pytest.mark.parametrize("resumed", [False, True])
def test_an_overwritten_step_names_its_episode_while_that_lives(backend, resumed):
    buffer = episodes(2, 3, capacity=5)
    buffer = copy.deepcopy(buffer) if resumed else buffer
    eaten, _ = buffer.episodes()["id"].split(1)
    step = {key: values[-1:] for key, values in buffer.steps().items()}
    buffer.add(step)
    survivor = buffer.episodes()["id"][:1].tolist()
    assert Windows(buffer, 1, episodes="within", subset=eaten).starts().tolist() == survivor
    buffer.add(step)
    with pytest.raises(ValueError, match="overwritten"):
        Windows(buffer, 1, episodes="within", subset=eaten)


def test_an_epoch_gives_each_start_once(backend):
    sampler = Windows(counting(6, 12, envs=2), 2, seed=0)

    def rows(epoch):
        count, batches = len(epoch), [(b["env"] * 10 + b["step"])[:, 0].tolist() for b in epoch]
        assert len(batches) == count
        return batches

    assert rows(sampler.epoch(4, shuffle=False)) == [[0, 1, 2, 3], [4, 10, 11, 12], [13, 14]]
    assert rows(sampler.epoch(4, shuffle=False, drop_last=True)) == [[0, 1, 2, 3], [4, 10, 11, 12]]
    state, (first,), (second,) = (
        sampler.state_dict(),
        rows(sampler.epoch(10)),
        rows(sampler.epoch(10)),
    )
    assert first != second and sorted(first) == sorted(second) == [*range(5), *range(10, 15)]
    sampler.load_state_dict(state)
    assert rows(sampler.epoch(10)) == [first]
    epoch = sampler.epoch(99, shuffle=False)
    count_on(sampler.buffer, 6, 9)
    assert rows(epoch) == [[3, 4, 13, 14]]
    assert rows(epoch) == [[*range(3, 8), *range(13, 18)]]  # another loop is another pass
    assert rows(Windows(counting(0, 9), 2).epoch(4)) == []


def test_a_selectors_view_of_the_starts_is_never_stale():
    selector, buffer = Selector(), counting(2, 4)
    Windows(buffer, 1, stride=2, select=selector)
    count_on(buffer, 2, 7)
    assert torch.equal(selector.all_starts(), buffer.steps(keys=["id"])["id"][1::2])


def test_a_copy_keeps_the_newest_steps_and_changes_the_fields(backend, tmp_path):
    buffer = episodes(4, 3, 2, close=False, store=tmp_path)
    buffer.frozen = True
    fields = {"step": Field((), torch.float32), "latent": Field((2,)), "is_first": FLAG}
    copy = buffer.copy(capacity=6, fields=fields, fill={"latent": 7})
    copy.add({"step": [9], "latent": [[0, 0]], "is_first": [False]})
    assert listed(copy.steps()) == {
        "step": [4, 5, 6, 7, 8, 9],
        "latent": [[7, 7]] * 5 + [[0, 0]],
        "is_first": [True, False, False, True, False, False],
    }
    assert_same(buffer.copy(capacity=99, fields=["step"]).steps(), buffer.steps(keys=["step"]))
    assert set(starts(Windows(buffer.copy(capacity=6), 1, episodes="whole"), 30)) == {4}
    with pytest.raises(ValueError, match=r"lacks the fields \['latent'\]"):
        buffer.copy(fields=fields)
    with pytest.raises(ValueError, match=r"'step'.*shape"):
        buffer.copy(fields={"step": Field((2,))})


def test_extend_takes_a_list_of_envs_and_final_observations(backend):
    buffer = Buffer({"step": NUMBER, "reward": Field(), "is_last": FLAG}, 30, num_envs=3)
    steps = {
        "step": [[0, 5], [1, 6], [2, 7]],
        "reward": np.ones((3, 2)),
        "is_last": [[0, 1], [1, 0], [0, 1]],
    }
    buffer.extend(steps, env=[2, 0], final={"step": [[-1, 50], [10, -1], [-1, 70]]})
    assert [buffer.steps(env)["step"].tolist() for env in range(3)] == [
        [5, 50, 6, 7, 70],
        [],
        [0, 1, 10, 2],
    ]
    assert listed(buffer.steps(2, ["reward", "is_last"])) == {
        "reward": [1, 1, 0, 1],
        "is_last": [False, False, True, False],
    }
    for env, message in (
        ([0, 0], "each once"),
        ([0, 3], "each env"),
        ([True, False], "not a mask"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            buffer.extend(steps, env=env)
