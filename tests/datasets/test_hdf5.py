"""HDF5 itself: chunks of any shape, and rows that a file declares but does not hold."""

import h5py
import numpy as np
import pytest

from dataset_truth import (
    TWELVE,
    assert_episodes,
    expected,
    joined,
    refused,
    rollouts,
    without,
)
from dataset_writers import (
    save_hdf5,
    transitions,
    write_maniskill,
    write_vd4rl,
)
from gpubuf import FormatError
from gpubuf.datasets import blocks, read_episodes
from gpubuf.datasets.containers import hdf5


@pytest.mark.parametrize("chunks", [(7, 1, 3, 4), (64, 3, 6, 5), (1, 2, 6, 2)])
@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"compression": "lzf"}])
@pytest.mark.parametrize("window", [450, 1 << 20])
def test_hdf5_chunks_that_straddle_blocks(tmp_path, monkeypatch, chunks, filters, window):
    truth = rollouts(TWELVE * 2, frame=(3, 6, 5))
    path = write_vd4rl(tmp_path, truth, rows=1000) / "0.hdf5"
    with h5py.File(path, "a") as file:
        frames = file.pop("observation")[:]
        options = {"compression": "gzip", "chunks": chunks} | filters
        file.create_dataset("observation", data=frames, **options)
    monkeypatch.setattr(hdf5, "CACHE_BYTES", window)
    monkeypatch.setattr(hdf5, "INFLATE_BYTES", 500)
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 2000)
    assert_episodes(read_episodes(path), map(expected, truth))


def reserve(path, arrays, rows, **options):
    """Arrays with room for `rows` more, as a recorder leaves them when it stops early."""
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            shape, chunks = (len(values) + rows, *values.shape[1:]), options.get("chunks")
            chunks = {"chunks": (chunks, *shape[1:])} if type(chunks) is int else {}
            chunks |= {} if values.dtype.kind == "f" else {"fillvalue": None}
            file.create_dataset(key, shape, values.dtype, **options | chunks)[: len(values)] = (
                values
            )
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": 1}, {"chunks": 5}, {"compression": "gzip"}, {"chunks": 5, "fillvalue": np.nan}],
    ids=str,
)
def test_rows_that_were_reserved_and_never_written(tmp_path, options):
    truth = rollouts((7, 5))
    arrays = joined(map(transitions, truth))
    arrays["timeouts"][-1] = False
    with pytest.warns(UserWarning, match="last 988 of 1,000 rows"):
        episodes = read_episodes(reserve(tmp_path / "a.h5", arrays, 988, **options))
    assert_episodes(episodes, map(expected, truth))

    r = truth[0]
    arrays = {"traj_0/obs": r.obs, "traj_0/actions": r.action, "traj_0/rewards": r.reward}
    path = reserve(tmp_path / "a.h5", arrays | {"traj_0/terminated": r.last()}, 988, **options)
    with pytest.warns(UserWarning, match="last 988 of"):
        assert_episodes(read_episodes(path), [expected(r)])


@pytest.mark.parametrize("key", ["observations", "actions"])
@pytest.mark.parametrize("kind", ["hole", "empty", "virtual", "external"])
def test_an_array_with_rows_that_do_not_exist(tmp_path, key, kind):
    arrays = joined(map(transitions, rollouts()))
    values = arrays.pop(key)
    path, like = save_hdf5(tmp_path / "a.h5", arrays), (values.shape, values.dtype)
    with h5py.File(path, "a") as file:
        if kind == "hole":
            array = file.create_dataset(key, *like, chunks=(4, 1))
            array[:4], array[8:] = values[:4], values[8:]
        elif kind == "virtual":
            layout = h5py.VirtualLayout(*like)
            layout[:] = h5py.VirtualSource("part.data", key, values.shape)
            file.create_virtual_dataset(key, layout)
        else:
            raw = [(str(tmp_path / "raw"), 0, values.nbytes)] if kind == "external" else None
            file.create_dataset(key, *like, external=raw)
    refused(path, f"{key}.*row [014] was never written")
    if kind == "virtual":
        save_hdf5(tmp_path / "part.data", {key: values})
        assert_episodes(read_episodes(path), map(expected, rollouts()))


def test_flags_that_were_never_set_are_false(tmp_path):
    truth = rollouts(terminate=False)
    path = save_hdf5(tmp_path / "a.h5", without(joined(map(transitions, truth)), "terminals"))
    with h5py.File(path, "a") as file:
        file.create_dataset("terminals", (17,), bool)
    assert_episodes(read_episodes(path), map(expected, truth))


def test_an_array_that_changes_after_the_scan_is_an_error(tmp_path):
    path = write_maniskill(tmp_path, rollouts((3,)))
    episodes = read_episodes(path)
    with h5py.File(path, "a") as file:
        del file["traj_0/rewards"]
        file["traj_0/rewards"] = np.ones((1000, 50), np.float32)
    with pytest.raises(FormatError, match="traj_0/rewards"):
        list(episodes)
