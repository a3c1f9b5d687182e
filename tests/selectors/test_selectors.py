"""How often each start is drawn. That only valid ones are is checked in test_model.py."""

import io

import numpy as np
import pytest
import torch

from builders import (
    assert_frequencies,
    assert_same,
    assert_uniform,
    count_on,
    counting,
    episodes,
    starts,
)
from gpubuf import (
    Buffer,
    ByEpisode,
    Field,
    OnlineFirst,
    Prioritized,
    Recent,
    Selector,
    Shuffled,
    Transitions,
    Weighted,
    Windows,
)
from gpubuf_kernels.core.structs import GOLDEN, MIX_1, MIX_2, RANDOM_BITS
from random_samplers import SELECTORS


def ids_of(buffer, env=0):
    return buffer.steps(env, ["id"])["id"]


def test_new_starts_get_the_highest_priority(backend):
    buffer, selector = counting(2, 10), Prioritized(alpha=0.5, beta=1)
    sampler = Windows(buffer, 1, select=selector, seed=0)
    selector.update(ids_of(buffer), [1, 16])
    count_on(buffer, 2, 3)
    batch = sampler.sample(900)
    assert_frequencies(batch["step"][:, 0].tolist(), {0: 1, 1: 4, 2: 4})
    assert torch.equal(batch["weight"], torch.where(batch["step"][:, 0] == 0, 1, 0.25))
    selector.beta = 0.5
    assert sampler.at(ids_of(buffer))["weight"].tolist() == [1, 0.5, 0.5]


def test_no_priority_makes_an_invalid_start(backend):
    buffer, selector = counting(15, 10), Prioritized()
    sampler = Windows(buffer, 4, select=selector, seed=0)
    selector.update(ids_of(buffer)[8:9], [1e9])
    count_on(buffer, 15, 16)
    assert_uniform(starts(sampler, 500), range(6, 13))


def test_late_and_repeated_priorities(backend):
    buffer, selector = counting(4, 4), Prioritized(alpha=1)
    Windows(buffer, 1, select=selector)
    old = ids_of(buffer)
    count_on(buffer, 4, 6)
    selector.update(old[[0, 2, 3, 2]], [50, 70, 0, 3])
    count_on(buffer, 6, 7)
    assert selector.weights(ids_of(buffer)).tolist() == [1e-6, 1, 1, 3]


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_bad_priorities_change_nothing(bad):
    buffer, selector = counting(2, 2), Prioritized()
    Windows(buffer, 1, select=selector)
    with pytest.raises(ValueError, match="priorities"):
        selector.update(ids_of(buffer), [5, bad])
    with pytest.raises(ValueError, match="shape"):
        selector.update(ids_of(buffer)[:, None], [[5], [5]])
    assert selector.weights(ids_of(buffer)).tolist() == [1, 1]


def test_plain_weights_set_the_shares(backend):
    buffer, selector = counting(3, 3), Weighted()
    sampler = Windows(buffer, 1, select=selector, seed=0)
    selector.set_weights(ids_of(buffer)[1:], [2, 5])
    assert_frequencies(starts(sampler, 400), {0: 1, 1: 2, 2: 5})
    with pytest.raises(ValueError, match="weights must be finite and positive"):
        selector.set_weights(ids_of(buffer)[:1], [0])


def test_small_priorities_stay_reachable_beside_a_large_one():
    buffer, selector = counting(1_000_001, 1_000_001), Prioritized(alpha=1)
    sampler = Windows(buffer, 1, select=selector, seed=0)
    selector.update(ids_of(buffer), np.r_[1e6, np.full(1_000_000, 1e-3)])
    drawn = np.array(starts(sampler, 400_000))
    quarters = np.where(drawn == 0, -1, (drawn - 1) // 250_000)
    assert_frequencies(quarters.tolist(), {-1: 1e6} | dict.fromkeys(range(4), 250))


def test_sums_do_not_drift():
    buffer, selector = counting(3000, 3000), Prioritized(alpha=1)
    sampler, ids, rng = (
        Windows(buffer, 1, select=selector, seed=0),
        ids_of(buffer),
        np.random.default_rng(0),
    )
    for _ in range(2000):
        selector.update(ids[rng.integers(3000, size=1000)], 10 ** rng.uniform(-6, 6, 1000))
    for part in ids.split(50):
        selector.update(part, np.full(50, 1e-6))
    assert float(selector._tree.nodes[-1]) == pytest.approx(3000e-6, rel=1e-12)
    assert_uniform([step // 300 for step in starts(sampler, 5000)], range(10))


def test_past_two_to_the_24_steps():
    count = 2**24 + 1000
    buffer, selector = Buffer({"step": Field((), torch.int32)}, count), Prioritized(alpha=1)
    buffer.extend({"step": np.arange(count, dtype=np.int32)}, env=0)
    sampler = Windows(buffer, 1, select=selector, seed=0)
    selector.update(ids_of(buffer)[-2:], [count, 2 * count])
    drawn = [max(step - (count - 3), 0) for step in starts(sampler)]
    assert_frequencies(drawn, {0: 1, 1: 1, 2: 2})


def state_that_draws(bits, number):
    """A random state whose number of that rank has these bits: SplitMix64, run backwards."""
    word = bits << 64 - RANDOM_BITS
    for shift, factor in (31, MIX_2), (27, MIX_1), (30, 1):
        word = (word ^ word >> shift ^ word >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    key = (word - number * GOLDEN + 2**63) % 2**64 - 2**63
    return {"random": torch.tensor([key, 0, 0])}


@pytest.mark.parametrize("name", ["prioritized", "recent"])
@pytest.mark.parametrize("bits", [0, 2**RANDOM_BITS - 1])
def test_extreme_random_numbers_land_on_valid_starts(backend, name, bits):
    buffer, selector = counting(150, 200, envs=2), SELECTORS[name]()
    sampler = Windows(buffer, 40, select=selector)
    if name == "prioritized":
        selector.update(ids_of(buffer), np.random.default_rng(0).random(100))
    saved = sampler.state_dict()
    for number in range(2):  # each selector takes two for a row
        sampler.load_state_dict(state := saved | state_that_draws(bits, number))
        assert selector.random(2)[number] == bits / 2**RANDOM_BITS
        sampler.load_state_dict(state)
        assert selector.is_valid(selector.draw(1)).all()


def test_recent_halves_by_age_in_each_env(backend):
    buffer = counting(3, 24, envs=3)
    sampler = Windows(buffer, 2, stride=2, select=Recent(2), seed=0)
    for step in range(3, 20):
        buffer.add({"step": [step] * 3, "env": [0, 1, 2]}, mask=[True, step < 6, False])
        sampler.sample(1)
    batch = sampler.sample(5000)
    drawn = zip(batch["env"][:, 0].tolist(), batch["step"][:, 0].tolist(), strict=True)
    expected = {
        (env, step): 0.5 ** ((head - 1 - step) / 2)
        for env, head in enumerate([20, 6, 3])
        for step in range(max(0, head - 8), head - 1, 2)
    }
    assert_frequencies(list(drawn), expected)


def test_recent_late_in_a_run_and_at_extreme_half_lives():
    buffer = counting(3_000_000, 10)
    assert_uniform(
        starts(Windows(buffer, 1, select=Recent(1e15), seed=0)), range(2_999_990, 3_000_000)
    )
    assert set(starts(Windows(buffer, 1, select=Recent(0.01), seed=0))) == {2_999_999}


def test_online_first_gives_each_fresh_window_once(backend):
    buffer = counting(7, 100, envs=2)
    sampler = Windows(buffer, 3, select=OnlineFirst(), seed=0)

    def drawn(rows):
        batch = sampler.sample(rows)
        return list(zip(batch["step"][:, 0].tolist(), batch["env"][:, 0].tolist(), strict=True))

    assert drawn(3) == [(0, 0), (0, 1), (3, 0)]
    count_on(buffer, 7, 9)
    rows = drawn(1003)
    assert rows[:3] == [(3, 1), (6, 0), (6, 1)]
    assert_uniform(rows[3:], [(step, env) for step in range(7) for env in range(2)])


def test_online_first_begins_anew_in_each_episode():
    sampler = Windows(episodes(7, 2, 6), 3, episodes="within", select=OnlineFirst())
    assert starts(sampler, 4) == [0, 3, 9, 12]


def test_shuffled_epochs(backend):
    buffer = counting(10, 10)
    sampler = Windows(buffer, 1, select=Shuffled(), seed=0)
    drawn = starts(sampler, 7) + starts(sampler, 17)
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == list(range(10))
    assert drawn[:10] != drawn[10:20]
    count_on(buffer, 10, 13)
    left = set(range(3, 10)) - set(drawn[20:])
    assert set(starts(sampler, len(left))) == left
    assert sorted(starts(sampler, 10)) == list(range(3, 13))


def test_by_episode_counts_remnants_and_skips_episodes_without_starts(backend):
    buffer = episodes(10, 1, 3, 9, capacity=16, close=False)
    expected = {7: 4, 8: 4, 11: 4, 12: 4} | dict.fromkeys(range(14, 22), 1)
    assert_frequencies(
        starts(Transitions(buffer, gamma=1, select=ByEpisode(), seed=0), 3000), expected
    )


@pytest.mark.parametrize("name", SELECTORS)
def test_state_survives_torch_save_and_fits_a_buffer_with_the_same_steps(name):
    def make(seed):
        buffer = episodes(9, 4, 30, 7, capacity=40)
        return Windows(buffer, 3, episodes="within", select=SELECTORS[name](), seed=seed)

    sampler, restored = make(0), make(1)
    for _ in range(3):
        batch = sampler.sample(2)
        if name == "prioritized":
            sampler.selector.update(batch["start_id"], [3, 7])
    torch.save(sampler.state_dict(), file := io.BytesIO())
    expected = [sampler.sample(9) for _ in range(5)]
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for batch in expected:
        assert_same(restored.sample(9), batch, skip=["id", "start_id"])


def test_misuse_is_named():
    buffer, selector = counting(5, 5), Prioritized()
    with pytest.raises(RuntimeError, match="select="):
        selector.update([0], [1])
    state = Windows(buffer, 1, select=selector).state_dict()
    with pytest.raises(ValueError, match="already serves"):
        Windows(buffer, 1, select=selector)
    with pytest.raises(ValueError, match="select=Prioritized"):
        Windows(buffer, 1).load_state_dict(state)
    with pytest.raises(ValueError, match="newer than the buffer"):
        Windows(counting(3, 5), 1, select=Prioritized()).load_state_dict(state)
    with pytest.raises(ValueError, match="is_first"):
        Windows(buffer, 1, select=ByEpisode())


def test_a_users_selector_cannot_cause_a_wrong_batch():
    class Newest(Selector):
        beyond = 0

        def draw(self, count):
            return (self.all_starts().max() + self.beyond).expand(count)

    sampler = Windows(counting(9, 5, device="cpu"), 2, select=Newest())
    assert starts(sampler, 2) == [7, 7]
    sampler.selector.beyond = 1
    with pytest.raises(ValueError, match=r"Newest\.draw.*not live, valid"):
        sampler.sample(2)


def test_a_users_outputs_are_checked():
    class Labelled(Selector):
        outputs = {"label": torch.float32}  # noqa: RUF012

        def draw(self, count):
            return self.uniform(count)

        def describe(self, start_ids):
            return {"label": torch.ones(1, device=self.device)}

    sampler = Windows(counting(3, 5), 1, select=Labelled())
    assert sampler.sample(1)["label"].tolist() == [1]
    with pytest.raises(TypeError, match=r"Labelled\.describe"):
        sampler.sample(2)


def test_a_users_selector_can_test_ids_and_draw_numbers():
    class SometimesLater(Selector):
        def draw(self, count):
            oldest = self.all_starts().min().expand(count)
            assert self.is_valid(oldest).all() and not self.is_valid(oldest - 1).any()
            return oldest + (self.random(count) < 0.25)

    sampler = Windows(counting(9, 5), 2, select=SometimesLater(), seed=0)
    assert_frequencies(starts(sampler), {4: 3, 5: 1})
