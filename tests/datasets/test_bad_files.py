"""Ordinary variation reads; everything else names the file and the cause."""

import faulthandler
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from dataset_lerobot import robot_episodes, write_lerobot
from dataset_truth import assert_episodes, before, expected, joined, refused, rollouts, without
from dataset_writers import (
    WRITERS,
    dreamerv3_stream,
    save_hdf5,
    timesteps,
    transitions,
    write_d4rl,
    write_dreamer,
    write_exorl,
    write_groups,
    write_libero,
    write_macaw,
    write_maniskill,
    write_minari,
    write_ogbench,
    write_storm,
    write_vd4rl,
    write_zarr,
)
from gpubuf import Field, FormatError, read
from gpubuf.datasets import read_episodes
from gpubuf.datasets.sources import find_files

ALL = {name: write for name, (_, write) in WRITERS.items()} | {
    "storm": write_storm,
    "storm-5": lambda folder, episodes: write_storm(folder, episodes, 5),
    "ogbench": write_ogbench,
    "libero": write_libero,
}


FOLDERS = {
    "zarr": write_zarr,
    "lerobot-v2": lambda folder, _: write_lerobot(folder, robot_episodes((3, 2)), "v2.1"),
    "lerobot-v3": lambda folder, _: write_lerobot(folder, robot_episodes((3, 2))),
}


def flat(truth):
    return joined(map(transitions, truth))


def test_ordinary_variation(tmp_path, monkeypatch):
    folder = tmp_path / "données 数据"
    (folder / ".cache").mkdir(parents=True)
    truth = rollouts()
    arrays = flat(truth)
    arrays["rewards"] = arrays["rewards"].astype(">f8")[:, None]
    arrays["terminals"] = arrays["terminals"].astype(float)[:, None]
    arrays["timeouts"] = arrays["timeouts"].astype(np.int32)
    save_hdf5(folder / "Démo.H5", arrays | {"weights": np.ones((3, 3)), "version": 2})
    for stray in (".DS_Store", "._Démo.H5", "README.md", ".cache/old.npz"):
        (folder / stray).write_text("stray")
    (folder / "loop").symlink_to(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_episodes(read_episodes("~/données 数据"), map(expected, truth))


def test_npz_that_is_uncompressed_or_column_major(tmp_path):
    (truth,) = rollouts((6,))
    arrays = {key: np.asfortranarray(values) for key, values in timesteps(truth).items()}
    np.savez(tmp_path / "episode_0_6.npz", **arrays, seed=3, notes={"a": 1})
    assert_episodes(read_episodes(tmp_path), [expected(truth)])


def test_files_of_different_float_widths_share_the_wider(tmp_path):
    def extra(r):
        return {"action": before(r.action).astype(float if len(r) == 7 else np.float32)}

    episodes = read_episodes(write_exorl(tmp_path, rollouts(), extra=extra))
    assert [episode["action"].dtype for episode in episodes] == [np.float64] * 4


def test_missing_empty_unknown_and_mixed(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read_episodes(tmp_path / "nowhere")
    (tmp_path / "README").write_text("no data")
    refused(tmp_path, f"{tmp_path}: holds no")
    refused(tmp_path / "README", "README: unknown kind of file")
    (tmp_path / "a.npz").touch()
    refused(tmp_path, "a.npz: is empty")
    np.savez(tmp_path / "a.npz", weights=np.ones(3))
    refused(tmp_path, r"a.npz: unknown format.*weights")
    refused(tmp_path, "a.npz: has no 'action'", format="exorl")
    (tmp_path / "a.npz").unlink()
    write_d4rl(write_exorl(tmp_path, rollouts()), rollouts())
    refused(tmp_path, r"mixed formats: .*npz is exorl, but .*hopper.hdf5 is d4rl")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {key: values[:0] for key, values in a.items()}, "is empty"),
        (lambda a: a | {"observations": a["observations"][1:]}, "ragged.*16 rows where 17"),
        (lambda a: a | {"next_observations": a["observations"][1:]}, "ragged.*next_obs"),
        (lambda a: a | {"rewards": a["rewards"][1:]}, "ragged.*rewards"),
        (lambda a: a | {"terminals": a["rewards"]}, "'terminals' should hold only 0 and 1"),
        (lambda a: a | {"timeouts": a["actions"]}, "'timeouts' has rows of"),
        (lambda a: a | {"episode_terminals": a["terminals"]}, "d3rlpy"),
        (lambda a: without(a, "observations"), "has no 'observations'"),
    ],
)
def test_flawed_arrays(tmp_path, change, cause):
    refused(save_hdf5(tmp_path / "a.hdf5", change(flat(rollouts()))), f"a.hdf5: .*{cause}")


@pytest.mark.parametrize(
    ("write", "key"),
    [(write_vd4rl, "observation"), (write_maniskill, "traj_1/obs"),
     (write_minari, "episode_1/observations"), (write_macaw, "next_obs")],
)  # fmt: skip
def test_one_row_missing(tmp_path, write, key):
    path = find_files(write(tmp_path, rollouts()))[0]
    with h5py.File(path, "a") as file:
        file[key] = file.pop(key)[1:]
    refused(tmp_path, f"{path.name}.*ragged")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"observation": np.ones((8, 4), "f4")}, r"_2_7.npz.*\(4,\).*_0_5.npz.*\(3,\)"),
     ({"physics": np.ones((8, 4))}, "_0_5.npz: has no 'physics'")],
)  # fmt: skip
def test_files_that_disagree(tmp_path, change, cause):
    refused(write_exorl(tmp_path, rollouts(), extra=lambda r: change if len(r) == 7 else {}), cause)


@pytest.mark.parametrize("name", ["storm", "exorl", "vd4rl", "dreamer-v2", "dreamerv3", "ogbench"])
def test_float_pixels(tmp_path, name):
    truth = rollouts(frame=(3, 8, 8) if name in ("exorl", "vd4rl") else (8, 8, 3))
    for rollout in truth:
        rollout.obs = rollout.obs / np.float32(255)
    refused(ALL[name](tmp_path, truth), f"{tmp_path.name}.*float32 pixels")


def test_minari_with_an_episode_missing(tmp_path):
    for form in ("hdf5", "arrow"):
        (tmp_path / form).mkdir()
        write_minari(tmp_path / form, rollouts(), form)
    shutil.rmtree(tmp_path / "arrow/data/2")
    refused(tmp_path / "arrow", "data/2: has 0 data files")
    with h5py.File(tmp_path / "hdf5/data/main_data.hdf5", "a") as file:
        del file["episode_3"]
    refused(tmp_path / "hdf5", "has 3 episodes, but metadata.json counts 4")


def test_dreamerv3_links_in_a_loop(tmp_path):
    np.savez(tmp_path / "20260101T000000F1-a-a-21.npz", **dreamerv3_stream(rollouts()))
    refused(tmp_path, "form a loop")


def test_weak_signs_name_no_format(tmp_path):
    truth = rollouts()
    np.savez(tmp_path / "a.npz", **without(flat(truth), "timeouts"))
    refused(tmp_path, "unknown format")  # its terminals could be OGBench's time limits
    assert_episodes(read_episodes(tmp_path, format="d4rl"), map(expected, truth))
    for name in ("obs", "observation"):
        steps = without(expected(truth[0]), "terminated", "obs") | {name: truth[0].obs}
        np.savez(tmp_path / "a.npz", **without(steps, "is_first"), discount=np.ones(6))
        refused(tmp_path, "unknown format")
        np.savez(tmp_path / "a.npz", **timesteps(truth[0], name))  # a filler row is a sign
        assert_episodes(read_episodes(tmp_path), [expected(truth[0])])


def test_a_torch_file_is_an_unknown_format(tmp_path):
    torch.save({"obs": torch.ones(3)}, tmp_path / "a.pt")
    refused(tmp_path / "a.pt", "a.pt: unknown format")


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_link_to_an_episode_does_not_double_it(tmp_path, link):
    truth = rollouts()
    getattr(tmp_path / "latest.npz", link)(find_files(write_exorl(tmp_path, truth))[1])
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        assert_episodes(read_episodes(source), map(expected, truth))


def test_float_depth_is_a_field(tmp_path):
    def arrays(r):
        depth = np.full((len(r), 8, 8, 1), 0.5, np.float32)
        return {"obs/distance_to_image_plane": depth, "obs/image_normals": depth.repeat(3, -1),
                "actions": r.action}  # fmt: skip

    fields = read(write_groups(tmp_path / "a.h5", "data/demo_", rollouts(), arrays)).fields
    assert fields["distance_to_image_plane"] == Field((8, 8, 1))
    assert fields["image_normals"] == Field((8, 8, 3))


def test_an_npz_that_has_lost_its_last_member_to_a_damaged_length(tmp_path):
    (path,) = find_files(write_dreamer(tmp_path, rollouts((3,)), version=1))
    data = bytearray(path.read_bytes())
    data[data.rindex(b"reward.npy") - 14] = 200  # the length of its comment
    path.write_bytes(data)
    refused(path, "list of members is damaged")


def test_a_flipped_bit_is_noticed_in_an_array_that_is_read_in_part(tmp_path):
    truth = rollouts((5, 1, 7, 900), terminate=False)
    with np.load(write_ogbench(tmp_path, truth)) as file:
        arrays = dict(file)
    path = tmp_path / "antmaze.npz"
    np.savez(path, **arrays)
    value = truth[0].obs[2].tobytes()
    path.write_bytes(path.read_bytes().replace(value, value[::-1]))
    refused(path, "'observations': .*CRC", shard=(0, 4))


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("d4rl", "h5py", "h5py"), ("minari-arrow", "pyarrow", "pyarrow"),
     ("minari-hdf5", "PIL.Image", "pillow")],
)  # fmt: skip
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, name, module, package):
    path = ALL[name](tmp_path, rollouts(frame=(32, 32, 3)))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        list(read_episodes(path))


@pytest.mark.parametrize("name", ALL)
def test_cut_off_files(tmp_path, name):
    path = find_files(ALL[name](tmp_path, rollouts()))[-1]
    data = path.read_bytes()
    for size in (0, 3, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        refused(tmp_path, path.name)


def damaged(data, rng):
    data, at = bytearray(data), int(rng.integers(len(data)))
    size = min(int(rng.integers(1, 24)), len(data) - at)
    match rng.integers(4):
        case 0:
            data[at] ^= 1 << rng.integers(8)
        case 1:
            data[at : at + size] = rng.bytes(size)
        case 2:
            data[at : at + size] = bytes([rng.choice([0, 255])]) * size
        case 3:
            del data[at : at + size]
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ALL | FOLDERS)
def test_damaged_copies_read_or_are_refused(tmp_path, name, trials=60):
    truth = rollouts((3, 2), frame=(32, 32, 3) if name == "minari-arrow" else None)
    written = (ALL | FOLDERS)[name](tmp_path, truth)
    files = find_files(written) if name in ALL else sorted(filter(Path.is_file, written.rglob("*")))
    whole = list(read_episodes(tmp_path))
    rng, refusals = np.random.default_rng(0), 0
    faulthandler.dump_traceback_later(trials, exit=True, file=sys.__stderr__)  # ends any hang
    try:
        for _ in range(trials):
            path = files[rng.integers(len(files))]
            data = path.read_bytes()
            path.write_bytes(damaged(data, rng))
            try:
                episodes = list(read_episodes(tmp_path))
            except FormatError as error:
                assert str(tmp_path) in str(error)
                refusals += 1
            else:
                if path.suffix == ".npz":  # the one container with checksums throughout
                    assert pickle.dumps(episodes) == pickle.dumps(whole)
            path.write_bytes(data)
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert refusals
