"""Offsets, with literal values. Random cases are checked against the model in test_model.py."""

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_frequencies, assert_same, episodes, starts
from gpubuf import (
    Buffer,
    Clips,
    Field,
    Hindsight,
    Mix,
    NotReady,
    OnlineFirst,
    Pixels,
    Prioritized,
    Transitions,
    Windows,
)


def robot(*lengths, capacity=99):
    """Episodes that each end in a final observation. Action i is taken from observation i."""
    buffer = Buffer({"step": NUMBER, "action": NUMBER, "is_last": FLAG}, capacity)
    for first, length in enumerate(lengths, 1):
        steps = np.arange(length) + 10 * first
        buffer.extend({"step": steps, "action": steps * (steps < steps[-1])}, env=0, episode=True)
    return buffer


def all_rows(sampler):
    return {
        key: value.tolist() for key, value in sampler.at(sampler.starts()).items() if key != "id"
    }


@pytest.mark.parametrize(
    ("pad", "steps", "actions"),
    [
        ("edge", [[10, 10], [10, 11], [11, 12]], [[10, 11], [11, 12], [12, 12]]),
        ("zeros", [[0, 10], [10, 11], [11, 12]], [[10, 11], [11, 12], [12, 0]]),
    ],
)
def test_padding_never_shows_the_filler_of_a_final_observation(backend, pad, steps, actions):
    assert all_rows(Clips(robot(4), {"step": [-1, 0], "action": [0, 1]}, pad=pad, keys=[])) == {
        "step": steps,
        "action": actions,
        "step_mask": [[False, True], [True, True], [True, True]],
        "action_mask": [[True, True], [True, True], [True, False]],
    }


def test_frame_skip_with_blocks_of_actions(backend):
    clips = Clips(
        robot(5, 4, 6), {"step": [0, 2, 4], "action": np.arange(4).reshape(2, 2)}, pad=None, keys=[]
    )
    assert all_rows(clips) == {
        "step": [[10, 12, 14], [30, 32, 34], [31, 33, 35]],
        "action": [[[10, 11], [12, 13]], [[30, 31], [32, 33]], [[31, 32], [33, 34]]],
    }


def test_a_final_observation_is_an_anchor_only_if_no_action_is_delivered():
    assert all_rows(Clips(robot(2, 1), {"step": 1}, keys=[]))["step"] == [11, 11, 20]
    assert all_rows(Clips(robot(2, 1), {"step": 1}))["step"] == [11]


def test_padding_stands_only_for_true_edges():
    buffer = episodes(8, capacity=6, close=False)
    assert set(starts(Clips(buffer, {"reward": [-1, 2]}))) == {3, 4, 5}


@pytest.mark.parametrize("select", [lambda: None, Prioritized, OnlineFirst])
def test_a_newest_step_that_turns_out_to_be_final_is_withdrawn(backend, select):
    buffer = Buffer({"step": NUMBER, "action": NUMBER, "is_first": FLAG}, 9)
    clips = Clips(buffer, {}, select=select(), seed=0)
    buffer.extend({"step": [0, 1], "action": [1, 1], "is_first": [1, 0]}, env=0)
    assert set(starts(clips, 50)) == {0, 1}
    if isinstance(clips.selector, Prioritized):
        clips.selector.update(clips.starts(), [1, 0])
    buffer.end_episode()
    assert set(starts(clips, 50)) == {0}
    buffer.add({"step": [2], "action": [1], "is_first": [1]})
    drawn = starts(clips, 200)
    assert_frequencies(drawn, {0: 1, 2: 1})
    assert drawn[0] == 2 or not isinstance(clips.selector, OnlineFirst)


def test_what_decides_final_observations_cannot_be_rewritten_under_clips():
    buffer = Buffer({"action": NUMBER, "truncated": FLAG, "is_last": FLAG}, 9)
    buffer.update([0], {"truncated": [True]})
    with pytest.raises(NotReady):
        Clips(buffer, {}).sample(1)
    with pytest.raises(ValueError, match="'truncated' cannot be updated"):
        buffer.update([0], {"truncated": [True]})


def test_transitions_mask_the_steps_that_are_yet_to_come(backend):
    rows = all_rows(Transitions(episodes(3, close=False), gamma=1, offsets={"step": range(3)}))
    assert rows["step"] == [[0, 1, 2], [1, 2, 2]]
    assert rows["step_mask"] == [[True, True, True], [True, True, False]]
    assert rows["next_step"] == [1, 2]


def test_a_new_goal_fills_every_offset(backend):
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), NUMBER)
    buffer = Buffer(goals | {"reward": Field(), "terminated": FLAG, "is_last": FLAG}, 9)
    steps = {
        "achieved_goal": [1, 2, 3],
        "desired_goal": [7, 8, 9],
        "reward": [0] * 3,
        "terminated": [0] * 3,
    }
    buffer.extend(steps, env=0, episode=True)
    options = {
        "gamma": 1,
        "strategy": "final",
        "ratio": 0.5,
        "offsets": {"desired_goal": [0, 1]},
        "seed": 0,
    }
    batch = Hindsight(buffer, torch.sub, **options).sample(30)
    rows = zip(
        batch["relabelled"].tolist(), map(tuple, batch["desired_goal"].tolist()), strict=True
    )
    assert set(rows) == {(True, (3, 3)), (False, (7, 8)), (False, (8, 9))}


def test_gamma_and_n_step_can_be_annealed_and_are_saved(backend):
    buffer = episodes(5, rewards=[1, 2, 4, 8, 0])
    sampler, first = Transitions(buffer, gamma=1, n_step=1), buffer.episodes()["id"]
    untouched = sampler.state_dict()
    sampler.gamma, sampler.n_step = 0.5, 3
    assert [sampler.at(first)[key].item() for key in ("reward", "discount", "next_step")] == [
        3,
        0.125,
        3,
    ]
    resumed = Transitions(buffer, gamma=0.9, n_step=2)
    resumed.load_state_dict(sampler.state_dict())
    assert (resumed.gamma, resumed.n_step) == (0.5, 3)
    resumed.load_state_dict(untouched)
    assert (resumed.gamma, resumed.n_step) == (0.9, 2)
    with pytest.raises(ValueError, match="gamma"):
        sampler.gamma = 2


def test_clips_fill_a_mix_and_an_earlier_batch(backend):
    mix = Mix(
        *(Clips(robot(n), {"action": range(3)}, pad="zeros", keys=[]) for n in (2, 2)),
        interleave=True,
    )
    batch = mix.sample(2, 1)
    expected = {key: value.clone() for key, value in batch.items()}
    for value in batch.values():
        value.fill_(1)
    assert_same(mix.sample(2, 1, out=batch), expected)
    assert batch["action"].tolist() == [[10, 0, 0]] * 3


@pytest.mark.parametrize(
    "option", ["pixels", "length", "lag", "keys", "stride", "select", "seed", "subset", "buffer"]
)
def test_other_options_are_fixed(option):
    with pytest.raises(AttributeError, match=f"'{option}' is fixed"):
        setattr(Windows(episodes(3), 2), option, None)


def test_options_of_the_rest_are_fixed_too():
    sampler = Transitions(episodes(3), gamma=1, select=Prioritized())
    for thing, option in (
        (sampler, "lookahead"),
        (Mix(sampler), "interleave"),
        (sampler.selector, "eps"),
    ):
        with pytest.raises(AttributeError, match=option):
            setattr(thing, option, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b: Clips(b, {"stpe": 1}), "^Clips: .*Did you mean 'step'"),
        (lambda b: Clips(b, {}, shift=4), r"Did you mean pixels=Pixels\(shift=\.\.\.\)"),
        (lambda b: Clips(b, {}, padd=None), "^Clips has no option 'padd'. Did you mean 'pad'"),
        (lambda b: Clips(b, {}, pad="zero"), "^Clips: pad .*Did you mean 'zeros'"),
        (lambda b: Clips(b, {}, crop=(2, 2)), r"^Clips .*pixels=Pixels\(crop="),
        (lambda b: Clips(b, {}, pixels=Pixels(shift=4)), "^Clips: .*declared as an Image"),
        (lambda b: Clips(b, [0, 1]), "^Clips: offsets must map"),
        (lambda b: Clips(b, {"step": [0.5]}), "^Clips: the offsets of 'step'"),
        (lambda b: Clips(b, {"step": []}), "^Clips: the offsets of 'step'"),
        (lambda b: Clips(b, {"step": [[0], [1, 2]]}), "^Clips: the offsets of 'step'"),
        (lambda b: Clips(b, {"step": 2**62}), "^Clips: the farthest offset"),
        (lambda b: Clips(b, {"step": [-2, 2]}, pad=None), "^Clips: .*need 5 consecutive steps"),
        (lambda b: Transitions(b, gamma=1, offsets={"reward": 1}), "^Transitions: .*sums"),
        (lambda b: Transitions(b, gamma=1, nstep=2), "^Transitions .*Did you mean 'n_step'"),
        (lambda b: Windows(b, 2, subset=b.episodes()["id"]), "^Windows: .*leave the subset"),
    ],
)
def test_bad_options_name_the_sampler_and_the_nearest_choice(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(episodes(4))


def test_setting_a_misspelt_option_is_not_ignored():
    with pytest.raises(AttributeError, match="Did you mean 'n_step'"):
        Transitions(episodes(4), gamma=1).nstep = 3
    with pytest.raises(AttributeError, match="no option 'shift'"):
        Clips(episodes(4), {}).shift = 3
    with pytest.raises(AttributeError, match="Mix has no option 'gamma'"):
        Mix(Transitions(episodes(4), gamma=1)).gamma = 0.5
    with pytest.raises(AttributeError, match="Did you mean 'beta'"):
        Prioritized().Beta = 1
    with pytest.raises(AttributeError, match="Did you mean 'frozen'"):
        episodes(4).froze = True
    with pytest.raises(TypeError, match="does not support item assignment"):
        Clips(episodes(4), {"step": 0}).offsets["step"] = 1


def test_repr_is_the_call_that_would_make_it():
    mix = Mix(Windows(episodes(3), 2, episodes="pad", lag=["reward"], select=Prioritized(1)))
    assert repr(mix) == (
        "Mix(Windows(length=2, episodes='pad', lag=('reward',), "
        "select=Prioritized(alpha=1, beta=0.4)))"
    )
