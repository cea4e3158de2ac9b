"""Reads a server's CPU time and memory from outside, and turns a timed stretch into figures."""

import gc
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

Sample = dict[str, float]
MIB = 1 << 20


class Meter:
    """Covers the given processes and the descendants that they have now."""

    def __init__(self, *pids: int) -> None:
        roots = [psutil.Process(pid) for pid in pids]
        self.processes = [each for root in roots for each in (root, *root.children(recursive=True))]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes:
            with suppress(OSError, psutil.NoSuchProcess):
                if sys.platform == "linux":
                    # clock_getcpuclockid(3): nanoseconds, where psutil has ticks of 10 ms.
                    total += time.clock_gettime(~process.pid << 3 | 2)
                else:
                    total += sum(process.cpu_times()[:2])
        return total

    def resident_mib(self) -> float:
        total = 0
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / MIB


@contextmanager
def measuring(meter: Meter, latencies: Sequence[float]) -> Iterator[Sample]:
    """Fills the sample on exit. The block appends one latency, in seconds, per operation."""
    sample: Sample = {}
    gc.disable()  # a pause here would be booked as the server's latency
    try:
        server, own, wall = meter.cpu_seconds(), time.process_time(), time.perf_counter()
        yield sample
        wall = time.perf_counter() - wall
        server, own = meter.cpu_seconds() - server, time.process_time() - own
    finally:
        gc.enable()
    if not (count := len(latencies)):
        sample |= {"operations": 0, "per_second": 0}
        return
    sample |= {"operations": count, "per_second": count / wall, **percentiles(latencies)}
    sample["generator_cpu_us"] = own / count * 1e6
    # It had no time to spare, or it needed more of each round trip than the server did.
    bound = own > 0.9 * wall or (bool(meter.processes) and own > server)
    sample.setdefault("generator_bound", float(bound))
    if meter.processes:
        sample |= {"cpu_us": server / count * 1e6, "resident_mib": meter.resident_mib()}


def discounted(sample: Sample, idle_seconds: float) -> Sample:
    """A lost reply or notice is an error. The wait for it must not also sink the throughput."""
    if idle_seconds and (count := sample["operations"]):
        sample["per_second"] = count / (count / sample["per_second"] - idle_seconds)
    return sample


def percentiles(latencies: Sequence[float]) -> Sample:
    ordered = sorted(latencies)
    return {f"p{rank}_ms": ordered[len(ordered) * rank // 100] * 1e3 for rank in (50, 95, 99)}
