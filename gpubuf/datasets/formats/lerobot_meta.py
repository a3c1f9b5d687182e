"""The `meta` folder of a LeRobot dataset: which episodes it has, and in which files they lie."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from gpubuf.datasets.containers.arrow import Arrow
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.video import Video
from gpubuf.datasets.formats.table import Table
from gpubuf.datasets.refusals import MOST_LISTED, Refusal, blaming

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
TEMPLATE = re.compile(r"([^{}]|\{[a-z_]+(:\d{0,2}d)?\})+")  # str.format could do far more

MetaEntry = dict[str, Any]


def meta_rows(path: Path) -> list[MetaEntry]:
    """Version 2 lists things in lines of JSON, and version 3 in Parquet."""
    with blaming(path):
        if not path.is_file():
            raise Refusal("is missing")
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        table = Arrow(path).table
        if table.metadata.num_rows > MOST_LISTED:
            raise Refusal(f"has over {MOST_LISTED:,} rows")
        names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
        return table.read(names, use_threads=False).to_pylist()


def frame_size(feature: MetaEntry) -> tuple[int, int]:
    """Older datasets give the shape with its channels first."""
    first, second, third = map(int, feature["shape"])
    return (second, third) if first <= 4 < third else (first, second)


def is_depth(feature: MetaEntry) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("video.is_depth_map") or info.get("is_depth_map"))


class LeRobotFolder(File):
    """It has no columns of its own. `data` and `clip` open those of an episode."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._data: Arrow | None = None  # the latest, since episodes in a row may share it
        self._numbers = np.zeros(0, int)  # its episode_index
        self.first_pictures: dict[str, np.ndarray | None] = {}  # they give each column's shape
        self._videos: dict[Path, Video] = {}
        with blaming(path / INFO):
            self.info = json.loads((path / INFO).read_bytes())
            if (version := self.info.get("codebase_version")) not in VERSIONS:
                raise Refusal(f"has the codebase_version {version!r}; gpubuf reads {VERSIONS}")
            self.packed = version == "v3.0"  # many episodes to a file
            kinds = {key: feature["dtype"] for key, feature in self.info["features"].items()}
            self.pictures = [key for key in kinds if kinds[key] == "image"]
            videos = {key: self.info["features"][key] for key in kinds if kinds[key] == "video"}
            self.cameras = {key: frame_size(f) for key, f in videos.items() if not is_depth(f)}
            self.depth_cameras = [key for key in videos if key not in self.cameras]
            spans = {name: str(s).split(":") for name, s in (self.info.get("splits") or {}).items()}
            self.splits = {name: range(*map(int, s)) for name, s in spans.items() if len(s) == 2}
        with blaming(path / "meta"):
            self.episodes, self.tasks = self._episodes(), self._tasks()

    def _episodes(self) -> dict[int, MetaEntry]:
        parts = self.path.glob("meta/episodes/*/[!.]*.parquet")
        paths = parts if self.packed else [self.path / "meta/episodes.jsonl"]
        listed = {int(row["episode_index"]): row for path in paths for row in meta_rows(path)}
        episodes = dict(sorted(listed.items()))
        total = self.info.get("total_episodes", len(episodes))
        # Each v2 episode is listed by itself, and people trim that list by hand.
        if not episodes or (self.packed and len(episodes) < total):
            raise Refusal(f"lists {len(episodes)} episodes, and info.json counts {total}")
        return episodes

    def _tasks(self) -> list[str]:
        rows = meta_rows(self.path / ("meta/tasks.parquet" if self.packed else "meta/tasks.jsonl"))
        texts = {
            int(r["task_index"]): r["task" if "task" in r else "__index_level_0__"] for r in rows
        }
        if max(texts, default=0) > MOST_LISTED:
            raise Refusal(f"numbers a task above {MOST_LISTED:,}")
        return [texts.get(index, "") for index in range(max(texts, default=-1) + 1)]

    def _path(self, template: str, number: int, prefix: str, **names: str) -> Path:
        with blaming(f"{self.path / INFO}, {template!r}"):
            if self.packed:
                row = self.episodes[number]
                place = {key: row[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
            else:
                place = {"episode_chunk": number // self.info["chunks_size"]}
            if not TEMPLATE.fullmatch(text := self.info[template]):
                raise Refusal(f"{text!r} is no plain template of a path")
            # Links are not resolved: Hugging Face's cache links every file to a folder outside.
            path = Path(os.path.normpath(text.format(episode_index=number, **place, **names)))
            if path.anchor or path.parts[0] == "..":
                raise Refusal(f"{text!r} leads to {path}, outside the dataset's folder")
        return self.path / path

    def data(self, number: int) -> tuple[Arrow, np.ndarray]:
        """The table that holds an episode, and the episode's rows in it."""
        path = self._path("data_path", number, "data")
        if self._data is None or self._data.path != path:
            self.close()
            with blaming(path):
                if not path.is_file():
                    raise Refusal(f"is missing; episodes= can leave out its episode, {number}")
                self._data = Arrow(path)
            self._numbers = Table(path, self._data.columns, "timestamp").values("episode_index")
        return self._data, np.flatnonzero(self._numbers == number)

    def clip(self, number: int, key: str) -> tuple[Video, float]:
        """The video that holds an episode, and the second at which that starts."""
        path = self._path("video_path", number, f"videos/{key}", video_key=key)
        if path not in self._videos:
            self._videos[path] = Video(path, self.cameras[key])
        start = self.episodes[number][f"videos/{key}/from_timestamp"] if self.packed else 0
        return self._videos[path], float(start)

    def close(self) -> None:
        if self._data is not None:
            self._data.close()
