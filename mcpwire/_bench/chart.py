"""A chart of one workload across transports. It needs the `chart` extra."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mcpwire._bench.results import PART, Report, Result, percent, printable

PANELS = {
    "per_second": "Operations a second (more is better)",
    "cpu_us": "Server CPU for each, in µs",
    "p50_ms": "Median latency, in ms",
    "p99_ms": "99th percentile, in ms",
}
# Text stays text, with no "$" read as a formula, and ids are the same in every drawing.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mcpwire",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
}


def draw(report: Report, path: Path) -> None:
    rows = [row for row in report.results if not row.workload.startswith(PART)]
    panels = {name: title for name, title in PANELS.items() if any(r.values(name) for r in rows)}
    down = -(-len(panels) // 2)
    note = f"Medians and ranges, on {report.hardware['processor']}."
    if any(row.generator_bound for row in rows):
        note += " * Held back by the load generator."
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 0.7 + down * (0.5 + 0.3 * len(rows))), layout="constrained")
        title = printable(f"{rows[0].workload}, by transport")
        figure.suptitle(title, x=0.01, ha="left", fontsize=12, fontweight="bold")
        for index, (name, heading) in enumerate(panels.items(), 1):
            _panel(figure.add_subplot(down, 2, index), heading, name, rows)
        figure.supxlabel(note, x=0.01, ha="left", fontsize=8, color="#57606a")
        figure.savefig(path, dpi=150)


def _panel(axes: Axes, heading: str, figure: str, rows: list[Result]) -> None:
    longest = max(value for row in rows for value in row.values(figure)) or 1
    for place, row in enumerate(rows):
        values, label = row.values(figure) or [0], row.show(figure)
        if figure == "per_second" and row.failures and not row.error:
            label += f", {percent(row.error_rate)} errors"
        axes.barh(place, row.median(figure) or 0, color="#1668c7")
        axes.plot([min(values), max(values)], [place, place], color="#24292f", linewidth=0.8)
        axes.text(max(values) + longest * 0.02, place, label, va="center")
    axes.set_title(heading, loc="left", fontsize=10)
    axes.set_yticks(range(len(rows)), [row.transport for row in rows])
    axes.set(xlim=(0, longest * 1.4), ylim=(len(rows) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
