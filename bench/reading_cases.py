"""The datasets of `bench.reading`: made-up values, in the sizes and layouts of published files."""

import json
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import h5py
import hdf5plugin
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import zarr
from PIL import Image

Arrays = dict[str, Any]
rng = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def frames(rows: int, *shape: int) -> np.ndarray:
    """Flat patches with some noise, so that compression has work to do and something to gain."""
    size = int(np.prod(shape))
    pixels = rng.integers(0, 256, (rows, size // 16), np.uint8).repeat(16, 1)
    pixels[:, ::13] = rng.integers(0, 256, pixels[:, ::13].shape, np.uint8)
    return pixels.reshape(rows, *shape)


def results(rows: int) -> Arrays:
    return {"action": floats(rows, 6), "reward": floats(rows), "discount": np.ones(rows, "f4")}


def save_hdf5(path: Path, arrays: Arrays, compression: Any = None) -> None:
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, compression=compression if values.ndim else None)


def exorl_states(folder: Path) -> None:
    for i in range(600):
        arrays: Arrays = {"observation": floats(1001, 24), "physics": rng.random((1001, 18))}
        np.savez_compressed(folder / f"episode_{i:06}_1000.npz", **arrays, **results(1001))


def drq_pixels(folder: Path) -> None:
    stack = np.maximum(0, np.arange(501)[:, None] + np.arange(-2, 1))
    obs = frames(501, 3, 84, 84)[stack].reshape(501, 9, 84, 84)
    np.savez_compressed(folder / "20220101T000000_0_500.npz", observation=obs, **results(501))
    repeat(folder, "20220101T000000_{}_500.npz", 24)


def dreamer_pixels(folder: Path) -> None:
    name = "20220101T000000-{:032x}-501.npz"
    np.savez_compressed(folder / name.format(0), image=frames(501, 64, 64, 3), **results(501))
    repeat(folder, name, 80)


def repeat(folder: Path, name: str, count: int) -> None:
    for i in range(1, count):
        shutil.copy(folder / name.format(0), folder / name.format(i))


def ogbench_pixels(folder: Path) -> None:
    rows = 30 * 1001
    arrays: Arrays = {"observations": frames(rows, 64, 64, 3), "actions": floats(rows, 5)}
    np.savez_compressed(folder / "cube.npz", **arrays, terminals=np.arange(rows) % 1001 == 1000)


def vd4rl_pixels(folder: Path) -> None:
    rows = 24 * 501
    kinds = np.tile([0, *[1] * 499, 2], 24)
    save_hdf5(folder / "0.hdf5", {"step_type": kinds, **results(rows)}, "gzip")
    with h5py.File(folder / "0.hdf5", "a") as file:
        chunks = (3915, 1, 6, 6)  # what h5py picks for a whole shard of 250 episodes
        pixels = frames(rows, 3, 84, 84)
        file.create_dataset("observation", data=pixels, chunks=chunks, compression="gzip")
    repeat(folder, "{}.hdf5", 2)


def d4rl_states(folder: Path) -> None:
    rows, obs = 10**6, floats(10**6 + 1, 17)
    arrays = {"observations": obs[:-1], "next_observations": obs[1:], "actions": floats(rows, 6)}
    arrays |= {"rewards": floats(rows), "terminals": np.zeros(rows, bool)}
    save_hdf5(folder / "cheetah.hdf5", arrays | {"timeouts": np.arange(rows) % 1000 == 999}, "gzip")


def macaw_states(folder: Path) -> None:
    obs, rows = floats(2500, 201, 20)[:, ::-1], 2500 * 200
    arrays = {"obs": obs[:, 1:], "next_obs": obs[:, :-1], "terminal_obs": obs[:, :1].repeat(200, 1)}
    arrays = {key: values.reshape(rows, 20) for key, values in arrays.items()}
    arrays |= {
        "actions": floats(rows, 6),
        "rewards": floats(rows, 1),
        "mc_rewards": floats(rows, 1),
    }
    arrays["terminal_discounts"] = np.tile(np.float32(0.99 ** np.arange(1, 201)), 2500)[:, None]
    arrays |= {"terminals": np.zeros((rows, 1), bool), "discount_factor": np.array(0.99)}
    save_hdf5(folder / "task.hdf5", arrays, "lzf")


def robomimic_pixels(folder: Path) -> None:
    demo = {"obs/image": frames(150, 84, 84, 3), "obs/eef": floats(150, 9)}
    demo |= {"actions": floats(150, 7), "rewards": floats(150), "dones": np.zeros(150, int)}
    arrays = {f"data/demo_{i}/{key}": values for i in range(150) for key, values in demo.items()}
    save_hdf5(folder / "image.hdf5", arrays)


def minari(form: str, episodes: int, obs: np.ndarray) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        from gymnasium.spaces import Box
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        steps, spaces = len(obs) - 1, (Box(0, 255, obs.shape[1:], obs.dtype), Box(-9, 9, (6,)))
        ends = {"terminations": [False] * steps, "truncations": [False] * (steps - 1) + [True]}
        episode = EpisodeBuffer(
            observations=obs, actions=floats(steps, 6), rewards=list(floats(steps)), **ends
        )
        storage = MinariStorage.new(folder / "data", *spaces, data_format=form)
        storage.update_episodes([episode] * episodes)

    return write


def storm_pixels(folder: Path) -> None:
    arrays = {"obs": frames(10_000, 64, 64, 3), "done": np.zeros(10_000, bool)}
    arrays |= dict.fromkeys(["action", "reward"], np.zeros(10_000, int))
    (folder / "demo.pkl").write_bytes(pickle.dumps(arrays))


def pusht_zarr(folder: Path) -> None:
    rows = 40 * 161
    arrays = {"data/img": np.float32(frames(rows, 96, 96, 3)), "data/action": floats(rows, 2)}
    arrays |= {"data/state": floats(rows, 5), "meta/episode_ends": np.arange(140, rows + 1, 140)}
    group = zarr.open_group(folder / "pusht.zarr", mode="w", zarr_format=2)
    for key, values in arrays.items():
        group.create_array(key, data=values, chunks=(161, *values.shape[1:]))


def stable_worldmodel_pixels(folder: Path) -> None:
    rows, index = 100 * 101, {"ep_len": np.full(100, 101), "ep_offset": np.arange(100) * 101}
    save_hdf5(folder / "pusht.h5", {"action": floats(rows, 2), "proprio": floats(rows, 4)} | index)
    with h5py.File(folder / "pusht.h5", "a") as file:
        options = {"chunks": (100, 96, 96, 3), **hdf5plugin.Blosc()}
        file.create_dataset("pixels", data=frames(rows, 96, 96, 3), **options)


def camera_video(path: Path, codec: str, count: int) -> None:
    """A pan over a textured scene, at 640 by 480, with LeRobot's own settings."""
    scene = np.asarray(Image.fromarray(frames(1, 96, 256, 3)[0]).resize((1280, 480)))
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30, options={"g": "2", "crf": "30"})
        stream.height, stream.width = 480, 640
        for step in range(count):
            view = np.ascontiguousarray(scene[:, step % 640 :][:, :640])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        file.mux(stream.encode())


def lerobot(codec: str, files: int, rows: int) -> Callable[[Path], None]:
    """Version 3.0, with episodes of 200 rows, and `rows` rows in each of its videos."""

    def write(folder: Path) -> None:
        (folder / "meta/episodes/0").mkdir(parents=True)
        camera_video(folder / "0.mp4", codec, rows)
        repeat(folder, "{}.mp4", files)
        episode, step = np.divmod(np.arange(files * rows), 200)
        video, start = np.divmod(np.arange(0, files * rows, 200), rows)
        listed = {"episode_index": episode[::200], "length": 0 * video + 200}
        for key in ("data/chunk_index", "data/file_index", "videos/cam/chunk_index"):
            listed[key] = 0 * video
        listed |= {"videos/cam/file_index": video, "videos/cam/from_timestamp": start / 30}
        data = {
            "episode_index": episode,
            "timestamp": np.float32(step / 30),
            "task_index": 0 * step,
        }
        tables = {"meta/episodes/0/0": listed, "data": data | {"action": [*floats(len(step), 7)]}}
        for name, table in (tables | {"meta/tasks": {"task_index": [0], "task": ["pan"]}}).items():
            pyarrow.parquet.write_table(pyarrow.table(table), folder / f"{name}.parquet")
        info = {"codebase_version": "v3.0", "data_path": "data.parquet"}
        info["video_path"] = "{file_index}.mp4"
        features = {"cam": {"dtype": "video", "shape": [480, 640, 3]}}
        (folder / "meta/info.json").write_text(json.dumps(info | {"features": features}))

    return write


CASES: dict[str, Callable[[Path], None]] = {
    "exorl states, npz": exorl_states,
    "drq-v2 stacked pixels, npz": drq_pixels,
    "dreamer pixels, npz": dreamer_pixels,
    "ogbench pixels, one npz": ogbench_pixels,
    "vd4rl pixels, hdf5 gzip": vd4rl_pixels,
    "d4rl states, hdf5 gzip": d4rl_states,
    "macaw states, hdf5 lzf": macaw_states,
    "robomimic pixels, hdf5 plain": robomimic_pixels,
    "minari states, hdf5 plain": minari("hdf5", 500, floats(1001, 39)),
    "minari pixels, hdf5 jpeg": minari("hdf5", 20, frames(301, 96, 96, 3)),
    "minari states, arrow": minari("arrow", 300, floats(1001, 39)),
    "minari states, parquet": minari("parquet", 300, floats(1001, 39)),
    "storm pixels, pickle": storm_pixels,
    "diffusion policy pixels, zarr": pusht_zarr,
    "stable-worldmodel pixels, hdf5 blosc": stable_worldmodel_pixels,
    "lerobot video, av1, scaled": lerobot("libsvtav1", 12, 200),
    "lerobot video, av1, full size": lerobot("libsvtav1", 6, 200),
    "lerobot video, h264, scaled": lerobot("libx264", 12, 200),
    "lerobot video, one av1 file, scaled": lerobot("libsvtav1", 1, 1600),
}
