"""Results: their medians, their file format and their table."""

import json
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Self

import psutil
from rich import box
from rich.markup import escape
from rich.table import Table

from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample

FORMAT = 1
COLUMNS = {
    "per_second": "ops/s",
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "cpu_us": "CPU µs",
    "resident_mib": "MiB",
}


@dataclass
class Result:
    """The repeats of one workload on one transport and server."""

    workload: str
    transport: str
    server: str
    samples: list[Sample] = field(default_factory=list)
    error: str = ""

    def median(self, figure: str) -> float | None:
        values = self._values(figure)
        return median(values) if values else None

    def spread(self, figure: str) -> float | None:
        """Half the range of the repeats, as a fraction of their median."""
        values = self._values(figure)
        if len(values) < 2 or not median(values):
            return None
        return (max(values) - min(values)) / 2 / median(values)

    @property
    def generator_bound(self) -> bool:
        return bool(self.median("generator_bound"))

    def show(self, figure: str, *, spread: bool = False) -> str:
        if (value := self.median(figure)) is None:
            return "failed" if self.error else "-"
        text = number(value)
        if spread and (fraction := self.spread(figure)) is not None:
            text += f" ±{fraction:.0%}"
        return text + ("*" if figure == "per_second" and self.generator_bound else "")

    def _values(self, figure: str) -> list[float]:
        return [] if self.error else [each[figure] for each in self.samples if figure in each]


@dataclass
class Report:
    date: str
    command: str
    hardware: dict[str, str]
    versions: dict[str, str]
    results: list[Result]

    @classmethod
    def begin(cls, command: str, packages: Iterable[str]) -> Self:
        versions = {"python": platform.python_version()}
        for package in packages:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        date = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(date, command, _hardware(), versions, [])

    @classmethod
    def loads(cls, text: str) -> Self:
        data = json.loads(text)
        if (found := data.pop("format", None)) != FORMAT:
            raise BenchError(f"These results have format {found}; this version reads {FORMAT}.")
        return cls(**data | {"results": [Result(**each) for each in data["results"]]})

    def dumps(self) -> str:
        data = {"format": FORMAT, **asdict(self)}
        for result in data["results"]:
            for sample in result["samples"]:
                sample.update({figure: round(value, 4) for figure, value in sample.items()})
        return json.dumps(data, indent=1) + "\n"

    def find(self, workload: str, transport: str, server: str) -> Result:
        """An empty result stands in for one that was not measured."""
        key = (workload, transport, server)
        found = (r for r in self.results if (r.workload, r.transport, r.server) == key)
        return next(found, Result(*key))


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 2}f}"


def table(results: list[Result]) -> Table:
    names = ["workload", "transport"]
    if len({result.server for result in results}) > 1:
        names.append("server")
    notes = ["Medians; ± is half the range of the repeats. CPU is per operation."]
    if any(result.generator_bound for result in results):
        notes.append("* The load generator was the bottleneck: the server can go faster.")
    notes += [f"{r.workload}, {r.transport}, {r.server}: {r.error}" for r in results if r.error]
    caption = escape("\n".join(notes))
    output = Table(*names, box=box.SIMPLE_HEAD, padding=0, caption=caption, caption_justify="left")
    for title in COLUMNS.values():
        output.add_column(title, justify="right", no_wrap=True)
    for result in results:
        figures = (result.show(each, spread=each in ("per_second", "cpu_us")) for each in COLUMNS)
        output.add_row(*(escape(getattr(result, name)) for name in names), *figures)
    return output


def _hardware() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(x for x in lines if x.startswith("model name")).partition(":")[2].strip()
    return {
        "processor": processor,
        "cores": str(os.cpu_count()),
        "memory": f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
    }
