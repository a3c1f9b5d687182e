"""Diffusion Policy's zarr, and stable-worldmodel's HDF5."""

import json
import shutil
import sys

import h5py
import numcodecs
import numpy as np
import pytest
import zarr

from dataset_truth import (
    after,
    assert_episodes,
    expected,
    joined,
    refused,
    rollouts,
    stored,
    without,
)
from dataset_writers import recorded_rows, write_stable_worldmodel, write_zarr
from gpubuf import Field, Image, read, read_episodes
from gpubuf.datasets import blocks

TRUTH = rollouts(terminate=False)
WANTED = [without(expected(rollout, final=False), "reward") for rollout in TRUTH]


@pytest.mark.parametrize("form", ["folder", "zip", "zip of a folder", "nested chunks"])
def test_zarr(tmp_path, monkeypatch, form):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 500)
    encoding = {"name": "v2", "separator": "/" if form == "nested chunks" else "."}
    path = write_zarr(tmp_path, TRUTH, chunk_key_encoding=encoding)
    if "zip" in form:
        shutil.make_archive(path, "zip", *([path] if form == "zip" else [tmp_path, path.name]))
        shutil.rmtree(path)
    assert_episodes(read_episodes(tmp_path), WANTED)
    assert_episodes([stored(read(tmp_path))], [joined(WANTED)])


def test_float_frames_of_whole_numbers_become_bytes(tmp_path):
    truth = rollouts(frame=(6, 8, 3))
    path = write_zarr(tmp_path, truth, lambda r: {"img": np.float32(r.obs[:-1])})
    buffer = read(path)
    assert buffer.fields["img"] == Image((6, 8, 3))
    assert np.array_equal(stored(buffer)["img"], stored(buffer)["state"])
    zarr.open_array(path / "data/img", mode="a")[16, 0, 0, 0] = 0.5
    refused(path, "data/img.*uint8 cannot hold, such as 0.5")
    assert read(path, images=[]).fields["img"] == Field((6, 8, 3))


@pytest.mark.parametrize("link", [False, True])
def test_a_missing_chunk_matters_only_to_its_episodes(tmp_path, link):
    chunk = write_zarr(tmp_path, TRUTH) / "data/state/2.0"
    chunk.unlink()
    if link:
        chunk.symlink_to("nowhere")
    refused(tmp_path, "data/state.*chunk 2.0 is missing")
    assert_episodes(read_episodes(tmp_path, episodes=[0, 3]), WANTED[::3])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"compressor": {"id": "imagecodecs_jpeg2k"}}, "codec 'imagecodecs_jpeg2k'"),
        ({"filters": [{"id": "pickle"}]}, "codec 'pickle'"),
        ({"chunks": [10**9, 3]}, "1,073,741,824 bytes"),
        ({"chunks": [0, 3]}, "impossible"),
        ({"shape": [16, 3]}, "ragged"),
    ],
)
def test_flawed_zarr_headers(tmp_path, change, cause):
    header = write_zarr(tmp_path, TRUTH) / "data/state/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    refused(tmp_path, f"pusht.zarr.*{cause}")


@pytest.mark.parametrize("ends", [[5, 6, 13, 16], [5, 6, 13, 18], [6, 5, 13, 17], [-1, 6, 13, 17]])
def test_episode_ends_must_fit_the_arrays(tmp_path, ends):
    zarr.open_array(write_zarr(tmp_path, TRUTH) / "meta/episode_ends", mode="a")[:] = ends
    refused(tmp_path, "episode_ends")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("chunks", [(4, 2, 5), (100, 9, 9), (1, 3, 1)])
@pytest.mark.parametrize("compressor", [None, numcodecs.Zlib()])
def test_zarr_chunks_of_any_shape_and_order(tmp_path, order, chunks, compressor):
    path = write_zarr(tmp_path, TRUTH)
    values = np.arange(sum(map(len, TRUTH)) * 12).reshape(-1, 3, 4).astype(">i4")
    filters = [numcodecs.Delta(">i4"), numcodecs.Shuffle(4)]
    options = {"chunks": chunks, "order": order, "filters": filters, "compressors": compressor}
    zarr.open_group(path, mode="a").create_array("data/grid", data=values, **options)
    np.testing.assert_array_equal(joined(read_episodes(path))["grid"], values)


def test_zarr_rewards_may_lack_chunks_of_the_fill_value(tmp_path):
    path = write_zarr(tmp_path, TRUTH)
    group, rows = zarr.open_group(path, mode="a"), sum(map(len, TRUTH))
    rewards = group.create_array("data/reward", shape=rows, chunks=2, dtype="f4", fill_value=-1)
    rewards[5] = 3
    np.testing.assert_array_equal(joined(read_episodes(path))["reward"], rewards[:])


def test_zarr_format_3_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    zarr.open_group(tmp_path / "new.zarr", mode="w")
    refused(tmp_path, "new.zarr: is in Zarr format 3")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match="pip install zarr"):
        read(tmp_path)


def test_recorded_and_converted_episodes_in_one_file(tmp_path):
    def rows(r):
        converted = {"pixels": r.obs[:-1], "action": r.action, "reward": r.reward}
        converted |= {"terminated": r.last(r.terminated), "truncated": r.last(False)}
        return converted | {"step_idx": np.arange(len(r))} if len(r) > 4 else recorded_rows(r)

    truth = rollouts((2, 3, 5, 6, 4, 7))
    got = read_episodes(write_stable_worldmodel(tmp_path, truth, rows))
    assert_episodes(got, [expected(r, final=len(r) <= 4) for r in truth])


@pytest.mark.parametrize("sign", ["action", "reward"])
def test_either_nan_shows_a_final_row(tmp_path, sign):
    def rows(r):
        steps = recorded_rows(r)
        if sign == "action":
            return without(steps, "reward")
        return steps | {"action": after(np.int64(r.action), -(2**63))}  # NaN as an integer

    steps = joined(read_episodes(write_stable_worldmodel(tmp_path, TRUTH, rows)))
    wanted = joined(map(expected, TRUTH))
    assert np.array_equal(steps["action"], wanted["action"].astype(steps["action"].dtype))
    assert np.array_equal(steps["truncated"], wanted["truncated"])


def test_rows_outside_the_index_are_no_steps(tmp_path):
    path = write_stable_worldmodel(tmp_path, TRUTH)
    with h5py.File(path, "a") as file:
        for key in ("ep_len", "ep_offset"):
            file[key] = file.pop(key)[::2]
    with pytest.warns(UserWarning, match="lie in no episode"):
        assert_episodes(read_episodes(path), map(expected, TRUTH[::2]))
    for length, cause in ((20, "overlap"), (0, "empty")):
        with h5py.File(path, "a") as file:
            file["ep_len"][0] = length
        refused(path, cause)
    with h5py.File(path, "a") as file:
        file["ep_len"][:] = 6, 99
    refused(path, "'action' has 21 rows where 107")
