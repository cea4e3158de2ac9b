"""Results: their medians, their file format and their table."""

import json
import os
import platform
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, Self

import psutil
from pydantic import TypeAdapter, ValidationError
from rich import box
from rich.table import Table
from rich.text import Text

from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample

FORMAT = 2
READABLE_FORMATS = (1, 2)
# A message that quotes an id or a time would otherwise be a new reason at every failure.
MAX_REASONS, OTHER_REASONS = 20, "(other reasons)"
SHOWN_REASONS = 3
PART = "mix: "
"""Starts the workload of a row that has one request's part of a mix."""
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
    """Why there are no figures."""
    attempts: int = 0
    """Operations tried, with the warm-up's. Counted only where a failure does not end the run."""
    failures: dict[str, int] = field(default_factory=dict)
    """How many of those failed, by reason."""

    def count_failure(self, reason: str, times: int = 1) -> None:
        if reason not in self.failures and len(self.failures) >= MAX_REASONS:
            reason = OTHER_REASONS
        self.failures[reason] = self.failures.get(reason, 0) + times

    @property
    def error_rate(self) -> float:
        return sum(self.failures.values()) / self.attempts if self.attempts else 0

    def reasons(self) -> str:
        """The commonest failures, with how often each came."""
        counts = Counter(self.failures).most_common()
        shown = [f"{times:,} x {reason}" for reason, times in counts[:SHOWN_REASONS]]
        if rest := sum(times for _, times in counts[SHOWN_REASONS:]):
            shown.append(f"{rest:,} more")
        return "; ".join(shown)

    def median(self, figure: str) -> float | None:
        values = self.values(figure)
        return median(values) if values else None

    def spread(self, figure: str) -> float | None:
        """Half the range of the repeats, as a fraction of their median."""
        values = self.values(figure)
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

    def values(self, figure: str) -> list[float]:
        return [] if self.error else [each[figure] for each in self.samples if figure in each]


@dataclass
class Report:
    date: str
    command: str
    hardware: dict[str, str]
    versions: dict[str, str]
    results: list[Result]
    load: dict[str, str] = field(default_factory=dict)
    """The settings that two runs must share to be compared. Format 1 has none."""

    @classmethod
    def begin(cls, command: str, packages: Iterable[str]) -> Self:
        versions = {"python": platform.python_version()}
        for package in packages:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        date = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(date, command, _hardware(), versions, [])

    @classmethod
    def loads(cls, text: str | bytes) -> Self:
        try:
            data = json.loads(text)
            if (found := data.get("format")) not in READABLE_FORMATS:
                raise BenchError(
                    f"These results have format {found}; this version reads 1 to {FORMAT}."
                )
            results = [_unpacked(each) for each in data["results"]]
            return TypeAdapter(cls).validate_python(data | {"results": results})
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except json.JSONDecodeError as error:
            problem = f"it is not JSON ({error})"
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = "it has no list of results with their samples"
        raise BenchError(f"This is not a saved run: {problem}.")

    def dumps(self, *, packed: bool = True) -> str:
        """A line for each result. Packed, it names its figures once and its samples are rows."""
        head = {"format": FORMAT, **asdict(self)}
        results = [_stored(each, packed) for each in head.pop("results")]
        lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in results)
        return f'{json.dumps(head)[:-1]}, "results": [\n{lines}\n]}}\n'

    def find(self, workload: str, transport: str, server: str) -> Result:
        """An empty result stands in for one that was not measured."""
        key = (workload, transport, server)
        found = (r for r in self.results if (r.workload, r.transport, r.server) == key)
        return next(found, Result(*key))


def _stored(result: dict[str, Any], packed: bool) -> dict[str, Any]:
    samples = [{name: _rounded(each[name]) for name in each} for each in result["samples"]]
    if not packed:
        return result | {"samples": samples}
    figures = list(dict.fromkeys(name for sample in samples for name in sample))
    rows = [[sample.get(name) for name in figures] for sample in samples]
    used = {key: value for key, value in result.items() if value not in ("", 0, {})}
    names = {key: result[key] for key in ("workload", "transport", "server")}
    return names | {"figures": figures} | used | {"samples": rows}


def _unpacked(result: dict[str, Any]) -> dict[str, Any]:
    if "figures" not in result:
        return result
    rows = (zip(result["figures"], row, strict=True) for row in result["samples"])
    samples = [{name: value for name, value in row if value is not None} for row in rows]
    return result | {"samples": samples}


def _rounded(value: float) -> float:
    """Four significant digits, but every digit before the point, so that counts stay exact."""
    short = float(round(value) if abs(value) >= 1000 else f"{value:.4g}")
    return int(short) if short.is_integer() else short


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 2}f}"


def percent(fraction: float) -> str:
    """One failure in a million does not show as none."""
    return f"{fraction * 100:.3g}%" if fraction >= 1e-4 or not fraction else "<0.01%"


def printable(text: str) -> str:
    """A server's or a file's words on one line, with nothing that could drive a terminal."""
    line = " ".join(text.split())
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def new_table(names: Iterable[str], figures: Iterable[str], notes: Iterable[str]) -> Table:
    caption = Text("\n".join(map(printable, notes)), style="table.caption")
    output = Table(box=box.SIMPLE_HEAD, padding=0, caption=caption, caption_justify="left")
    for name in names:
        output.add_column(name, overflow="fold")
    for title in figures:
        output.add_column(title, justify="right", no_wrap=True)
    return output


def table(results: list[Result]) -> Table:
    names = ["workload", "transport"]
    if len({result.server for result in results}) > 1:
        names.append("server")
    notes = ["Medians; ± is half the range of the repeats. CPU is per operation."]
    if any(result.generator_bound for result in results):
        notes.append("* The load generator was the bottleneck: the server can go faster.")
    # Where failures are counted, the command lists them under the table.
    counted = any(result.attempts for result in results)
    if not counted:
        notes += [f"{r.workload}, {r.transport}, {r.server}: {r.error}" for r in results if r.error]
    output = new_table(names, [*COLUMNS.values(), *["errors"] * counted], notes)
    for result in results:
        figures = [result.show(each, spread=each in ("per_second", "cpu_us")) for each in COLUMNS]
        if counted:
            figures.append(percent(result.error_rate) if result.attempts else "-")
        output.add_row(*(Text(printable(getattr(result, name))) for name in names), *figures)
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
