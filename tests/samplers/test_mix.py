"""Several samplers in one batch."""

import copy

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_same, counting, episodes
from gpubuf import Buffer, Field, Image, Mix, NotReady, OnlineFirst, Pixels, Prioritized, Windows


def filled(seed):
    buffer = Buffer({"obs": Image((3, 4, 3)), "step": NUMBER, "is_last": FLAG}, 12)
    frames = np.random.default_rng(seed).integers(0, 256, (12, 3, 4, 3), np.uint8)
    buffer.extend({"obs": frames, "step": np.arange(12), "is_last": np.arange(12) % 4 == 3}, env=0)
    return buffer


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(
    "pixels", [Pixels(), Pixels(torch.float16, layout="channels_last", stack=2)]
)
def test_rows_are_those_that_each_sampler_would_give(backend, interleave, time_major, pixels):
    buffers = filled(0), filled(1)

    def samplers():
        common = {"time_major": time_major, "pixels": pixels, "first_only": ["step"]}
        return [
            Windows(buffers[0], 3, episodes="pad", seed=0, **common),
            Windows(buffers[1], 3, select=Prioritized(), seed=1, **common),
        ]

    mix, alone, out = Mix(*samplers(), interleave=interleave), samplers(), None
    for counts in ((6, 2), (0, 8), (3, 5)):
        out = mix.sample(*counts, out=out)
        assert out["source"].bincount(minlength=2).tolist() == list(counts)
        for source, count in enumerate(counts):
            rows = (out["source"] == source).nonzero()[:, 0]
            got = {k: v.index_select(int(time_major and v.ndim > 1), rows) for k, v in out.items()}
            if count:
                expected = alone[source].sample(count)
                assert_same({key: got[key] for key in expected}, expected)
            filled_in = {"mask": True} if source else {"weight": 1, "start_id": -1}
            assert all((got[key] == value).all() for key, value in filled_in.items())


def test_the_order_of_sources():
    a, b = (Windows(counting(5, 5), 2) for _ in "ab")
    assert Mix(a, b).sample(4, 2)["source"].tolist() == [0, 0, 0, 0, 1, 1]
    assert Mix(a, b, interleave=True).sample(4, 2)["source"].tolist() == [0, 1, 0, 0, 1, 0]


def test_an_empty_source_matters_only_if_rows_are_asked_of_it():
    fresh = Windows(counting(6, 6), 2, select=OnlineFirst())
    mix = Mix(fresh, Windows(counting(0, 5), 2))
    assert not mix.ready() and mix.ready(3, 0)
    with pytest.raises(NotReady):
        mix.sample(3, 1)
    assert mix.sample(3, 0)["step"][:, 0].tolist() == [0, 2, 4]


def test_state_dict_resumes():
    buffer = counting(50, 50)
    mix, other = (Mix(Windows(buffer, 2), Windows(buffer, 2, select=OnlineFirst())) for _ in "ab")
    mix.sample(3, 3)
    other.load_state_dict(mix.state_dict())
    assert_same(other.sample(3, 3), mix.sample(3, 3))


def test_differences_are_refused_at_construction():
    buffer = filled(0)
    plain = Windows(buffer, 2)
    for other, message in (
        (Windows(buffer, 3), "'obs'"),
        (Windows(buffer, 2, time_major=True), "'obs'"),
        (Windows(buffer, 2, pixels=Pixels(torch.float16)), "'obs'.*float16"),
        (Windows(buffer, 2, keys=["obs", "is_last"]), "lacks.*'step'"),
    ):
        with pytest.raises(ValueError, match=message):
            Mix(plain, other)
    with pytest.raises(ValueError, match="'source'"):
        Mix(Windows(Buffer({"source": Field()}, 5), 1))
    for counts in ((1,), (1, -1), (0, 0)):
        with pytest.raises(ValueError, match="count"):
            Mix(plain, plain).sample(*counts)


def test_copies_that_went_different_ways_can_be_mixed_and_written_back(backend):
    original = counting(3, 9)
    duplicate = copy.deepcopy(original)
    original.add({"step": [3], "env": [0]})
    duplicate.add({"step": [-3], "env": [0]})
    batch = Mix(Windows(original, 4), Windows(duplicate, 4)).sample(1, 1)
    for buffer in (original, duplicate):
        buffer.update(batch["id"], {"env": batch["step"]})
    assert [b.steps()["env"].tolist() for b in (original, duplicate)] == [
        [0, 1, 2, 3],
        [0, 1, 2, -3],
    ]


def test_time_major_masks_are_filled_in(backend):
    padded = Windows(episodes(2), 3, episodes="whole", time_major=True)
    for interleave in (False, True):
        mix = Mix(Windows(episodes(3), 3, time_major=True), padded, interleave=interleave)
        batch = mix.sample(2, 1)
        assert batch["mask"].T.tolist() == [
            [True, True, not source] for source in batch["source"].tolist()
        ]
