"""Seeded rollouts, and writers that store them as each format's own program does."""

import io
import json
import pickle
from collections import defaultdict
from dataclasses import dataclass

import h5py
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpubuf import FormatError, read_episodes

GAMMA = 0.9


@dataclass
class Rollout:
    obs: np.ndarray  # [T + 1, ...]
    action: np.ndarray  # [T, 2], taken from obs[t]
    reward: np.ndarray  # [T]
    terminated: bool

    def __len__(self):
        return len(self.action)

    def last(self, value=True):
        """Bool [T] with `value` on the last action."""
        return (np.arange(len(self)) == len(self) - 1) & value


def rollouts(lengths=(5, 1, 7, 4), *, frame=None, terminate=True, seed=0):
    """Random values, so each names its step. Every other episode terminates."""
    rng = np.random.default_rng(seed)
    return [
        Rollout(
            rng.integers(0, 256, (n + 1, *frame), np.uint8)
            if frame
            else rng.random((n + 1, 3), np.float32),
            rng.random((n, 2), np.float32) + 1,
            rng.random(n, np.float32) + 1,
            terminate and i % 2 == 0,
        )
        for i, n in enumerate(lengths)
    ]


def after(values, filler=0):
    return np.concatenate([values, np.full_like(values[:1], filler)])


def before(values, filler=0):
    return np.concatenate([np.full_like(values[:1], filler), values])


def expected(rollout, final=True):
    """A rollout as gpubuf's steps; `final` says whether the file keeps the final observation."""
    steps = {
        "action": rollout.action,
        "reward": rollout.reward,
        "terminated": rollout.last(rollout.terminated),
        "truncated": rollout.last(not rollout.terminated),
    }
    obs = rollout.obs if final else rollout.obs[:-1]
    if not final and rollout.terminated:
        obs = np.concatenate([obs, obs[-1:]])
    if len(obs) > len(rollout):
        steps = {key: after(values) for key, values in steps.items()}
    row = np.arange(len(obs))
    return {"obs": obs, **steps, "is_first": row == 0, "is_last": row == row[-1]}


def joined(parts):
    parts = list(parts)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def assert_episodes(got, wanted):
    got, wanted = list(got), list(wanted)
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            np.testing.assert_array_equal(ours[key], theirs[key], err_msg=key, strict=True)


def stored(buffer):
    return {key: values.cpu().numpy() for key, values in buffer.steps().items()}


def refused(path, pattern, **options):
    with pytest.raises(FormatError, match=pattern):
        list(read_episodes(path, **options))


def save_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **(options if np.ndim(values) else {}))
    return path


def timesteps(rollout, obs="observation"):
    return {
        obs: rollout.obs,
        "action": before(rollout.action),
        "reward": before(rollout.reward),
        "discount": before(~rollout.last(rollout.terminated), 1).astype(np.float32),
    }


def marks(rollout):
    return {
        "is_first": before(rollout.last(False), True),
        "is_last": before(rollout.last()),
        "is_terminal": before(rollout.last(rollout.terminated)),
    }


def transitions(rollout):
    return {
        "observations": rollout.obs[:-1],
        "next_observations": rollout.obs[1:],
        "actions": rollout.action,
        "rewards": rollout.reward,
        "terminals": rollout.last(rollout.terminated),
        "timeouts": rollout.last(not rollout.terminated),
    }


def without(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def storm_arrays(rows=20, done=(), seed=0):
    rng = np.random.default_rng(seed)
    return {
        "obs": rng.integers(0, 256, (rows, 8, 6, 3), np.uint8),
        "action": np.arange(rows),
        "reward": rng.integers(-1, 2, rows),
        "done": np.isin(np.arange(rows), done),
        "life_loss": rng.random(rows) < 0.3,
    }


def arrivals(rollout):
    """Each observation but the first, with the action and results that led to it."""
    rows = {"obs": rollout.obs[1:], "action": rollout.action, "reward": rollout.reward}
    return rows | {"done": rollout.last(rollout.terminated)}


def from_second(rollout):
    return Rollout(rollout.obs[1:], rollout.action[1:], rollout.reward[1:], rollout.terminated)


def write_storm(folder, episodes, protocol=4):
    path = folder / "demo.pkl"
    path.write_bytes(pickle.dumps(joined(map(arrivals, episodes)), protocol))
    return path


def write_native(folder, episodes):
    for index, rollout in enumerate(episodes):
        np.savez(folder / f"episode_{index}_{len(rollout)}.npz", **expected(rollout))
    return folder


def write_exorl(folder, episodes, stack=0, extra=lambda rollout: {}):
    for index, rollout in enumerate(episodes):
        rows = timesteps(rollout)
        rows |= {key: rows[key][:, None] for key in ("reward", "discount")}
        if stack:
            picks = np.maximum(0, np.arange(len(rollout) + 1)[:, None] + np.arange(1 - stack, 1))
            rows["observation"] = np.concatenate(rollout.obs[picks].swapaxes(0, 1), axis=1)
        name = f"20220101T000000_{index}_{len(rollout)}.npz"
        np.savez_compressed(folder / name, **rows | extra(rollout))
    return folder


def write_vd4rl(folder, episodes, rows=4, **options):
    flat = joined(
        timesteps(r) | {"step_type": before(r.last() + 1).astype(float)} for r in episodes
    )
    flat |= {key: flat[key].astype(float) for key in ("reward", "discount")}
    for index, start in enumerate(range(0, len(flat["action"]), rows)):
        shard = {key: values[start : start + rows] for key, values in flat.items()}
        save_hdf5(folder / f"{index}.hdf5", shard, **{"compression": "gzip"} | options)
    return folder


def macaw_ring(episodes, capacity=None, gamma=GAMMA):
    stored = []
    for rollout in episodes:
        value, discount = 0.0, 1.0
        for t in reversed(range(len(rollout))):
            value, discount = float(rollout.reward[t]) + gamma * value, discount * gamma
            stored.append(
                {
                    "obs": rollout.obs[t],
                    "next_obs": rollout.obs[t + 1],
                    "actions": rollout.action[t],
                    "rewards": rollout.reward[t : t + 1],
                    "terminals": rollout.last(rollout.terminated)[t : t + 1],
                    "mc_rewards": np.float32([value]),
                    "terminal_obs": rollout.obs[-1],
                    "terminal_discounts": np.float32([discount]),
                }
            )
    ring = {index % (capacity or len(stored)): row for index, row in enumerate(stored)}
    return {key: np.stack([row[key] for row in ring.values()]) for key in stored[0]}


def write_macaw(folder, episodes, capacity=None, gamma=GAMMA):
    arrays = macaw_ring(episodes, capacity, gamma) | {"discount_factor": gamma}
    return save_hdf5(folder / "buffers_cheetah_train_0_sub_task_0.hdf5", arrays, compression="lzf")


def write_dreamer(folder, episodes, version=2, extra=lambda rollout: {}):
    for index, rollout in enumerate(episodes):
        rows = timesteps(rollout, "image")
        rows = rows if version == 1 else without(rows, "discount") | marks(rollout)
        name = f"20210101T{index:06}-{'ab' * 16}-{len(rollout)}.npz"
        np.savez_compressed(folder / name, **rows | extra(rollout))
    return folder


def dreamerv3_stream(episodes):
    flat = joined(
        {"image": r.obs, "action": after(r.action), "reward": before(r.reward)} | marks(r)
        for r in episodes
    )
    rows = np.arange(len(flat["action"]))
    return flat | {
        "dyn/deter": np.float32(rows)[:, None],
        "stepid": np.zeros((len(rows), 20), "u1"),
    }


def chunk_name(time, env, index, rows, linked=True):
    ids = [f"{'z' * 16}{env}{99999 - i}" for i in (index, index + 1)]
    return f"20260101T000000F{time:06}-{ids[0]}-{ids[1] if linked else '0' * 22}-{rows}.npz"


def write_dreamerv3(folder, episodes, rows=4, env=0):
    flat = dreamerv3_stream(episodes)
    for index, start in enumerate(range(0, len(flat["action"]), rows)):
        chunk = {key: values[start : start + rows] for key, values in flat.items()}
        name = chunk_name(10 * index + env, env, index, len(chunk["action"]))
        np.savez_compressed(folder / name, **chunk)
    return folder


def write_d4rl(folder, episodes, drop=(), **options):
    arrays = without(joined(map(transitions, episodes)), *drop)
    arrays |= {"infos/qpos": arrays["actions"] * 2, "metadata/algorithm": "SAC"}
    return save_hdf5(folder / "hopper.hdf5", arrays, **{"compression": "gzip"} | options)


def write_groups(path, prefix, episodes, arrays):
    flat = {f"{prefix}{i}/{k}": v for i, r in enumerate(episodes) for k, v in arrays(r).items()}
    return save_hdf5(path, flat)


def write_robomimic(folder, episodes, drop=()):
    def arrays(r):
        demo = {"obs/eye": r.obs[:-1], "next_obs/eye": r.obs[1:], "states": r.action * 2}
        demo |= {"actions": r.action, "rewards": r.reward, "dones": r.last(r.terminated) * 1}
        return without(demo, *drop)

    return write_groups(folder / "low_dim.hdf5", "data/demo_", episodes, arrays)


def write_libero(folder, episodes):
    def arrays(r):
        demo = {"obs/ee_pos": r.obs[1:], "robot_states": r.obs[1:], "states": r.obs[:-1]}
        return demo | {"actions": r.action, "rewards": r.reward, "dones": r.last(r.terminated) * 1}

    path = write_groups(folder / "task_demo.hdf5", "data/demo_", episodes, arrays)
    with h5py.File(path, "a") as file:
        file["data"].attrs["bddl_file_name"] = "task.bddl"
    return path


def write_maniskill(folder, episodes, drop=()):
    def arrays(r):
        trajectory = {"obs": r.obs, "env_states/actors/cube": r.obs, "success": r.last()}
        trajectory |= {"actions": r.action, "rewards": r.reward}
        trajectory |= {"terminated": r.last(r.terminated), "truncated": r.last(not r.terminated)}
        return without(trajectory, *drop)

    (folder / "trajectory.json").write_text(json.dumps({"episodes": []}))
    return write_groups(folder / "trajectory.h5", "traj_", episodes, arrays)


def write_ogbench(folder, episodes):
    flat = joined(
        {"observations": r.obs, "actions": after(r.action, 7), "terminals": before(r.last())}
        for r in episodes
    )
    np.savez_compressed(folder / "antmaze.npz", **flat, qpos=flat["observations"])
    return folder / "antmaze.npz"


def write_minari(folder, episodes, form="hdf5", space=None, observe=None, **options):
    """Through Minari's own writer. `observe` maps a rollout to its observations in `space`."""
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    obs = episodes[0].obs
    space = space or Box(0, 255, obs.shape[1:], obs.dtype)
    storage = MinariStorage.new(
        folder / "data", space, Box(0, 2, (2,)), data_format=form, **options
    )
    storage.update_episodes(
        EpisodeBuffer(
            observations=observe(r) if observe else r.obs,
            actions=r.action,
            rewards=list(r.reward.astype(float)),
            terminations=list(r.last(r.terminated)),
            truncations=list(r.last(not r.terminated)),
            infos={"grid": np.arange(len(r.obs) * 4).reshape(-1, 2, 2)},
        )
        for r in episodes
    )
    return folder


def write_zarr(folder, episodes, extra=lambda rollout: {}, **options):
    import zarr

    flat = joined({"state": r.obs[:-1], "action": r.action} | extra(r) for r in episodes)
    arrays = {f"data/{key}": values for key, values in flat.items()}
    group = zarr.open_group(folder / "pusht.zarr", mode="w", zarr_format=2)
    for key, values in (arrays | {"meta/episode_ends": np.cumsum([*map(len, episodes)])}).items():
        chunks, config = (3, *values.shape[1:]), {"write_empty_chunks": True}
        group.create_array(key, data=values, chunks=chunks, config=config, **options)
    return folder / "pusht.zarr"


def recorded_rows(rollout):
    """As stable-worldmodel's recorder leaves an episode."""
    return {
        "pixels": rollout.obs,
        "action": after(rollout.action, np.nan),
        "reward": before(rollout.reward, np.nan).astype(float),
        "terminated": before(rollout.last(rollout.terminated)),
        "truncated": before(rollout.last(not rollout.terminated)),
        "step_idx": np.arange(len(rollout) + 1),
    }


def write_stable_worldmodel(folder, episodes, rows=recorded_rows, **options):
    parts = [rows(rollout) for rollout in episodes]
    lengths = np.int32([len(part["action"]) for part in parts])
    index = {"ep_len": lengths, "ep_offset": lengths.cumsum() - lengths}
    path = save_hdf5(folder / "pusht.h5", joined(parts) | index, **options)
    with h5py.File(path, "a") as file:
        file["env_name"] = ["PushT"] * lengths.sum()
    return path


def write_video(path, frames, fps=10, codec="libx264", gop=12):
    """With reordered frames and few key frames, which make seeking hard."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, fps, options={"crf": "8", "g": str(gop), "bf": "2"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())


def png(frame):
    data = io.BytesIO()
    PIL.Image.fromarray(frame).save(data, "PNG")
    return {"bytes": data.getvalue(), "path": None}


def write_lerobot(folder, episodes, version="v3.0", fps=10, **video):
    """`episodes` are dicts of arrays: "cam" becomes video, and "png" a column of pictures."""
    packed = version == "v3.0"
    file = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}"
        if packed
        else "{episode_chunk:03d}/{episode_index:06d}"
    )
    info = {
        "codebase_version": version,
        "fps": fps,
        "chunks_size": 2,
        "total_episodes": len(episodes),
    }
    info |= {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
    info["splits"] = {
        "train": f"0:{len(episodes) - 1}",
        "test": f"{len(episodes) - 1}:{len(episodes)}",
    }
    kinds = {key: {"cam": "video", "png": "image"}.get(key.split(".")[-1]) for key in episodes[0]}
    info["features"] = {
        key: {"dtype": kinds[key] or str(values.dtype), "shape": values.shape[1:] or [1]}
        for key, values in episodes[0].items()
    }
    tables, videos, listed = defaultdict(list), defaultdict(list), []
    for number, episode in enumerate(episodes):
        steps = np.arange(len(next(iter(episode.values()))))
        place = {"episode_chunk": number // 2, "episode_index": number, "chunk_index": 0}
        row = {"episode_index": number, "length": len(steps)}
        row |= {"data/chunk_index": 0, "data/file_index": number // 2}
        columns = {"timestamp": np.float32(steps / fps), "frame_index": steps}
        columns |= {"episode_index": 0 * steps + number, "task_index": 0 * steps + number % 2}
        for key, values in episode.items():
            if kinds[key] == "video":  # videos roll over at other episodes than the data
                path = info["video_path"].format(**place, file_index=number // 3, video_key=key)
                row |= {f"videos/{key}/chunk_index": 0, f"videos/{key}/file_index": number // 3}
                row[f"videos/{key}/from_timestamp"] = len(videos[path]) / fps
                videos[path] += list(values)
            elif kinds[key] == "image":
                columns[key] = [png(frame) for frame in values]
            else:
                columns[key] = pa.array(values.tolist(), arrow_type(values))
        tables[info["data_path"].format(**place, file_index=number // 2)].append(pa.table(columns))
        listed.append(row)
    tables = {path: pa.concat_tables(parts) for path, parts in tables.items()}
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    tasks = [{"task_index": 1, "task": "öffnen"}, {"task_index": 0, "task": "push"}]
    if packed:
        tables["meta/episodes/chunk-000/file-000.parquet"] = pa.Table.from_pylist(listed)
        tables["meta/tasks.parquet"] = pa.Table.from_pylist(tasks)
    for name, rows in {} if packed else {"episodes": listed, "tasks": tasks}.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for path, table in tables.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / path, row_group_size=video.get("gop", 12))
    for path, frames in videos.items():
        write_video(folder / path, np.stack(frames), fps, **video)
    return folder


def arrow_type(values):
    return pa.list_(arrow_type(values[0])) if values.ndim > 1 else pa.from_numpy_dtype(values.dtype)


def robot_episodes(lengths=(5, 1, 30, 4, 26)):
    """Row k of the whole has the action k, the picture k and a video frame of grey 3k."""
    episodes = []
    for rows in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
        grey = np.uint8(rows)[:, None, None, None]
        episodes.append(
            {
                "observation.images.cam": np.tile(3 * grey, (32, 48, 3)),
                "observation.images.png": np.tile(grey, (6, 8, 3)),
                "observation.state": np.float32(rows[:, None, None] + np.eye(2, 3)),
                "action": np.float32(np.stack([rows, -rows], 1)),
            }
        )
    return episodes


# Name: format, writer. Each of these keeps the final observation.
WRITERS = {
    "gpubuf": ("gpubuf", write_native),
    "exorl": ("exorl", write_exorl),
    "vd4rl": ("vd4rl", write_vd4rl),
    "macaw": ("macaw", write_macaw),
    "dreamer-v1": ("dreamer", lambda folder, episodes: write_dreamer(folder, episodes, 1)),
    "dreamer-v2": ("dreamer", write_dreamer),
    "dreamerv3": ("dreamerv3", write_dreamerv3),
    "d4rl": ("d4rl", write_d4rl),
    "minari-hdf5": ("minari", write_minari),
    "minari-arrow": ("minari", lambda folder, episodes: write_minari(folder, episodes, "arrow")),
    "minari-parquet": ("minari", lambda f, episodes: write_minari(f, episodes, "parquet")),
    "robomimic": ("robomimic", write_robomimic),
    "maniskill": ("maniskill", write_maniskill),
    "stable_worldmodel": ("stable_worldmodel", write_stable_worldmodel),
}
