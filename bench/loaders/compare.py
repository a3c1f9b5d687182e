"""Whether the contenders did the same work, and how their times compare."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bench.loaders.base import Batch

MOST_ERROR = {False: 0.001, True: 5}  # in levels of 255, by whether the contender's copy is lossy


def frame_error(
    name: str, got: Mapping[str, np.ndarray], wanted: Batch, beside: Sequence[Batch], lossy: bool
) -> float:
    """The root mean square error of a batch's frames, in levels. Refuses a different batch.

    A codec's loss can be as large as a step's change, so the frames must also be nearer to the
    wanted ones than to those of the clips `beside` them.
    """
    for key, values in wanted._asdict().items():
        if (got[key].shape, got[key].dtype) != (values.shape, np.float32):
            raise RuntimeError(f"{name}: its {key} are {got[key].dtype} {got[key].shape}")
    if not np.array_equal(got["actions"], wanted.actions):
        raise RuntimeError(f"{name}: its actions differ")
    error, *others = (
        255 * float(np.sqrt(np.square(got["frames"] - batch.frames.numpy()).mean()))
        for batch in (wanted, *beside)
    )
    if not error < min(MOST_ERROR[lossy], *others):
        raise RuntimeError(f"{name}: its frames are {error} levels off, and {others} a step away")
    return error


def ahead_from(ours: Sequence[float], theirs: Sequence[float]) -> int | None:
    """The first batch, counted from 1, from which all of ours arrive sooner."""
    behind = np.flatnonzero(np.greater_equal(ours, theirs)) + 1
    first = int(behind.max(initial=0)) + 1
    return first if first <= len(ours) else None


def summary(results: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    ours = [name for name in results if name.startswith("gpubuf")]
    rows = []
    for name, result in results.items():
        best, arrivals = max(result["trials"], key=lambda t: t["rate"]), result["arrivals"]
        row = {"loader": name, "batches_per_s": best["rate"], "workers": best["workers"]}
        row |= {"first_batch_s": arrivals[0], "first_epoch_s": arrivals[-1]}
        if name not in ours:
            row["ahead_from"] = {us: ahead_from(results[us]["arrivals"], arrivals) for us in ours}
        rows.append(row | {key: value for key, value in result.items() if key != "arrivals"})
    return rows


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [
        "| Loader | Batches a second (workers) | gpubuf's lead | First epoch, s (workers) "
        "| gpubuf is ahead from batch | Converted, from batch |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        lead = rows[0]["batches_per_s"] / row["batches_per_s"]
        ahead = [str(batch or "behind") for batch in row.get("ahead_from", {}).values()]
        cells = [
            row["loader"],
            f"{row['batches_per_s']:,.1f} ({row['workers']})",
            f"{lead:,.1f}×" if ahead else "",
            f"{row['first_epoch_s']:.2f} ({row['epoch_workers']})",
            *(ahead or ["", ""]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
