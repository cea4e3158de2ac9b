"""Bar charts of a report, as SVG."""

from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.launch import SERVERS, TRANSPORTS, VARIANTS
from mcpwire._bench.results import Report, Result

COLOURS = {"mcpwire": "#1668c7", "floor": "#d5d9de"}
PEER_COLOUR = "#8b949e"
PANELS_ACROSS = 3
# Text stays text, and ids do not change from one drawing to the next.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "mcpwire", "font.size": 9}


class Chart(NamedTuple):
    title: str
    figure: str
    panels: dict[str, tuple[str, str]]
    """The workload and transport under each heading."""


def _by_transport(workload: str) -> dict[str, tuple[str, str]]:
    return {title: (workload, name) for name, title in TRANSPORTS.items()}


CHARTS = {
    "bench-throughput": Chart(
        "Echo calls a second, 32 in flight (more is better)", "per_second", _by_transport("echo-32")
    ),
    "bench-cpu": Chart(
        "Server CPU for an echo call, in µs (less is better)", "cpu_us", _by_transport("echo-32")
    ),
    "bench-push": Chart(
        "Server CPU for a delivered update, in µs (less is better)",
        "cpu_us",
        {f"{count:,} HTTP listeners": (f"push-{count}", "http") for count in (100, 1000, 10_000)},
    ),
}


def draw(report: Report, directory: Path) -> list[Path]:
    """Draw each chart for which the report has figures."""
    written = []
    for name, chart in CHARTS.items():
        panels = {title: _bars(report, chart, *cell) for title, cell in chart.panels.items()}
        panels = {title: bars for title, bars in panels.items() if bars}
        if not panels:
            continue
        across = min(len(panels), PANELS_ACROSS)
        down = -(-len(panels) // across)
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(10, 0.6 + 1.7 * down), layout="constrained")
            figure.suptitle(chart.title, x=0.01, ha="left", fontsize=12, fontweight="bold")
            for index, (title, bars) in enumerate(panels.items(), 1):
                _panel(figure.add_subplot(down, across, index), title, chart.figure, bars)
            note = "Medians and ranges. Each panel has its own scale."
            if chart.figure == "per_second":
                note += " * Held back by the load generator."
            figure.supxlabel(note, x=0.01, ha="left", fontsize=8, color="#57606a")
            written.append(directory / f"{name}.svg")
            figure.savefig(written[-1], metadata={"Date": None, "Creator": None})
    return written


def _bars(report: Report, chart: Chart, workload: str, transport: str) -> list[Result]:
    results = (report.find(workload, transport, name) for name in SERVERS if name not in VARIANTS)
    return [result for result in results if result.median(chart.figure) is not None]


def _panel(axes: Axes, title: str, figure: str, results: list[Result]) -> None:
    ends = [max(sample[figure] for sample in result.samples) for result in results]
    for row, (result, end) in enumerate(zip(results, ends, strict=True)):
        axes.barh(row, result.median(figure) or 0, color=COLOURS.get(result.server, PEER_COLOUR))
        low = min(sample[figure] for sample in result.samples)
        axes.plot([low, end], [row, row], color="#24292f", linewidth=0.8)
        axes.text(end + max(ends) * 0.02, row, result.show(figure), va="center")
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_yticks(range(len(results)), [SERVERS[result.server] for result in results])
    axes.set(xlim=(0, max(ends) * 1.3), ylim=(4.6, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
