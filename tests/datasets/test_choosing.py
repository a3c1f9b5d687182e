"""`episodes=`, `images=` and `size=`."""

import shutil

import h5py
import numpy as np
import pytest
import torch

from dataset_truth import assert_episodes, expected, joined, rollouts, stored
from dataset_writers import (
    WRITERS,
    write_d4rl,
    write_dreamer,
    write_minari,
    write_ogbench,
    write_robomimic,
)
from gpubuf import Buffer, Field, Image, read, read_episodes

TRUTH = rollouts((5, 1, 7, 4, 2))
WANTED = [expected(rollout) for rollout in TRUTH]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, iter])
def test_episodes_apply_before_the_shard(tmp_path, kind):
    got = read_episodes(write_d4rl(tmp_path, TRUTH), episodes=kind([4, 3, 1, 0]), shard=(1, 2))
    assert_episodes(got, [WANTED[3], WANTED[0]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"episodes": [5]}, ValueError, "no episode 5.*from 0 to 4"),
        ({"episodes": range(10**12)}, ValueError, "no episode 5"),
        ({"episodes": [-1]}, ValueError, "at least 0"),
        ({"episodes": []}, ValueError, "names no episode"),
        ({"episodes": "train"}, ValueError, "no split 'train'.*none"),
        ({"episodes": 3}, TypeError, "sequence"),
        ({"episodes": np.ones(5, bool)}, TypeError, "mask"),
        ({"size": 64}, ValueError, "height, width"),
        ({"size": (0, 4)}, ValueError, "size"),
        ({"images": ["nope"]}, ValueError, "has no 'nope'"),
        ({"images": ["obs"]}, ValueError, "'obs'.*two axes or three"),
    ],
)
def test_bad_choices(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        read_episodes(write_d4rl(tmp_path, TRUTH), **options)


def test_robomimic_splits(tmp_path):
    path = write_robomimic(tmp_path, TRUTH)
    with h5py.File(path, "a") as file:
        file["mask/train"], file["mask/valid"] = np.array([b"demo_3", b"demo_0"]), ["demo_4"]
    assert_episodes(read_episodes(path, episodes="train"), [WANTED[0], WANTED[3]])
    assert_episodes(read_episodes(path, episodes="valid"), WANTED[4:])


def test_ogbench_splits(tmp_path):
    write_ogbench(tmp_path, TRUTH[:2]).rename(tmp_path / "antmaze-val.npz")
    write_ogbench(tmp_path, TRUTH[2:])
    assert [len(read(tmp_path, episodes=split)) for split in ("train", "val")] == [16, 8]


def test_minari_episodes_keep_their_numbers_when_others_are_missing(tmp_path):
    shutil.rmtree(write_minari(tmp_path, TRUTH, "arrow") / "data/1")
    assert_episodes(read_episodes(tmp_path, episodes=[0, 2]), [WANTED[0], WANTED[2]])


def test_images_overrides_the_guess(tmp_path):
    def extra(r):
        whole = np.ones((len(r.obs), 4, 6), np.int64)
        return {"grid": r.obs, "map": whole, "log_view": r.obs}

    write_dreamer(tmp_path, rollouts(frame=(6, 8, 3)), extra=extra)
    fields = read(tmp_path, images=["image", "map", "log_view"], size=(2, 2)).fields
    assert fields["image"] == fields["log_view"] == Image((2, 2, 3))
    assert (fields["map"], fields["grid"]) == (Image((2, 2, 1)), Field((6, 8, 3), torch.uint8))


@pytest.mark.parametrize("name", ["exorl", "d4rl", "minari-arrow"])
@pytest.mark.parametrize("size", [(3, 4), (4, 5), (9, 8), (1, 1)])
def test_size_averages_over_areas(tmp_path, name, size):
    planar = name == "exorl"
    truth = rollouts(frame=(3, 6, 8) if planar else (6, 8, 3))
    frames = joined(read_episodes(WRITERS[name][1](tmp_path, truth), size=size))["obs"]
    stored = np.concatenate([rollout.obs for rollout in truth])
    frames, stored = (a.transpose(0, 2, 3, 1) if planar else a for a in (frames, stored))
    fine = stored.repeat(size[0], 1).repeat(size[1], 2)  # now both sizes divide it
    means = fine.reshape(-1, size[0], 6, size[1], 8, 3).mean((2, 4))
    assert frames.dtype == np.uint8 and np.abs(frames - means).max() <= 0.501


def test_size_fits_frames_to_another_buffer(tmp_path):
    path = write_d4rl(tmp_path, rollouts(frame=(12, 16, 3)))
    like = Buffer({"obs": Image((3, 6, 8), layout="CHW")}, 8)
    small = joined(read_episodes(path, size=(6, 8)))["obs"].transpose(0, 3, 1, 2)
    assert np.array_equal(stored(read(path, like=like, size=(6, 8)))["obs"], small)
