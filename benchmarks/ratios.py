"""The ratio of two results, taken round by round, so that the machine's drift cancels out."""

from collections import defaultdict
from itertools import chain
from math import comb
from statistics import median
from typing import NamedTuple

from mcpwire._bench.results import Result

CONFIDENCE = 0.9


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None


def ratio(top: Result, bottom: Result, figure: str) -> Estimate | None:
    """Results that did not take part in the same rounds give the ratio of their medians."""
    above, below = top.median(figure), bottom.median(figure)
    if above is None or not below:
        return None
    launches = [sample.get("launch") for sample in top.samples]
    if None in launches or launches != [sample.get("launch") for sample in bottom.samples]:
        return Estimate(above / below)
    by_launch = defaultdict(list)
    for launch, one, other in zip(launches, top.samples, bottom.samples, strict=True):
        by_launch[launch].append(one[figure] / other[figure])
    # The rounds of one launch share its luck, so for the interval a launch counts once.
    medians = [median(ratios) for ratios in by_launch.values()]
    return Estimate(median(chain(*by_launch.values())), median_interval(medians))


def median_interval(values: list[float]) -> tuple[float, float] | None:
    """The sign test's interval, which assumes no distribution. Under five values give none."""
    ordered, count = sorted(values), len(values)
    interval, chance_outside = None, 0.0
    for rank in range(count // 2):
        chance_outside += 2 * comb(count, rank) / 2**count
        if chance_outside > 1 - CONFIDENCE:
            break
        interval = ordered[rank], ordered[-1 - rank]
    return interval
