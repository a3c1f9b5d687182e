"""Small files that declare endless work are refused, and extras are imported only when needed."""

import gzip
import json
import lzma
import pickle
import re
import struct
import subprocess
import sys
import zipfile
from contextlib import suppress

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from dataset_truth import refused, rollouts
from dataset_writers import storm_arrays, write_d4rl, write_minari, write_stable_worldmodel
from gpubuf import FormatError, read_episodes
from gpubuf.datasets.containers import arrow, unpickle
from gpubuf.datasets.formats import table

FRESH_PROCESS = """
import gc, json, sys, gpubuf.cli
gc.disable()  # it would walk the nested tuples again and again
extras = {"h5py", "hdf5plugin", "PIL", "pyarrow", "av", "zarr"}
seen = {"imported": [*sys.modules.keys() & extras]}

def outcome(path):
    try:
        steps = sum(len(episode["is_last"]) for episode in gpubuf.read_episodes(path))
        return f"read {steps} steps"
    except (gpubuf.FormatError, MemoryError, ImportError) as error:
        return f"{type(error).__name__}: {error}"

blosc, *bombs = sys.argv[1:]
sys.modules["hdf5plugin"] = None
seen["without the plugin"] = outcome(blosc)
del sys.modules["hdf5plugin"]
seen["with the plugin"] = outcome(blosc)
if sys.platform == "linux":
    import psutil, resource
    most = psutil.Process().memory_info().vms + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    seen["bombs"] = {path: outcome(path) for path in bombs}
print(json.dumps(seen))
"""


def declared_rows(path, rows, width=3, touched=False):
    with h5py.File(path, "w") as file:
        for key, shape in {"observations": (width,), "actions": (2,), "terminals": ()}.items():
            array = file.create_dataset(key, (rows, *shape), "f4", chunks=(8, *(1 for _ in shape)))
            if touched and key != "observations":
                array[-8:] = 1


def linked_groups(path, levels, links):
    with h5py.File(path, "w") as file:
        groups = [file.create_group(f"g{level}") for level in range(levels)]
        for level, group in enumerate(groups[: levels - 1] or groups):
            for link in range(links):
                group[str(link)] = groups[(level + 1) % levels]


def shared_lists(path):
    value = [0]
    for _ in range(30):
        value = [value, value]
    path.write_bytes(pickle.dumps(storm_arrays(2) | {"obs": value}))


def shared_frames(path):
    frames = [[np.zeros(1 << 19, np.uint8)] * 300] * 300
    path.write_bytes(pickle.dumps(storm_arrays(2) | {"obs": frames}))


def lying_npz(path):
    np.savez_compressed(path.with_suffix(".npz"), action=np.zeros(4))
    data = bytearray(path.with_suffix(".npz").read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 1 << 31)
    path.write_bytes(data)


def overlapping_npz(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.npy", bytes(10_000))
        archive.filelist *= 50


def declared_zarr(path):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=np.array([10**8]))
    for key in ("state", "action"):
        group.create_array(f"data/{key}", shape=(10**8,), dtype="u1", chunks=(100,))


def looped_zarr(path):
    (zarr.open_group(path, mode="w", zarr_format=2).store.root / "again").symlink_to(path)


def counted_minari(path):
    path.mkdir()
    metadata = write_minari(path, rollouts(), "arrow") / "data/metadata.json"
    metadata.write_text('{"total_episodes": 1000000000}')


def raw(data):
    return lambda path: path.write_bytes(data)


BOMBS = [
    (lambda path: declared_rows(path, 10**9), "limit is 100,000,000"),
    (lambda path: declared_rows(path, 10**8), "never written"),
    (lambda path: declared_rows(path, 10**8, touched=True), "never written"),
    (lambda path: declared_rows(path, 8, width=10**12, touched=True), "a row of 'obs' takes over"),
    (lambda path: linked_groups(path, 30, 2), "shared parts"),
    (lambda path: linked_groups(path, 1, 1), "contains itself"),
    (shared_lists, "shared parts"),
    (shared_frames, "shared parts"),
    (raw(b"\x80\x04})" + b"\x85" * 500_000 + b"K\x01s."), "nests tuples"),
    (raw(b"\x80\x04}\x8c\x01a)" + b"\x85" * 500_000 + b"s."), "levels deep"),
    (raw(b"\x80\x04}\x8c\x01a]\x94h\x00as."), "contains itself"),
    (raw(b"\x80\x04}r\xff\xff\xff\x7f."), "is empty"),
    (raw(b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little")), "times its size"),
    (raw(lzma.compress(b"\x80\x04" + b"N" * 10**7, preset=0)), "values for each"),
    (lying_npz, "declares more bytes"),
    (overlapping_npz, "overlap"),
    (declared_zarr, "chunk 0 is missing"),
    (looped_zarr, "twice"),
    (counted_minari, "over 1,000,000 episodes"),
]


@pytest.fixture(scope="module")
def fresh_process(tmp_path_factory):
    """What a new interpreter sees. The tests share one, since it takes seconds to import torch."""
    folder = tmp_path_factory.mktemp("fresh")
    blosc = write_stable_worldmodel(folder, rollouts(terminate=False), **hdf5plugin.Blosc())
    paths = [folder / str(index) for index in range(len(BOMBS))]
    for path, (write, _) in zip(paths, BOMBS, strict=True):
        write(path)
    return json.loads(subprocess.check_output([sys.executable, "-c", FRESH_PROCESS, blosc, *paths]))


def test_importing_needs_no_extra(fresh_process):
    assert not fresh_process["imported"]


def test_blosc_is_loaded_when_needed(fresh_process):
    assert re.fullmatch("ImportError.*pip install hdf5plugin", fresh_process["without the plugin"])
    assert fresh_process["with the plugin"] == "read 21 steps"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the caps")
def test_bombs_under_a_cap_on_memory_and_processor_time(fresh_process):
    for (path, line), (_, cause) in zip(fresh_process["bombs"].items(), BOMBS, strict=True):
        assert line.startswith(("FormatError", "MemoryError")) and path in line and cause in line


def test_limits_on_episodes_row_groups_and_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MOST_EPISODES", 3)
    refused(write_d4rl(tmp_path, rollouts()), "over 3 episodes")
    monkeypatch.setattr(arrow, "MOST_VALUES", 99)
    pq.write_table(pa.table({"rewards": np.zeros(100)}), tmp_path / "a.parquet")
    refused(tmp_path / "a.parquet", "over 99 values")
    monkeypatch.setattr(unpickle, "FREE_BYTES", 0)
    (tmp_path / "a.xz").write_bytes(lzma.compress(pickle.dumps({"obs": np.zeros(1 << 20)})))
    refused(tmp_path / "a.xz", "1,000 times its size")


def shuffled_opcodes(data, rng):
    """A pickle with a few runs of bytes copied, dropped or replaced by opcodes."""
    data, codes = bytearray(data), list(unpickle.OPCODES)
    for _ in range(rng.integers(1, 4)):
        at, other = rng.integers(2, len(data), 2)
        new = [data[other : other + rng.integers(12)], codes[rng.integers(len(codes))], b""]
        data[at : at + rng.integers(3)] = new[rng.integers(3)]
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_fuzzed_pickles_read_or_are_refused(tmp_path, protocol, trials=500):
    arrays = {key: values[:, :1, 0] if key == "obs" else values
              for key, values in storm_arrays(2).items()}  # fmt: skip
    data = pickle.dumps(arrays | {"rows": [[1, 2.0], (np.int8(3), True)]}, protocol)
    rng, path, read = np.random.default_rng(protocol), tmp_path / "a.pkl", 0
    for trial in range(trials):
        path.write_bytes((bytes if trial % 8 else gzip.compress)(shuffled_opcodes(data, rng)))
        with suppress(FormatError):
            read += bool(list(read_episodes(path)))
    assert 0 < read < trials
