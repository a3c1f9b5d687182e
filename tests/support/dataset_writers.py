"""Writers that store rollouts as each format's own program does."""

import json
import pickle

import h5py
import numpy as np

from dataset_truth import (
    after,
    before,
    expected,
    joined,
    without,
)

GAMMA = 0.9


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
