"""STORM's pickles: every way NumPy writes them, and no way to run code."""

import gzip
import lzma
import os
import pickle
import pickletools
from collections import OrderedDict

import numpy as np
import pytest

from dataset_truth import joined
from dataset_writers import storm_arrays
from gpubuf import FormatError
from gpubuf.datasets import read_episodes
from gpubuf.datasets.containers import pickles


def assert_verbatim(path, arrays):
    ours = joined(read_episodes(path, format="storm_aligned", keys=["obs", "life_loss"]))
    for key in ("obs", "action", "reward", "life_loss"):
        np.testing.assert_array_equal(ours[key], arrays[key])
    np.testing.assert_array_equal(ours["terminated"], arrays["done"])
    assert ours["reward"].dtype == np.float32
    return ours


def from_numpy(major, data):
    """The pickle with its module names as that NumPy writes them, and no frames to resize."""
    old, new = (b"numpy._core", b"numpy.core")[:: 1 if major == 1 else -1]
    ops = list(pickletools.genops(data))
    out = []
    for (op, _, start), stop in zip(ops, [op[2] for op in ops[1:]] + [len(data)], strict=True):
        piece = data[start:stop].replace(old, new)
        if op.name == "SHORT_BINUNICODE":
            piece = piece[:1] + bytes([len(piece) - 2]) + piece[2:]
        out.append(b"" if op.name == "FRAME" else piece)
    return b"".join(out)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("major", [1, 2])
def test_protocols_and_numpy_versions(tmp_path, protocol, major):
    arrays = storm_arrays(done=[4, 11])
    arrays["reward"] = arrays["reward"].astype(">f8")
    extras = {"game": "Pong", "score": np.float32(3), "none": np.zeros(0), "infos": np.array([{}])}
    for obs in (arrays["obs"], np.asfortranarray(arrays["obs"]), arrays["obs"].swapaxes(1, 2)):
        data = from_numpy(major, pickle.dumps(arrays | {"obs": obs} | extras, protocol))
        assert (b"numpy._core" in data) == (major == 2)
        (tmp_path / "a.pkl").write_bytes(data)
        ours = assert_verbatim(tmp_path, arrays | {"obs": obs})
        assert np.flatnonzero(ours["is_last"]).tolist() == [4, 11, 19]


@pytest.mark.parametrize(("suffix", "pack"), [("xz", lzma.compress), ("GZ", gzip.compress)])
def test_compressed_and_made_of_lists(tmp_path, suffix, pack):
    arrays = storm_arrays()
    lists = OrderedDict((key, list(values)) for key, values in arrays.items())
    (tmp_path / f"a.pkl.{suffix}").write_bytes(pack(pickle.dumps(lists)))
    assert_verbatim(tmp_path, arrays)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)], ids=["plain", "gz"])
@pytest.mark.parametrize("order", "CF")
def test_long_arrays_stay_in_the_file(tmp_path, monkeypatch, protocol, pack, order):
    monkeypatch.setattr("gpubuf.datasets.blocks.STEP_BLOCK_BYTES", 1 << 19)
    arrays = storm_arrays(8000, done=[2000, 4000, 6000])
    arrays["obs"] = np.asarray(arrays["obs"], order=order)
    (tmp_path / "a.pkl").write_bytes(pack(pickle.dumps(arrays, protocol)))
    assert_verbatim(tmp_path, arrays)
    assert isinstance(pickles.Pickle(tmp_path / "a.pkl").arrays["obs"], np.ndarray) == (
        order == "F"
    )


def test_pickles_too_large_to_keep_are_loaded_again(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "KEPT_BYTES", 0)
    parts = [storm_arrays(seed=seed) for seed in range(3)]
    for index, arrays in enumerate(parts):
        (tmp_path / f"{index}.pkl").write_bytes(pickle.dumps(arrays))
    assert_verbatim(tmp_path, joined(parts))


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_calls_a_function_is_refused(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "a.pkl"
    path.write_bytes(pickle.dumps(storm_arrays() | {"extra": MakesAFolder()}, protocol))
    with pytest.raises(FormatError, match=r"a\.pkl: refused.*mkdir"):
        read_episodes(path)
    objects = np.array([MakesAFolder()] * 3)
    np.savez(tmp_path / "b.npz", observation=objects, action=np.ones(3), discount=np.ones(3))
    with pytest.raises(FormatError, match=r"b\.npz.*Python objects"):
        read_episodes(tmp_path / "b.npz", format="exorl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps([1]), "not a dict"),
        (pickle.dumps(storm_arrays()) * 2, "more data follows"),
        (pickle.dumps({"action": [1], "reward": [1], "obs": [1]}), "unknown format"),
        (pickle.dumps(storm_arrays(2) | {"obs": [[1], [1, 2]]}), "uneven rows"),
    ],
    ids=["list", "two pickles", "no done", "uneven"],
)
def test_other_pickles(tmp_path, data, cause):
    (tmp_path / "a.pkl").write_bytes(data)
    with pytest.raises(FormatError, match=cause):
        read_episodes(tmp_path)
