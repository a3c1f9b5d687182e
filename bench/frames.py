"""Real frames for benchmarks, collected once and cached.

`python bench/frames.py` fills the cache, which lies in `GPUBUF_CACHE` (`~/.cache/gpubuf` by
default). Crafter frames are read from the folder that `GPUBUF_DATA` names. Without a display,
DeepMind Control needs `MUJOCO_GL=osmesa` or `MUJOCO_GL=egl`.
"""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

SIZE = 64

# The compression format was chosen on the design games alone.
ATARI_DESIGN = ("Pong", "Breakout", "MsPacman", "Seaquest", "Freeway", "BattleZone", "UpNDown")
ATARI_HELD_OUT = ("Alien", "Assault", "Boxing", "Frostbite", "Hero", "Qbert", "RoadRunner")
CONTROL = (
    "cartpole-swingup",
    "cheetah-run",
    "walker-walk",
    "finger-spin",
    "reacher-easy",
    "hopper-hop",
    "ball_in_cup-catch",
)


def atari(game: str, count: int = 2048) -> np.ndarray:
    """uint8 [count, 64, 64, 3]: a random policy at frame skip 4, area-resized."""
    return _cached(_play_atari, game, count)


def control(task: str, count: int = 512) -> np.ndarray:
    """uint8 [count, 64, 64, 3]: a random policy at action repeat 2 on `"domain-task"`."""
    return _cached(_play_control, task, count)


def crafter() -> np.ndarray:
    """uint8 [N, 64, 64, 3]: the frames of recorded DreamerV3 chunks."""
    folder = Path(os.environ["GPUBUF_DATA"], "dreamerv3_chunks", "crafter")
    return np.concatenate([np.load(path)["image"] for path in sorted(folder.glob("*.npz"))])


def sources() -> Iterator[tuple[str, str, np.ndarray]]:
    """The group, name and frames of every source; Crafter only if `GPUBUF_DATA` is set."""
    for game in ATARI_DESIGN:
        yield "Atari, design", game, atari(game)
    for game in ATARI_HELD_OUT:
        yield "Atari, held out", game, atari(game)
    for task in CONTROL:
        yield "DeepMind Control", task, control(task)
    if "GPUBUF_DATA" in os.environ:
        yield "Crafter", "Crafter", crafter()


def _cached(play: Callable[[str], Iterator[np.ndarray]], name: str, count: int) -> np.ndarray:
    folder = Path(os.environ.get("GPUBUF_CACHE", "~/.cache/gpubuf")).expanduser()
    path = folder / f"{name}-{count}.npy"
    if not path.exists():
        frames = np.stack(list(islice(play(name), count)))
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, frames)
    return np.load(path)


def _play_atari(game: str) -> Iterator[np.ndarray]:
    import ale_py
    import cv2
    import gymnasium

    gymnasium.register_envs(ale_py)
    with gymnasium.make(f"ALE/{game}-v5", frameskip=4, repeat_action_probability=0.0) as env:
        env.action_space.seed(0)
        screen, _ = env.reset(seed=0)
        while True:
            yield cv2.resize(screen, (SIZE, SIZE), interpolation=cv2.INTER_AREA)
            screen, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                screen, _ = env.reset()


def _play_control(task: str) -> Iterator[np.ndarray]:
    from dm_control import suite

    rng = np.random.default_rng(0)
    with suite.load(*task.split("-"), task_kwargs={"random": 0}) as env:
        spec = env.action_spec()
        env.reset()
        try:
            while True:
                yield env.physics.render(SIZE, SIZE, camera_id=0).copy()
                action = rng.uniform(spec.minimum, spec.maximum)
                if env.step(action).last() or env.step(action).last():
                    env.reset()
        finally:
            env.physics.free()  # at exit, the rendering thread would be gone already


if __name__ == "__main__":
    for group, name, frames in sources():
        print(f"{group}: {name} {frames.shape}", flush=True)
