"""Windows, and the form in which frames arrive."""

import numpy as np
import pytest
import torch

from builders import FLAG, assert_same, assert_uniform, count_on, counting, episodes, starts
from gpubuf import Buffer, Field, Image, NotReady, Pixels, Windows


def test_no_window_spans_the_write_head(backend):
    sampler = Windows(counting(15, 10), 4, seed=0)
    steps = sampler.sample(2000)["step"].cpu()
    assert torch.equal(steps - steps[:, :1], torch.arange(4).expand(2000, 4))
    assert_uniform(steps[:, 0].tolist(), range(5, 12))


def test_unwritten_rows_are_never_drawn():
    buffer = counting(5, 100)
    assert_uniform(starts(Windows(buffer, 4, seed=0)), {0, 1})
    assert set(starts(Windows(buffer, 5))) == {0}
    with pytest.raises(NotReady, match=r"6 consecutive steps.*holds 5"):
        Windows(buffer, 6).sample(1)


@pytest.mark.parametrize("stride", [1, 2])
def test_uneven_envs_share_by_their_starts(backend, stride):
    buffer = counting(3, 100, envs=5)
    lengths = [3, 9, 4, 20, 3]
    for env, length in enumerate(lengths):
        buffer.extend({"step": np.arange(3, length), "env": [env] * (length - 3)}, env=env)
    for length in (2, 4):
        batch = Windows(buffer, length, stride=stride, seed=0).sample(4000)
        drawn = list(zip(batch["env"][:, 0].tolist(), batch["step"][:, 0].tolist(), strict=True))
        valid = [(e, s) for e, n in enumerate(lengths) for s in range(0, n - length + 1, stride)]
        assert_uniform(drawn, valid)


def test_the_remnant_of_an_episode():
    buffer = episodes(7, 7, capacity=10)
    assert_uniform(starts(Windows(buffer, 4, episodes="within", seed=0)), {7, 8, 9, 10})
    assert_uniform(starts(Windows(buffer, 4, episodes="pad", seed=0)), range(4, 14))
    assert set(starts(Windows(buffer, 4, episodes="whole"))) == {7}


def test_lag_gives_what_led_into_each_step():
    buffer = episodes(2, 3, rewards=[1, 2, 3, 4, 5])
    batch = Windows(buffer, 5, lag=["reward"]).sample(1)
    assert batch["reward"].tolist() == [[0, 1, 0, 3, 4]]


def test_stacks_repeat_the_first_frame(backend):
    values = np.array([1, 2, 3, 4, 5, 9, 20, 21], np.uint8)
    buffer = Buffer({"obs": Image((1, 1, 1)), "is_first": FLAG}, 8)
    buffer.extend(
        {"obs": values.reshape(8, 1, 1, 1), "is_first": np.isin(values, [1, 9, 20])}, env=0
    )
    stacks = Windows(buffer, 8, pixels=Pixels(torch.uint8, stack=4)).sample(1)["obs"]
    assert stacks[0, 4:, :, 0, 0].tolist() == [[2, 3, 4, 5], [9] * 4, [20] * 4, [20, 20, 20, 21]]


@pytest.mark.parametrize("shape", [(16, 16, 1), (7, 13, 3), (37, 41, 4)])
@pytest.mark.parametrize("added", ["HWC", "CHW"])
def test_every_byte_in_every_form(backend, shape, added):
    frames = np.random.default_rng(0).permuted(np.arange(2 * np.prod(shape)) % 256)
    frames = torch.from_numpy(frames).byte().view(2, *shape)
    planar = frames.permute(0, 3, 1, 2)
    given = frames if added == "HWC" else planar
    buffer = Buffer({"obs": Image(given.shape[1:], layout=added)}, 2)
    buffer.extend({"obs": given}, env=0)

    def delivered(pixels):
        return Windows(buffer, 2, pixels=pixels).sample(1)["obs"][0].cpu()

    assert torch.equal(delivered(None), given)
    forms = {
        Pixels(): planar.float() / 255,
        Pixels(range=(-0.5, 0.5), layout="HWC"): frames.float() / 255 - 0.5,
        Pixels(range=(-1, 1), layout="channels_last"): planar.float() / 127.5 - 1,
        Pixels(range=(0, 255)): planar.float(),
        Pixels(torch.float16): (planar.float() / 255).half(),
        Pixels(torch.bfloat16, (-0.5, 0.5)): (planar.float() / 255 - 0.5).bfloat16(),
        Pixels(torch.float64, (-1, 1)): planar.double() / 127.5 - 1,
        Pixels(torch.uint8, layout="channels_last"): planar,
    }
    for pixels, expected in forms.items():
        got = delivered(pixels)
        if backend == "interpreter" and pixels.dtype is torch.bfloat16:  # it truncates
            torch.testing.assert_close(got, expected, rtol=2**-7, atol=0)
        else:
            assert got.dtype == expected.dtype
            assert torch.equal(got, expected), pixels
        assert (got.movedim(1, -1) if pixels.layout == "channels_last" else got).is_contiguous()


@pytest.mark.parametrize("layout", ["CHW", "channels_last"])
def test_out_is_refilled_in_place(backend, layout):
    buffer = Buffer({"obs": Image((4, 4, 3)), "is_last": FLAG}, 9)
    frames = np.random.default_rng(0).integers(0, 256, (9, 4, 4, 3), np.uint8)
    buffer.extend({"obs": frames, "is_last": np.arange(9) % 3 == 2}, env=0)
    fresh, refilling = (
        Windows(buffer, 3, episodes="pad", pixels=Pixels(layout=layout), seed=1) for _ in "ab"
    )
    fresh.sample(5)
    out = refilling.sample(5)
    addresses = [value.data_ptr() for value in out.values()]
    assert refilling.sample(5, out=out) is out
    assert [value.data_ptr() for value in out.values()] == addresses
    assert_same(out, fresh.sample(5))


def test_a_wrong_out_is_refused():
    sampler = Windows(counting(9, 9), 2)
    out = sampler.sample(4)
    for wrong in (out["step"][:3], out["step"].int(), out["step"].T.contiguous().T, None):
        with pytest.raises(ValueError, match=r"out\['step'\]"):
            sampler.sample(4, out=out | {"step": wrong})
    with pytest.raises(ValueError, match="keys"):
        sampler.sample(4, out={"step": out["step"]})


def test_autograd_notices_a_refill():
    buffer = episodes(5, rewards=np.arange(5))
    sampler, weight = Windows(buffer, 2), torch.ones((), requires_grad=True, device=buffer.device)
    batch = sampler.sample(3)
    loss = (batch["reward"] * weight).sum()
    sampler.sample(3, out=batch)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_recycled_memory_never_changes_what_is_still_held():
    buffer = Buffer({"obs": Image((64, 64, 3))}, 64, device="cpu")
    buffer.extend(
        {"obs": np.random.default_rng(0).integers(0, 256, (64, 64, 64, 3), np.uint8)}, env=0
    )
    sampler = Windows(buffer, 4, seed=0)
    held = [
        sampler.sample(4)["obs"],
        sampler.sample(4)["obs"][1, 2],
        sampler.sample(4)["obs"].numpy()[3],
    ]
    copies = [np.array(part.tolist()) for part in held]
    addresses = {sampler.sample(4)["obs"].data_ptr() for _ in range(10)}
    assert len(addresses) == 1
    assert all(np.array_equal(part, copy) for part, copy in zip(held, copies, strict=True))


def test_at_gives_the_chosen_rows_and_refuses_others():
    buffer = counting(15, 10)
    ids, sampler = buffer.steps(keys=["id"])["id"].tolist(), Windows(buffer, 4)
    assert sampler.at([ids[6], ids[0]])["step"].tolist() == [[11, 12, 13, 14], [5, 6, 7, 8]]
    foreign = counting(15, 10).steps(keys=["id"])["id"].tolist()
    for wrong in (ids[7], ids[0] - 1, -1, foreign[0]):
        with pytest.raises(ValueError, match="valid starts"):
            sampler.at([ids[0], wrong])


def test_seeds():
    buffer = counting(1000, 1000)
    assert starts(Windows(buffer, 1, seed=1)) == starts(Windows(buffer, 1, seed=1))
    assert starts(Windows(buffer, 1, seed=1)) != starts(Windows(buffer, 1, seed=2))
    torch.manual_seed(0)
    first, second = Windows(buffer, 1), Windows(buffer, 1)
    torch.manual_seed(0)
    assert starts(Windows(buffer, 1)) == starts(first) != starts(second)


def test_a_sampler_made_before_the_data_follows_it():
    buffer = counting(0, 4)
    sampler = Windows(buffer, 4)
    batches = sampler.batches(1)
    assert not sampler.ready()
    for start in (0, 4, 8):
        count_on(buffer, start, start + 4)
        assert next(batches)["step"].tolist() == [list(range(start, start + 4))]


@pytest.mark.heavy
def test_more_rows_than_a_grid_axis_holds(backend):
    steps = Windows(counting(1000, 1000), 2).sample(70_000)["step"]
    assert (steps[:, 1] == steps[:, 0] + 1).all()


def test_offsets_past_two_to_the_31(device_backend):
    """Only the pages near the end are touched, so this needs little real memory on a CPU."""
    capacity = 174_770
    buffer = Buffer({"obs": Image((64, 64, 3))}, capacity)
    ledger = buffer._storage.ledger
    ledger.resume(np.array([ledger.origin + capacity - 4]), np.array([-1]))
    frames = torch.randint(256, (6, 64, 64, 3), generator=torch.Generator().manual_seed(0)).byte()
    buffer.extend({"obs": frames}, env=0)
    planar = frames.permute(0, 3, 1, 2)
    assert torch.equal(buffer._storage.rings["obs"].rows[-4:].cpu(), planar[:4].flatten(1))
    assert torch.equal(Windows(buffer, 6).sample(1)["obs"][0].cpu(), planar.float() / 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": "within"}, "is_first"),
        ({"lag": ["step"]}, "is_first"),
        ({"episodes": "inside"}, "episodes must be"),
        ({"keys": ["nope"]}, "nope"),
        ({"stride": 0}, "stride"),
        ({"length": 11}, "never be drawn"),
        ({"pixels": "CHW"}, "pixels"),
        ({"select": "prioritized"}, "select"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Windows(counting(0, 10), **{"length": 2} | options)


@pytest.mark.parametrize("name", ["id", "mask"])
def test_a_field_named_like_an_output_is_refused(name):
    buffer = Buffer({name: Field(), "is_last": FLAG}, 10)
    with pytest.raises(ValueError, match=f"'{name}'"):
        Windows(buffer, 2, episodes="pad")
