"""Tables and targets, and the three files that they become."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]
COLOURS = {"gpubuf": "#1f6feb", "floor": "#24292f"}


@dataclass(frozen=True)
class Timing:
    """Microseconds a call: the median, least and greatest of the rounds."""

    us: float
    low: float
    high: float


Result = Timing | str
"""A time, or why there is none."""


def micros(result: Result) -> float:
    return result.us if isinstance(result, Timing) else math.nan


@dataclass
class Report:
    """What one suite found."""

    run: Row = field(default_factory=dict)
    tables: dict[str, list[Row]] = field(default_factory=dict)
    targets: list[Row] = field(default_factory=list)
    headlines: dict[str, dict[str, Result]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # gpubuf's own, which fail the command

    def add(self, table: str, row: Row) -> None:
        self.tables.setdefault(table, []).append(row)

    def at_least(self, name: str, value: float, bound: float, note: str = "") -> None:
        self.judge(name, value, f"≥ {bound:.3g}", value >= bound, note)

    def at_most(self, name: str, value: float, bound: float, note: str = "") -> None:
        self.judge(name, value, f"≤ {bound:.3g}", value <= bound, note)

    def judge(self, name: str, value: float, wanted: str, met: bool, note: str = "") -> None:
        verdict = "not measured" if math.isnan(value) else "met" if met else "missed"
        self.targets.append(
            {"Target": name, "Wanted": wanted, "Measured": value, "Verdict": verdict, "Note": note}
        )


def save(folder: Path, device: str, suite: str, report: Report, order: list[str]) -> None:
    """Replace one suite's part of the results, and draw the page and the chart anew."""
    path = folder / f"{device}.json"
    parts = json.loads(path.read_text()) if path.exists() else {}
    parts[suite] = json.loads(json.dumps(asdict(report)), parse_constant=lambda _: None)
    parts = {name: parts[name] for name in order if name in parts}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(parts, indent=1) + "\n")
    lines = [f"# Benchmark results: {device}", "", "Written by `python -m bench`.", ""]
    if _chart(parts, path.with_suffix(".png")):
        lines += [f"![Add, then sample]({device}.png)", ""]
    lines += ["Times are medians of the rounds, ± half their range.", "", "## Targets", ""]
    lines += [table([{"Suite": s} | row for s, part in parts.items() for row in part["targets"]])]
    for name, part in parts.items():
        about = "; ".join(f"{key}: {_cell(value)}" for key, value in part["run"].items())
        lines += [f"## {name.capitalize()}", "", about + ".", ""]
        lines += [f"**Failed:** {fault}\n" for fault in part["faults"]]
        for title, rows in part["tables"].items():
            lines += [f"### {title}", "", table(rows)]
    path.with_suffix(".md").write_text("\n".join(lines), encoding="utf-8")


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([_cell(r.get(c)) for c in columns] for r in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells) if rows else ""


def _duration(us: float) -> str:
    scale, unit = (1e6, "s") if us >= 999_500 else (1e3, "ms") if us >= 999.5 else (1, "µs")
    return f"{us / scale:.3g} {unit}"


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        spread = (value["high"] - value["low"]) / 2 / value["us"]
        return _duration(value["us"]) + (f" ±{spread:.0%}" if spread else "")
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value).replace("|", "/")


def _chart(parts: dict[str, Any], path: Path) -> bool:
    from matplotlib.figure import Figure

    panels = [
        (title, times, part["run"]["hardware"])
        for part in parts.values()
        for title, times in part["headlines"].items()
    ]
    if not panels:
        return False
    figure = Figure(figsize=(11, 2.7 * math.ceil(len(panels) / 2) + 0.5), layout="constrained")
    for index, (title, times, _) in enumerate(panels, 1):
        axes = figure.add_subplot(math.ceil(len(panels) / 2), 2, index)
        values = {name: t["us"] if isinstance(t, dict) else 0 for name, t in times.items()}
        names = sorted(values, key=lambda name: values[name] or math.inf)
        colours = [COLOURS.get(name.partition(",")[0], "#b6bec8") for name in names]
        bars = axes.barh(names, [values[name] for name in names], 0.7, color=colours)
        labels = [_duration(values[n]) if values[n] else times[n].split(":")[0] for n in names]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.18 * max(values.values()) or 1))
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    hardware = ", ".join(dict.fromkeys(panel[2] for panel in panels))
    figure.suptitle(f"Time to add a step and draw a batch (shorter is better)\n{hardware}")
    figure.savefig(path, dpi=130)
    return True
