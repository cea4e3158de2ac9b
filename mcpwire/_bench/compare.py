"""Sets a run beside a saved one, and says what got worse."""

from collections.abc import Collection, Iterator
from statistics import median
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from mcpwire._bench.link import BenchError
from mcpwire._bench.results import COLUMNS, PART, Report, Result, new_table, number, printable

# Of all pairs of a saved and a new repeat, the share that must agree with the medians. Short of
# all, so that from five repeats on, one stray turn cannot hide a change.
AGREEMENT = 0.8
WORSE, NOISY, MISSING, FAILED = "worse", "noisy", "missing", "failed"
# A difference in these is worth a warning. In any other setting it makes figures incomparable.
_LOOSE = {"seconds": "another --seconds", "arguments": "other arguments"}


class Change(NamedTuple):
    workload: str
    transport: str
    verdict: str
    figure: str = ""
    saved: float = 0
    now: float = 0

    @property
    def fails(self) -> bool:
        return self.verdict in (WORSE, MISSING, FAILED)

    @property
    def size(self) -> str:
        return f"{self.now / self.saved - 1:+.0%}"


def differences(saved: Report, new: Report, workload: str) -> list[str]:
    """What may shift figures without a change to the server. Raises if none could be compared."""
    measured = list(dict.fromkeys(row.workload for row in saved.results if row.server == "target"))
    if workload not in measured:
        theirs = measured[0] if measured else "nothing with `mcpwire bench`"
        raise BenchError(f"The saved run measured {theirs}, and this one measures {workload}.")
    if saved.load and _firm(saved) != _firm(new):
        raise BenchError(f"The saved run had {_firm(saved)}, and this one has {_firm(new)}.")
    found = [
        f"The saved run had {what}."
        for key, what in _LOOSE.items()
        if saved.load and saved.load.get(key) != new.load.get(key)
    ]
    if not saved.load:
        found.append("The saved run does not say its --in-flight or --rate. Give the same.")
    then, now = _machine(saved), _machine(new)
    if unlike := [f"{k} {then.get(k)}, now {now[k]}" for k in now if then.get(k) != now[k]]:
        found.append(f"The saved run is from another machine or Python: {'; '.join(unlike)}.")
    return found


def _firm(report: Report) -> str:
    return "; ".join(f"{k} {v}" for k, v in sorted(report.load.items()) if k not in _LOOSE)


def _machine(report: Report) -> dict[str, str]:
    return report.hardware | {"Python": report.versions.get("python", "").rpartition(".")[0]}


def changes(saved: Report, new: Report, threshold: float, excused: Collection[str]) -> list[Change]:
    """`excused` has the transports whose absence from the new run is no fault of the server's."""
    found: list[Change] = []
    for row in new.results:
        old = saved.find(row.workload, row.transport, row.server)
        if row.error:
            found.append(Change(row.workload, row.transport, FAILED))
        elif compared := list(_figures(old, row, threshold, is_paced="rate" in new.load)):
            found += compared
        else:
            found.append(Change(row.workload, row.transport, "not compared"))
    present = {(row.workload, row.transport) for row in new.results}
    for old in saved.results:
        is_gone = (old.workload, old.transport) not in present and not old.error
        if is_gone and old.transport not in excused:
            found.append(Change(old.workload, old.transport, MISSING))
    return found


def _figures(old: Result, new: Result, threshold: float, *, is_paced: bool) -> Iterator[Change]:
    # A set rate fixes the throughput, and a part's only follows that of its mix.
    speed = "p50_ms" if is_paced or new.workload.startswith(PART) else "per_second"
    for figure in (speed, "cpu_us"):
        before, after = old.values(figure), new.values(figure)
        if before and after and median(before) > 0:
            verdict = _verdict(before, after, threshold, more_is_worse=figure != "per_second")
            yield Change(
                new.workload, new.transport, verdict, figure, median(before), median(after)
            )


def _verdict(
    before: list[float], after: list[float], threshold: float, *, more_is_worse: bool
) -> str:
    change = median(after) / median(before) - 1
    if abs(change) <= threshold:
        return "ok"
    agreeing = sum((new - old) * change > 0 for old in before for new in after)
    if agreeing < AGREEMENT * len(before) * len(after):
        return NOISY
    return WORSE if (change > 0) == more_is_worse else "better"


def table(found: list[Change], saved: Report, threshold: float) -> Table:
    notes = [f"Against the run of {saved.date[:10]}; threshold {threshold * 100:g}%."]
    if any(change.verdict == NOISY for change in found):
        notes.append("noisy: past it, but the repeats overlap. Raise --repeats or --seconds.")
    names, figures = ["workload", "transport", "figure"], ["saved", "now", "change", "verdict"]
    output = new_table(names, figures, notes)
    for each in found:
        values = [number(each.saved), number(each.now), each.size] if each.figure else ["-"] * 3
        row = [each.workload, each.transport, COLUMNS.get(each.figure, "-"), *values, each.verdict]
        output.add_row(
            *(Text(printable(cell)) for cell in row), style="red" if each.fails else None
        )
    return output
