"""After a resume, nothing is taken for something else: not a step, a state or a checkpoint."""

import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_same, count_on, counting
from gpubuf import Buffer, Prioritized, Shuffled, Transitions, Windows
from released import SAMPLERS

FIXTURES = Path(__file__).parent / "fixtures"


def ids_of(buffer):
    return buffer.steps(keys=["id"])["id"]


def test_ids_from_a_future_that_was_abandoned_change_nothing(backend, tmp_path):
    first, selector = counting(2, 9), Prioritized(alpha=1)
    first.save(tmp_path)
    count_on(first, 10, 12)
    resumed = Buffer.load(tmp_path)
    count_on(resumed, 100, 102)
    resumed.update(ids_of(first), {"env": [1, 2, 3, 4]})
    assert resumed.steps()["env"].tolist() == [1, 2, 0, 0]
    sampler = Windows(resumed, 1, select=selector)
    selector.update(ids_of(first), [5, 6, 7, 8])
    assert selector.weights(ids_of(resumed)).tolist() == [5, 6, 1, 1]
    with pytest.raises(ValueError, match="wrong: 2 of 4"):
        sampler.at(ids_of(first).tolist())


def test_ids_last_and_ascend_through_many_resumes_and_old_eras_go(tmp_path):
    buffer, given = counting(1, 6, envs=2), {}
    for step in range(1, 12):
        buffer.save(tmp_path)
        buffer = Buffer.load(tmp_path) if step % 2 else pickle.loads(pickle.dumps(buffer))
        count_on(buffer, step, step + 1)
        steps = buffer.steps(1, ["id", "step"])
        for id, number in zip(*(column.tolist() for column in steps.values()), strict=True):
            assert given.setdefault(number, id) == id
    assert sorted(set(given.values())) == list(given.values())
    assert len(buffer._storage.ledger.eras) <= 4


def test_two_resumes_of_one_checkpoint_share_no_new_id():
    original = counting(2, 9)
    copies = [original, copy.deepcopy(original), copy.deepcopy(original)]
    for buffer in copies:
        count_on(buffer, 2, 4)
    assert len(torch.cat([ids_of(buffer) for buffer in copies]).unique()) == 2 + 3 * 2


@pytest.mark.parametrize("select", [Prioritized, Shuffled])
def test_a_state_fits_only_the_same_starts_of_the_same_steps(select):
    sampler = Windows(counting(20, 20), 4, select=select())
    sampler.sample(2)
    other = counting(0, 20)
    count_on(other, 100, 120)
    with pytest.raises(ValueError, match=r"other options.*length is 4, not 8"):
        Windows(sampler.buffer, 8, select=select()).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match=r"another buffer.*'step'"):
        Windows(other, 4, select=select()).load_state_dict(sampler.state_dict())
    Windows(sampler.buffer.copy(capacity=40), 4, select=select()).load_state_dict(
        sampler.state_dict()
    )


@pytest.mark.parametrize("name", SAMPLERS)
def test_states_of_the_first_release_go_on_with_the_same_batches(name):
    """The fixture holds what that release saved, and the batch that it drew next."""
    saved = torch.load(FIXTURES / "states-v1.pt", weights_only=True)[name]
    sampler = SAMPLERS[name](pickle.loads((FIXTURES / "states-v1.pkl").read_bytes()))
    sampler.load_state_dict(saved["state"])
    got = {key: value.cpu() for key, value in sampler.sample(24).items()}
    torch.testing.assert_close(got, saved["next"], rtol=1e-6, atol=0)


def test_a_state_of_the_first_release_is_refused_by_another_window():
    state = torch.load(FIXTURES / "states-v1.pt", weights_only=True)["prioritized windows"]["state"]
    buffer = pickle.loads((FIXTURES / "states-v1.pkl").read_bytes())
    for other in (
        Windows(buffer, 5, select=Prioritized()),
        Transitions(buffer, gamma=1, select=Prioritized()),
    ):
        with pytest.raises(ValueError, match="other starts"):
            other.load_state_dict(state)


def test_extra_is_the_last_one_given_as_it_was_then(tmp_path):
    counting(3, 5).save(tmp_path, extra={"update": 100})
    buffer, extra = Buffer.load(tmp_path), {"update": 900, "weights": torch.zeros(2)}
    buffer.save(tmp_path, extra=extra)
    extra["weights"] += 1
    buffer.save(tmp_path)
    assert Buffer.load(tmp_path).extra["update"] == 900
    assert not Buffer.load(tmp_path).extra["weights"].any()


def test_another_runs_checkpoint_is_kept_aside_whole(tmp_path):
    old = counting(5, 9)
    old.save(tmp_path, extra="old")
    with pytest.warns(UserWarning, match="replaced-") as told:
        counting(2, 9).save(tmp_path)
    (aside,) = tmp_path.glob("replaced-*")
    assert str(aside) in str(told[0].message)
    assert_same(Buffer.load(aside).steps(), old.steps())
    assert (Buffer.load(aside).extra, len(Buffer.load(tmp_path))) == ("old", 2)
    with warnings.catch_warnings(action="error"):
        counting(1, 9).save(tmp_path, overwrite=True)
    assert list(tmp_path.glob("replaced-*")) == [aside]


@pytest.mark.parametrize(
    "lesser", [Buffer.copy, lambda b: b.copy(capacity=1), lambda b: b.copy(fields=["step"])]
)
def test_a_stale_job_and_a_smaller_copy_delete_nothing(tmp_path, lesser):
    buffer = counting(5, 9)
    buffer.save(tmp_path, extra=100)
    other = lesser(Buffer.load(tmp_path))
    if lesser is Buffer.copy:  # an offline run goes on without adding a step
        buffer.save(tmp_path, extra=900)
    with pytest.warns(UserWarning, match="does not continue"):
        other.save(tmp_path)
    kept = Buffer.load(*tmp_path.glob("replaced-*"))
    assert_same(kept.steps(), buffer.steps())
    assert kept.extra == buffer.extra


def test_a_run_replaces_its_own_past_but_not_a_future_that_it_lacks(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    run = counting(2, 9)
    with warnings.catch_warnings(action="error"):
        for turn in range(4):  # it takes turns between two folders, and is resumed or grown
            run.save((a, b)[turn % 2])
            run = Buffer.load((a, b)[turn % 2])
            count_on(run, 2 + turn, 3 + turn)
        Buffer.load(a).copy(capacity=20).save(a)
    earlier = Buffer.load(b)
    run.save(b)
    count_on(earlier, 50, 53)
    with pytest.warns(UserWarning, match="does not continue"):
        earlier.save(b)


@pytest.mark.parametrize("flags", [["is_first"], ["is_last"], ["is_first", "is_last"]])
def test_every_boundary_shows_in_the_flags_also_after_a_later_save(backend, flags, tmp_path):
    buffer = Buffer({"x": NUMBER} | dict.fromkeys(flags, FLAG), 4)
    for run in ([0, 1], [100, 101]):
        buffer.end_episode()
        buffer.extend({"x": run} | dict.fromkeys(flags, np.zeros(2, bool)), env=0)
        buffer.save(tmp_path)
    expected = {"is_first": [True, False, True, False], "is_last": [False, True, False, False]}
    for shown in (buffer, Buffer.load(tmp_path)):
        batch = Windows(shown, 4).sample(1)
        for flag in flags:
            assert shown.steps()[flag].tolist() == batch[flag][0].tolist() == expected[flag]
