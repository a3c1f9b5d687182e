"""The `gpubuf` command."""

import argparse
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from einops import rearrange

from gpubuf import _preview as preview
from gpubuf import checkpoint
from gpubuf._store.memory import size_text
from gpubuf._store.summary import counted, spread
from gpubuf._threads import progress
from gpubuf.buffer import Buffer
from gpubuf.datasets import read
from gpubuf.datasets.containers.buffers import mapped_checkpoint
from gpubuf.datasets.dataset import Dataset
from gpubuf.datasets.formats import FORMATS
from gpubuf.datasets.frames import in_layout
from gpubuf.fields import AnyField, Image
from gpubuf_kernels.codec.archive import budget_for

FASTEST_GIF = 50  # frames a second; viewers slow down anything faster
TRIAL_BYTES = 64 << 20  # of frames compressed to measure the ratio


@dataclass
class Inspected:
    """What `inspect` needs to know, whatever kind of file it came from."""

    kind: str
    fields: Mapping[str, AnyField]
    lengths: np.ndarray  # steps of each episode
    # Given field names and a bool mask over the episodes, yields those as arrays [steps, ...].
    episodes: Callable[[Sequence[str], np.ndarray], Iterator[Mapping[str, np.ndarray]]]
    notes: dict[str, str] = field(default_factory=dict)  # further lines of the report
    envs: int = 1


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """What both commands pass on to the reader."""
    options = {name: getattr(args, name) for name in ("format", "keys", "images", "size")}
    return options | {"episodes": args.episodes and episode_choice(args.episodes)}


def episode_choice(words: Sequence[str]) -> Iterator[int] | str:
    """Numbers and ranges such as 0:50, or one split's name."""
    spans = [re.fullmatch(r"(\d+)(?::(\d+))?", word) for word in words]
    if len(words) == 1 and not spans[0]:
        return words[0]
    if not all(spans):
        raise ValueError(f"--episodes takes numbers and ranges, or one split, not {words}")
    return (n for s in spans if s for n in range(int(s[1]), int(s[2] or int(s[1]) + 1)))


def open_dataset(args: argparse.Namespace) -> Inspected:
    dataset = Dataset(args.path, **reading_options(args))
    names = dataset.delivered
    fields = dataset.fields(names.values())
    others = [name for name in dataset.names.available if name not in names]
    tasks = dataset.runs[0].tasks
    notes = {
        "splits": ", ".join(dataset.splits),
        "tasks": f"{len(tasks):,}, such as {tasks[0]!r}" if tasks else "",
        "other keys": ", ".join(others),
    }
    kind = "folder" if dataset.paths[0].is_dir() else "file"
    return Inspected(
        f"{dataset.format}, {counted(len(dataset.paths), kind)}",
        {name: fields[name] for name in names},
        dataset.lengths,
        lambda keys, chosen: dataset.episodes({key: key for key in keys}, chosen),
        {label: text for label, text in notes.items() if text},
    )


def open_checkpoint(path: Path) -> Inspected:
    """Its fields are shown as they are declared, with no flags added."""
    stored = mapped_checkpoint(path)
    envs, capacity = np.sum([(b.num_envs, b.capacity) for b in stored.buffers], 0).tolist()
    return Inspected(
        f"gpubuf checkpoint, {counted(len(stored.buffers), 'rank')}",
        stored.fields,
        stored.lengths,
        lambda keys, chosen: (stored.episode(number, keys) for number in np.flatnonzero(chosen)),
        {"capacity": f"{capacity:,} steps in {counted(envs, 'env')}"},
        envs,
    )


def compression(inspected: Inspected) -> Iterator[tuple[str, str]]:
    """How far each image field compresses, tried on episodes from all over the data."""
    steps, count = int(inspected.lengths.sum()), len(inspected.lengths)
    for name, spec in inspected.fields.items():
        if not isinstance(spec, Image):
            continue
        frames = max(1, min(steps, TRIAL_BYTES // spec.nbytes))
        chosen = np.arange(count) % -(-steps // frames) == 0
        roomy = replace(spec, store=None, max_bytes=2 * (frames + 500) * (spec.nbytes + 64))
        trial = Buffer({name: roomy}, frames, device="cpu")
        for episode in inspected.episodes([name], chosen):
            trial.extend({name: episode[name][: frames - len(trial)]}, env=0)
            if len(trial) == frames:
                break
        ratio = trial.compression_ratio(name)
        budget = budget_for(spec.planar_shape, inspected.envs, max(steps, inspected.envs), ratio)
        measured = f"{name}: {ratio:.1f} times on {len(trial):,} frames"
        yield "compression", f"{measured}; max_bytes of {size_text(budget)} keeps that ratio"


def outcomes(inspected: Inspected) -> Iterator[tuple[str, str]]:
    """The lines that need every episode's rewards and flags to be read."""
    keys = [key for key in ("reward", "terminated") if key in inspected.fields]
    returns, terminated = [], 0
    with progress("reading", len(inspected.lengths), "episode") as bar:
        for episode in inspected.episodes(keys, np.ones(len(inspected.lengths), bool)):
            if "reward" in episode:
                returns.append(episode["reward"].sum(0, dtype=float).reshape(-1))
            terminated += bool(np.any(episode.get("terminated", False)))
            bar.update()
    yield "episodes", f"{len(inspected.lengths):,}, of which {terminated:,} reach a termination"
    yield "lengths", spread(inspected.lengths)
    if not returns:
        yield "returns", "none: there is no reward"
        return
    for index, values in enumerate(rearrange(returns, "episode reward -> reward episode")):
        yield "returns" + f"[{index}]" * (len(returns[0]) > 1), spread(values)


def report(inspected: Inspected) -> Iterator[str]:
    steps = int(inspected.lengths.sum())
    step_bytes = sum(spec.nbytes for spec in inspected.fields.values())
    lines = [
        ("format", inspected.kind),
        ("steps", f"{steps:,}"),
        *(outcomes(inspected) if steps else ()),
        ("memory", f"{size_text(steps * step_bytes)}, at {step_bytes:,} bytes a step uncompressed"),
        *(compression(inspected) if steps else ()),
        *inspected.notes.items(),
    ]
    yield from aligned(lines)
    yield ""
    rows = [("field", "dtype", "shape", "memory")]
    for name, spec in inspected.fields.items():
        shape = f"{spec.shape}" + (f" {spec.layout} image" if isinstance(spec, Image) else "")
        if isinstance(spec, Image) and spec.max_bytes:
            shape += f", stored compressed in {size_text(spec.max_bytes)}"
        rows.append(
            (name, str(spec.dtype).removeprefix("torch."), shape, size_text(steps * spec.nbytes))
        )
    yield from aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: object) -> str:
    """Names come from users' files, and must not be able to drive the terminal."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write_pictures(inspected: Inspected, args: argparse.Namespace) -> Iterator[str]:
    images = {name: spec for name, spec in inspected.fields.items() if isinstance(spec, Image)}
    if not images:
        raise ValueError("there is no image field to draw")
    name = args.image or next(iter(images))
    if name not in images:
        raise ValueError(f"--image must be one of {list(images)}, not {name!r}")
    count = len(inspected.lengths)
    if not -count <= args.episode < count:
        raise ValueError(f"--episode must be from 0 to {count - 1}, not {args.episode}")
    index = args.episode % count
    keys = [key for key in (name, "reward") if key in inspected.fields]
    (episode,) = inspected.episodes(keys, np.arange(count) == index)
    frames = in_layout(episode[name], images[name].layout, "HWC")
    if args.sheet:
        preview.write_sheet(args.sheet.expanduser(), frames, episode.get("reward"))
    if args.gif:
        preview.write_gif(args.gif.expanduser(), frames, args.fps)
    for path in filter(None, (args.sheet, args.gif)):
        yield printable(f"wrote {path}: {name}, episode {index}, {len(frames):,} steps")


def inspect(args: argparse.Namespace) -> None:
    if not 0 < args.fps <= FASTEST_GIF:
        raise ValueError(f"--fps must be above 0 and at most {FASTEST_GIF}, not {args.fps}")
    saved = len(args.path) == 1 and checkpoint.is_checkpoint(args.path[0])
    saved = saved and all(value is None for value in reading_options(args).values())
    inspected = open_checkpoint(args.path[0]) if saved else open_dataset(args)
    print(*report(inspected), sep="\n")
    if args.sheet or args.gif:
        print("", *write_pictures(inspected, args), sep="\n")


def convert(args: argparse.Namespace) -> None:
    """Steps pass through a store on disk beside the checkpoint, and need not fit in memory."""
    target = args.checkpoint.expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} exists already; remove it, or name a new folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gpubuf-", dir=target.parent) as folder:
        buffer = read(args.path, device="cpu", store=Path(folder), **reading_options(args))
        buffer.save(target)
        print(
            printable(f"wrote {target}: {counted(len(buffer), 'step')}, {size_text(buffer.nbytes)}")
        )
        del buffer  # Windows cannot remove a file that is mapped


def add_command(commands: Any, run: Callable[[argparse.Namespace], None], about: str) -> Any:
    """Returns its `add_argument`, once it has the arguments that say what to read."""
    command = commands.add_parser(run.__name__, help=about, description=about)
    command.set_defaults(run=run)
    add = command.add_argument
    add("path", nargs="+", type=Path, help="files or folders")
    add("--format", choices=sorted(FORMATS), metavar="NAME", help="%(choices)s (default: detect)")
    add("--episodes", nargs="+", metavar="N", help="numbers, ranges such as 0:50, or a split")
    add("--keys", nargs="+", metavar="KEY", help="fields besides the action, reward and flags")
    add("--images", nargs="*", metavar="KEY", help="the fields that are frames (default: detect)")
    add("--size", nargs=2, type=int, metavar=("H", "W"), help="resize all frames")
    return add


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="gpubuf", description="Tools for replay data.")
    commands = top.add_subparsers(required=True)
    add = add_command(commands, convert, "Decode a dataset once, into a checkpoint.")
    add("checkpoint", type=Path, help="a new folder")
    about = "Print the fields, episodes, returns and memory of a dataset or a checkpoint."
    add = add_command(commands, inspect, about)
    add("--sheet", type=Path, metavar="PNG", help="write a contact sheet of one episode")
    add("--gif", type=Path, help="write a GIF of one episode")
    add("--episode", type=int, default=0, metavar="N", help="which to draw (default: 0; last: -1)")
    add("--image", metavar="KEY", help="which image field to draw (default: the first)")
    add("--fps", type=float, default=20, help="the GIF's frames a second (default: 20)")
    return top


def complain(message: object, *_: object, **__: object) -> None:
    print(f"gpubuf: {printable(message)}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = complain
            args.run(args)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        complain(error)
        return 1
    return 0
