"""LeRobot v2.0, v2.1 and v3.0: a Parquet row for each action, and a video for each camera."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gpubuf.datasets.align import Run, Unopened
from gpubuf.datasets.containers.column import File, NamedColumns
from gpubuf.datasets.containers.pictures import decoded, first_picture
from gpubuf.datasets.formats.lerobot_meta import INFO, LeRobotFolder
from gpubuf.datasets.formats.table import Table, as_float
from gpubuf.datasets.frames import image_for
from gpubuf.datasets.refusals import Refusal, blaming
from gpubuf.errors import FormatError
from gpubuf.fields import AnyField, observation_name

ACTION_PREFIX = re.compile(r"actions?($|\.)")
EXTRA = re.compile(r"timestamp|(frame_|episode_)?index|(next|complementary_info|annotation)\..*")
DEPTH_VIDEO = "depth video, which gpubuf does not decode"


def is_lerobot(file: File) -> bool:
    return isinstance(file, LeRobotFolder)


def episode_table(folder: LeRobotFolder, number: int) -> Table:
    (data, rows), length = folder.data(number), folder.episodes[number]["length"]
    if not len(rows) or len(rows) != length or rows[-1] - rows[0] + 1 != length:
        raise FormatError(
            f"{data.path}: has {len(rows)} rows of episode {number}, where the metadata "
            f"counts {length} in a row"
        )
    columns = {key: c.cut(int(rows[0]), int(rows[-1]) + 1) for key, c in data.columns.items()}
    return Table(f"{data.path}, episode {number}", columns, "timestamp")


def frames_of(folder: LeRobotFolder, number: int, table: Table) -> NamedColumns:
    frames, times = {}, table.values("timestamp")
    if not (np.diff(times) > 0).all() and folder.cameras:
        raise Refusal("its timestamps do not rise")
    for key in folder.cameras:
        video, start = folder.clip(number, key)
        frames[key] = video.clip(f"episode {number}", start, times)
    for key in folder.pictures:
        encoded = table.group(key)["bytes"]
        if key not in folder.first_pictures:
            folder.first_pictures[key] = first_picture(encoded, f"{table.where}, {key!r}")
        if (first := folder.first_pictures[key]) is None:
            raise Refusal(f"{key!r} holds neither PNG nor JPEG")
        frames[key] = decoded(encoded, first.shape, first.dtype)
    return frames


def terminates(table: Table) -> bool:
    """`next.done` is set at time limits too, so the best other sign has its say."""

    def last(key: str) -> bool:
        return bool(table.peek(key).take(np.array([table.rows - 1])).any())

    if "next.done" not in table.columns or not last("next.done"):
        return False
    if "next.truncated" in table.columns:
        return not last("next.truncated")
    return next(
        (last(key) for key in ("next.success", "next.reward") if key in table.columns), True
    )


def lerobot_run(folder: LeRobotFolder, number: int, tasks: list[str], first_task: int) -> Run:
    with blaming(f"{folder.path}, episode {number}"):
        table = episode_table(folder, number)
        frames = frames_of(folder, number, table)
    terminated = (np.arange(table.rows) == table.rows - 1) & terminates(table)
    actions = [key for key in table.columns if ACTION_PREFIX.match(key)]
    results = {ACTION_PREFIX.sub("action/", key).rstrip("/"): table.take(key) for key in actions}
    if "next.reward" in table.columns:
        results["reward"] = as_float(table.take("next.reward"))
    task = table.take("task_index")
    table.columns["task_index"] = task.map(lambda index: index + first_task, (), task.dtype)
    keys = [key for key, c in table.columns.items() if c.is_numeric and not EXTRA.fullmatch(key)]
    plain = {observation_name(key): table.take(key) for key in keys}
    for key in plain.keys() & folder.info["features"].keys():  # matrices may be stored flat
        shape = tuple(folder.info["features"][key].get("shape", ()))
        if len(shape) > 1 and plain[key].shape == (np.prod(shape),):
            plain[key] = replace(plain[key], shape=shape)
    declared: dict[str, AnyField] = {k: c.field for k, c in (plain | frames).items()}
    declared |= {key: image_for(c.shape) for key, c in frames.items() if c.dtype == np.uint8}
    return Run(
        table.where,
        table.lengths(),
        frames | plain,
        results,
        table.columns,
        terminated,
        np.zeros_like(terminated),
        final="beyond",
        declared=declared,
        tasks=tasks,
        left_out=dict.fromkeys(folder.depth_cameras, DEPTH_VIDEO),
    )


def lerobot_episodes(files: Iterable[File]) -> Iterator[Unopened]:
    """Each further dataset numbers its episodes and tasks on from those before it."""
    tasks: list[str] = []
    first_episode = 0
    for folder in files:
        if not isinstance(folder, LeRobotFolder):
            raise FormatError(f"{folder.path}: a LeRobot dataset is the folder that has {INFO}")
        for number in folder.episodes:
            splits = [name for name, numbers in folder.splits.items() if number in numbers]
            opener = partial(lerobot_run, folder, number, tasks, len(tasks))
            yield Unopened(opener, splits, first_episode + number)
        tasks += folder.tasks
        first_episode += max(folder.episodes) + 1
