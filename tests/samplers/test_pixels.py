"""Shifts, crops and normalisation, against frames whose pixels name their own place."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from einops import rearrange

from builders import FLAG, assert_same, assert_uniform
from gpubuf import Buffer, Field, Image, Pixels, Transitions, Windows

HEIGHT, WIDTH = 12, 16


def atlas(steps=6, fields=("obs",), **options):
    """Channel 0 is a pixel's row, channel 1 its column, and channel 2 its step."""
    step, y, x = np.meshgrid(*map(np.arange, (steps, HEIGHT, WIDTH)), indexing="ij")
    frames = np.stack([y, x, step], -1).astype(np.uint8)
    images = dict.fromkeys(fields, Image((HEIGHT, WIDTH, 3), **options))
    buffer = Buffer(images | {"reward": Field(), "terminated": FLAG, "is_last": FLAG}, steps)
    zeros = dict.fromkeys(("reward", "terminated"), np.zeros(steps, bool))
    buffer.extend(dict.fromkeys(fields, frames) | zeros, env=0, episode=True)
    return buffer, torch.from_numpy(frames)


def corners(frames):
    """Of uint8 [..., C, h, w], from a pixel that no shift of these tests moves outside."""
    return [tuple(c) for c in (frames[..., :2, 4, 4].long() - 4).reshape(-1, 2).tolist()]


def test_corners_are_uniform_with_their_ends(backend):
    pixels = Pixels(torch.uint8, shift=1, crop=(HEIGHT - 1, WIDTH - 4))
    rows = 200 if backend == "interpreter" else 3000
    drawn = corners(Windows(atlas()[0], 2, pixels=pixels, seed=0).sample(rows)["obs"])
    assert_uniform(drawn, list(product(range(-1, 3), range(-1, 6))))


CASES = [
    (torch.float32, "CHW", 1, None, None),
    (torch.uint8, "CHW", 2, (9, 12), None),
    (torch.float16, "HWC", 3, (10, 8), None),
    (torch.bfloat16, "channels_last", 1, None, 9000),
    (torch.float64, "HWC", 2, (9, 11), 9000),
    (torch.float32, "CHW", 2, (12, 13), 9000),
]


@pytest.mark.varied
@pytest.mark.parametrize("store", ["device", "disk"])
@pytest.mark.parametrize(("dtype", "layout", "stack", "crop", "max_bytes"), CASES, ids=str)
def test_every_form_equals_torch_at_the_same_corners(
    backend, store, tmp_path, dtype, layout, stack, crop, max_bytes
):
    buffer, frames = atlas(max_bytes=max_bytes, store=tmp_path if store == "disk" else None)
    mean, std = torch.tensor([0.1, 0.2, 0.3]).double(), torch.tensor([0.5, 2, 0.3]).double()
    norm = {"mean": mean, "std": std} if dtype.is_floating_point else {}
    forms = (
        Pixels(dtype, (-1, 1), layout, stack, shift=3, crop=crop, **norm),
        Pixels(torch.uint8, shift=3, crop=crop),
    )
    got, plain = (
        Windows(buffer, 4, episodes="pad", pixels=form, seed=0).sample(5) for form in forms
    )
    images = (
        got["obs"].cpu()
        if layout == "HWC"
        else rearrange(got["obs"].cpu(), "b t c h w -> b t h w c")
    )
    assert images.dtype is dtype and images.is_contiguous() == (layout != "CHW")
    steps, real = plain["obs"][:, :, 2, 0, 0].flatten().tolist(), got["mask"].flatten().tolist()
    for image, (top, left), step, is_real in zip(
        images.flatten(0, 1), corners(plain["obs"]), steps, real, strict=True
    ):
        rows, columns = (
            torch.arange(n) + at for n, at in zip(image.shape, (top, left), strict=False)
        )
        stacked = frames[(torch.arange(1 - stack, 1) + step).clamp(0)]
        expected = stacked[:, rows.clamp(0, HEIGHT - 1)][:, :, columns.clamp(0, WIDTH - 1)].double()
        expected = (expected / 127.5 - 1 - mean) / std if norm else expected
        torch.testing.assert_close(
            image, rearrange(expected * is_real, "s h w c -> h w (s c)").to(dtype)
        )


def test_who_shares_a_corner(backend):
    buffer, rows = atlas(fields=("a", "b", "c"))[0], 40
    forms = {
        "a": Pixels(torch.uint8, shift=3, draw="row"),
        "b": Pixels(torch.uint8, stack=2, shift=3),
    }
    forms["c"] = Pixels(torch.uint8, shift=3, crop=(9, 9), draw="center")
    batch = Transitions(
        buffer, gamma=1, offsets={"a": [0, 1], "b": [0, 1]}, pixels=forms, seed=0
    ).sample(rows)
    a, b = corners(batch["a"][:, 0]), corners(batch["b"][:, 0])
    assert a == corners(batch["a"][:, 1]) == corners(batch["next_a"])
    assert b == corners(batch["b"][:, 0, 3:])
    for other in (a, corners(batch["b"][:, 1]), corners(batch["next_b"])):
        assert Counter(map(tuple.__eq__, b, other))[True] < rows / 4
    assert set(corners(batch["c"])) == {(1, 3)}


def test_corners_follow_the_state_and_leave_the_starts_alone(backend):
    buffer = atlas()[0]
    shifted, plain = (
        Windows(buffer, 1, pixels=pixels, seed=0) for pixels in (Pixels(shift=3), None)
    )
    for _ in range(2):
        ids = plain.sample(9)["id"]
        assert torch.equal(shifted.sample(9)["id"], ids)
    state, first, second = shifted.state_dict(), shifted.at(ids[:, 0]), shifted.at(ids[:, 0])
    assert not torch.equal(first["obs"], second["obs"])
    shifted.load_state_dict(state)
    assert_same(shifted.at(ids[:, 0]), first)


def test_a_mapping_leaves_other_fields_at_the_default():
    batch = Windows(atlas(fields=("a", "b"))[0], 1, pixels={"a": None}).sample(1)
    assert (batch["a"].dtype, batch["b"].dtype) == (torch.uint8, torch.float32)


def test_a_shift_beyond_the_frame_repeats_its_edge():
    batch = Windows(atlas()[0], 1, pixels=Pixels(torch.uint8, shift=40), seed=0).sample(300)["obs"]
    assert (batch[:, 0, 0].diff(dim=1) <= 1).all() and (batch[:, 0, 1].diff(dim=2) <= 1).all()
    assert {0, WIDTH - 1} <= set(batch[:, 0, 1].float().mean((1, 2)).tolist())


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_large_batches_that_pass_the_cache_are_the_same(dtype, layout):
    frames = np.random.default_rng(0).integers(256, size=(9, 37, 41, 3), dtype=np.uint8)
    buffer = Buffer({"obs": Image((37, 41, 3))}, 9, device="cpu")
    buffer.extend({"obs": frames}, env=0)
    norm = {"mean": [1, 2, 3]} if dtype is torch.bfloat16 else {}
    sampler = Windows(buffer, 9, pixels=Pixels(dtype, layout=layout, **norm))
    assert (sampler.sample(500)["obs"] == sampler.sample(1)["obs"]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pixels(shift=-1), "shift"),
        (lambda: Pixels(crop=8), "crop must be"),
        (lambda: Pixels(draw="centre"), "Did you mean 'center'"),
        (lambda: Pixels(std=[1, 0, 1]), "std must be positive"),
        (lambda: Pixels(torch.uint8, mean=0), "float dtype"),
        (
            lambda: Windows(atlas()[0], 1, pixels=Pixels(crop=(13, 4))),
            "larger than the 12×16 frames of 'obs'",
        ),
        (lambda: Windows(atlas()[0], 1, pixels=Pixels(mean=[0, 1])), "'obs' has 3 channels"),
        (lambda: Windows(atlas()[0], 1, pixels={"ob": None}), "Did you mean 'obs'"),
    ],
)
def test_bad_forms_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_frames_that_are_not_declared_as_such_are_not_left_unstacked():
    flag, pixels = Field((), torch.bool), Pixels(stack=3)
    with pytest.raises(ValueError, match="no field is declared as an Image"):
        Windows(
            Buffer({"obs": Field((3, 8, 8), torch.uint8), "is_last": flag}, 9), 1, pixels=pixels
        )
    states = Buffer({"obs": Field((3,)), "is_last": flag}, 9)
    states.add({"obs": [[1, 2, 3]], "is_last": [True]})
    assert Windows(states, 1, pixels=pixels).sample(1)["obs"].tolist() == [[[1, 2, 3]]]
