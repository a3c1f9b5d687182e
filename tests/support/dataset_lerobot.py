"""LeRobot datasets whose rows name themselves, laid out as LeRobot's writer does."""

import io
import json
from collections import defaultdict

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq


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
