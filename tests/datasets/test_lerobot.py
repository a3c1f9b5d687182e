"""LeRobot's layouts, and video."""

import json
import shutil
import sys

import av
import numpy as np
import pytest

from dataset_lerobot import robot_episodes, write_lerobot, write_video
from dataset_truth import assert_episodes, joined, refused, stored
from gpubuf import FormatError, Image, read, read_episodes
from gpubuf.datasets import blocks
from gpubuf.datasets.containers.video import VideoCursor

CAM, PNG = "observation.images.cam", "observation.images.png"


@pytest.fixture(scope="module", params=["v2.0", "v2.1", "v3.0"])
def original(request, tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("robot"), robot_episodes(), request.param)


@pytest.fixture
def folder(original, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(original, tmp_path / "robot")


def assert_rows(steps, episodes):
    wanted = joined(episodes)
    # Video is lossy, and neighbouring frames differ by 3.
    assert np.abs(steps[CAM].mean((1, 2, 3)) - wanted.pop(CAM).mean((1, 2, 3))).max() < 1.5
    assert_episodes([{key: steps[key] for key in wanted}], [wanted])
    lasts = np.cumsum([len(episode["action"]) for episode in episodes]) - 1
    assert np.flatnonzero(steps["is_last"]).tolist() == lasts.tolist()
    assert np.array_equal(steps["truncated"], steps["is_last"])


def edit_info(folder, change):
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


def test_frames_and_tasks_are_those_of_their_rows(folder, monkeypatch):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 40_000)
    buffer = read(folder.parent)
    steps = stored(buffer)
    assert_rows(steps, robot_episodes())
    assert (buffer.fields[CAM], buffer.fields[PNG]) == (Image((32, 48, 3)), Image((6, 8, 3)))
    tasks = [buffer.extra["tasks"][index] for index in steps["task_index"][steps["is_first"]]]
    assert tasks == ["push", "öffnen", "push", "öffnen", "push"]
    assert "timestamp" not in steps


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"episodes": [4, 2, 0, 3]}, [4, 2, 0, 3]),
        ({"episodes": "test"}, [4]),
        ({"episodes": "train", "shard": (1, 2)}, [1, 3]),
    ],
)
def test_chosen_episodes(folder, options, numbers):
    assert_rows(joined(read_episodes(folder, **options)), [robot_episodes()[n] for n in numbers])


def test_a_seek_lands_on_the_frame(tmp_path):
    (episode,) = robot_episodes((66,))
    write_lerobot(tmp_path, [episode])
    for first in range(20, 66, 5):
        steps = stored(read(tmp_path, max_steps=66 - first, take="end"))
        assert_rows(steps, [{key: rows[first:] for key, rows in episode.items()}])


def test_each_video_is_decoded_once_and_scaled_by_the_decoder(folder, monkeypatch):
    opened, real_open = [], av.open
    monkeypatch.setattr(av, "open", lambda path, **k: opened.append(path) or real_open(path, **k))
    monkeypatch.setattr(VideoCursor, "_seek", None)
    monkeypatch.setattr("gpubuf.datasets.frames.average_areas", None)
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 2000)
    frames = stored(read(folder, keys=[CAM], size=(8, 6)))[CAM]
    assert sorted(opened) == sorted(map(str, folder.rglob("*.mp4")))
    assert frames.shape == (66, 8, 6, 3)
    assert np.abs(frames.mean((1, 2, 3)) - 3 * np.arange(66)).max() < 1.5


def test_only_the_files_that_are_read_need_exist(folder):
    data, video = (sorted(folder.glob(p))[-1] for p in ("data/*/*.parquet", "videos/*/*/*.mp4"))
    video.unlink()
    with pytest.raises(FormatError, match=f"{video}: is missing"):
        read_episodes(folder)
    assert len(read(folder, keys=["observation.state"])) == 66
    data.unlink()
    refused(folder, f"{data}: is missing")
    assert len(read(folder, episodes=range(3))) == 36
    assert len(read(folder, episodes=[0, 4], shard=(0, 2))) == 5


@pytest.mark.parametrize(
    ("frames", "fps", "cause"),
    [((3, 32, 48), 10, "too few frames"), ((40, 32, 48), 7, "no frame at 0.1000"),
     ((40, 48, 32), 10, r"frames of \(48, 32\)")],
)  # fmt: skip
def test_a_video_that_does_not_match_its_rows(folder, frames, fps, cause):
    video = sorted(folder.rglob("*.mp4"))[0]
    write_video(video, np.zeros((*frames, 3), np.uint8), fps)
    refused(folder, f"{video}.*{cause}")


def test_a_playlist_is_no_video(tmp_path):
    (video,) = write_lerobot(tmp_path, robot_episodes((5,))).rglob("*.mp4")
    video.rename(video.with_name("other.mp4"))
    video.write_text("ffconcat version 1.0\nfile other.mp4\n")
    refused(tmp_path, f"{video}.*cannot be read")


@pytest.mark.parametrize("template", ["data_path", "video_path"])
@pytest.mark.parametrize(
    ("prefix", "cause"),
    [("../robot/", "outside"), ("/", "outside"), ("a/../../", "outside"),
     ("{episode_index.real}", "no plain template"), ("{episode_index:999999999d}", "no plain")],
)  # fmt: skip
def test_templates_stay_in_the_folder(tmp_path, template, prefix, cause):
    folder = write_lerobot(tmp_path / "robot", robot_episodes((2,)))
    edit_info(folder, lambda info: info.update({template: prefix + info[template]}))
    refused(folder, f"info.json, '{template}'.*{cause}")


def test_files_may_be_links_as_in_a_download_cache(folder, tmp_path):
    for index, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    assert_rows(joined(read_episodes(folder)), robot_episodes())


@pytest.mark.parametrize(
    ("columns", "terminates"),
    [
        ({"done": [0, 1, 1]}, True),
        ({"done": [0, 1, 0], "reward": [0, 1, 1]}, False),
        ({"done": [0, 0, 1], "reward": [0, 0, 1]}, True),
        ({"done": [0, 0, 1], "reward": [0, 0, 0]}, False),
        ({"done": [0, 1, 1], "reward": [1, 1, 1], "success": [0, 0, 0]}, False),
        ({"done": [0, 0, 1], "reward": [0, 0, 1], "truncated": [0, 0, 1]}, False),
        ({"done": [0, 0, 1], "reward": [0, 0, 0], "truncated": [0, 0, 0]}, True),
    ],
)
def test_endings(tmp_path, columns, terminates):
    rows = {f"next.{key}": np.array(values) for key, values in columns.items()}
    write_lerobot(tmp_path, [rows | {"observation.x": np.arange(3), "action": np.ones(3)}])
    (episode,) = read_episodes(tmp_path)
    assert episode["observation.x"].tolist() == [0, 1, 2] + [2] * terminates
    assert episode["terminated"].tolist() == [0, 0, terminates] + [0] * terminates
    assert episode["truncated"].tolist() == [0, 0, not terminates] + [0] * terminates
    if "reward" in columns:
        assert episode["reward"][:3].tolist() == columns["reward"]


def test_split_actions_depth_video_and_shapes_with_channels_first(tmp_path):
    (episode,) = robot_episodes((4,))
    action = episode.pop("action")
    write_lerobot(tmp_path, [episode | {"actions.arm": action, "actions.grip": action[:, 0]}])
    depth = {"dtype": "video", "shape": [32, 48, 1], "info": {"video.is_depth_map": True}}
    features = {"observation.depth": depth, CAM: {"dtype": "video", "shape": [3, 32, 48]}}
    edit_info(tmp_path, lambda info: info["features"].update(features))
    with pytest.warns(UserWarning, match="observation.depth.*depth video"):
        (steps,) = read_episodes(tmp_path)
    assert steps[CAM].shape == (4, 32, 48, 3)
    assert np.array_equal(steps["action/arm"], action) and steps["action/grip"].shape == (4,)
    refused(tmp_path, "depth video", keys=["observation.depth"])


def test_two_datasets_keep_their_own_tasks(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "second")
    buffer = read(tmp_path, episodes=[1, 6], keys=["task_index"])
    assert buffer.steps()["task_index"].tolist() == [1, 3]
    assert buffer.extra["tasks"] == ["push", "öffnen"] * 2


def test_metadata_that_disagrees(tmp_path):
    write_lerobot(tmp_path, robot_episodes(), "v2.1")
    listing = tmp_path / "meta/episodes.jsonl"
    lines = listing.read_text().splitlines()
    listing.write_text("\r\n".join([lines[4], "", lines[2].replace("30", "31")]), "utf-8-sig")
    assert len(read(tmp_path, episodes=[4])) == 26
    refused(tmp_path, "000002.parquet: has 30 rows of episode 2.*31")
    edit_info(tmp_path, lambda info: info.update(codebase_version="v1.6"))
    refused(tmp_path, "info.json: has the codebase_version 'v1.6'")


def test_without_pyav_only_video_is_out_of_reach(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(read(folder, keys=[PNG])) == 66
    with pytest.raises(ImportError, match="pip install av"):
        read(folder)
