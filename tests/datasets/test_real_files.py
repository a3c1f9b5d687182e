"""Files written by other people's programs, in the folder that GPUBUF_DATA names."""

import lzma
import pickle

import av
import h5py
import numpy as np
import pytest

from dataset_truth import assert_episodes, joined
from gpubuf.datasets import read, read_episodes
from gpubuf.datasets.dataset import Dataset

# Path, format, episodes, steps, terminations, reward.
TOTALS = [
    ("storm/Pong.pkl.xz", "storm", 1, 2079, 0, 18),
    ("storm/Freeway.pkl.xz", "storm", 1, 2048, 1, 34),
    ("dreamer_episodes", "dreamer", 3, 1503, 0, 138.447311),
    ("dreamerv3_chunks/crafter", "dreamerv3", 14, 2048, 13, 10.3),
    ("d4rl/1k.hdf5", "d4rl", 2, 1000 + 2, 2, 627.105931),
    ("d4rl/maze2d-umaze-v1-sparse.hdf5", "d4rl", 137, 10_000 + 136, 136, 815),
    ("minari/door-human-v2", "minari", 25, 6729 + 25, 0, 20070.3308),
    ("maniskill", "maniskill", 2, 100 + 2, 0, 2.180841),
    ("robomimic/robosuite_wipe_demo.hdf5", "robomimic", 1, 174, 0, None),
    ("diffusion_policy", "diffusion_policy", 20, 2598, 0, None),
    ("lerobot/written_v21", "lerobot", 3, 68 + 3, 3, 791),
    ("lerobot/written_v30", "lerobot", 3, 68 + 3, 3, 791),
]


@pytest.mark.parametrize(("name", "format", "episodes", "steps", "terminations", "reward"), TOTALS)
def test_totals(name, format, episodes, steps, terminations, reward, real_data):
    path = real_data.joinpath(name)
    assert Dataset(path).format == format
    stored = {key: rows.numpy() for key, rows in read(path, device="cpu").steps().items()}
    assert_episodes([stored], [joined(read_episodes(path))])
    assert len(stored["action"]) == steps
    assert stored["is_first"].sum() == stored["is_last"].sum() == episodes
    assert stored["terminated"].sum() == terminations
    assert stored["truncated"].sum() == episodes - terminations
    assert ("reward" in stored) == (reward is not None)
    if reward is not None:
        assert stored["reward"].sum(dtype=float) == pytest.approx(reward, rel=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_storm_actions_move_back_a_row(real_data):
    path = real_data.joinpath("storm/Freeway.pkl.xz")
    raw, (ours,) = pickle.loads(lzma.decompress(path.read_bytes())), read_episodes(path)
    np.testing.assert_array_equal(ours["obs"], raw["obs"])
    for key, name in {"action": "action", "reward": "reward", "terminated": "done"}.items():
        np.testing.assert_array_equal(ours[key][:-1], raw[name][1:])


def test_dreamer_actions_move_back_a_row(real_data):
    folder = real_data.joinpath("dreamer_episodes/walker_walk")
    for path, ours in zip(sorted(folder.iterdir()), read_episodes(folder), strict=True):
        with np.load(path) as raw:
            np.testing.assert_array_equal(ours["image"], raw["image"])
            np.testing.assert_array_equal(ours["action"][:-1], raw["action"][1:])
            np.testing.assert_array_equal(ours["reward"][:-1], raw["reward"][1:])


def test_crafter_player_moves_the_way_of_the_action(real_data):
    moves = {(-1, 0): 1, (1, 0): 2, (0, -1): 3, (0, 1): 4}
    seen = 0
    for episode in read_episodes(real_data.joinpath("dreamerv3_chunks"), keys=["player_pos"]):
        for move, action in zip(
            np.diff(episode["player_pos"], axis=0), episode["action"][:-1], strict=True
        ):
            if move.any():
                assert moves[tuple(move)] == action
                seen += 1
    assert seen > 100


def test_d4rl_next_steps_are_its_next_observations(real_data):
    path = real_data.joinpath("d4rl/1k.hdf5")
    ours = joined(read_episodes(path))
    with h5py.File(path) as raw:
        np.testing.assert_array_equal(ours["obs"][~ours["is_first"]], raw["next_observations"])
        np.testing.assert_array_equal(ours["obs"][~ours["is_last"]], raw["observations"])
        np.testing.assert_array_equal(ours["action"][~ours["is_last"]], raw["actions"])


def test_pusht_frames_become_bytes(real_data):
    steps = read(real_data / "diffusion_policy/pusht_first_20.zarr", device="cpu").steps()
    assert steps["img"].numpy().dtype == np.uint8
    assert steps["img"].numpy().sum(dtype=int) == 17_908_932_349
    assert steps["action"].double().sum() == 1_283_072


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_lerobot_frames_are_those_of_their_rows(real_data, version):
    steps = joined(read_episodes(real_data / f"lerobot/written_{version}", episodes=[2, 0, 1]))
    steps = {key: values[~steps["is_last"]] for key, values in steps.items()}
    rows = np.r_[51:68, 0:51]
    np.testing.assert_array_equal(steps["action"][:, 0], rows)
    assert (rows == steps["observation.images.png"].T).all()
    assert np.abs(steps["observation.images.cam"].T - 3 * rows).max() <= 2


def test_a_partial_download_of_a_real_robot(real_data):
    folder, key = real_data / "lerobot/g1_partial", "observation.images.cam_high"
    (full,) = read_episodes(folder, episodes=[29])
    with av.open(str(next(folder.rglob("*.mp4")))) as video:
        for ours, frame in zip(full[key], video.decode(video=0), strict=True):
            assert np.array_equal(ours, frame.to_ndarray(format="rgb24"))
    (small,) = read_episodes(folder, episodes=[29], size=(96, 128))
    means = full[key][::20].reshape(-1, 96, 5, 128, 5, 3).mean((2, 4))
    assert np.abs(small[key][::20] - means).mean() < 1.5
