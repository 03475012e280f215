"""Chooses a threshold whose target holds on new rows, and not only on the rows at hand.

The lowest threshold that reaches a target on a sample misses it on new rows about half the time. So each threshold must
pass an exact binomial test. They are tested in a fixed sequence, from several starting points.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Decimal
from itertools import count
from typing import Literal

import numpy as np

from fev4b_vllm.tools.evaluation.metrics import wilson_interval

CONFIDENCE = 0.95
_RISK = 1 - CONFIDENCE
_THIN = 3  # a result is thin if it has fewer than this many times the fewest rows that can pass
_Z_OF_A_START = 2.33  # z for 1%, since each starting point gets about a fifth of the 5% risk


@dataclass(frozen=True)
class Point:
    """The rows that a target counts at one threshold, and how many of them are right."""

    threshold: float
    rows: int
    correct: int

    @property
    def rate(self) -> float:
        return self.correct / self.rows


@dataclass(frozen=True)
class Finding:
    verdict: Literal["reached", "too few rows", "unreachable", "missed with repeats"]
    threshold: float | None = None  # the threshold that reaches the target
    best: float | None = None  # if none does, the threshold with the highest rate that the rows support
    rows_needed: int | None = None
    is_thin: bool = False  # the threshold rests on so few rows that it is often a lucky one


def find_threshold(points: Sequence[Point], target: float, rows: int, with_repeats: Sequence[Point] = ()) -> Finding:
    """`points` go from the safest threshold to the most useful one. They come from `rows` distinct messages.

    The test counts each message once. A frequent message with a wrong answer could still spoil real traffic, so the
    points `with_repeats` must meet the target too.
    """
    if not points:
        return Finding("too few rows")
    if passing := list(_passing(points, target)):
        spoilt = {point.threshold for point in with_repeats if point.rate < target}
        if chosen := next((point for point in reversed(passing) if point.threshold not in spoilt), None):
            is_thin = chosen.rows < _THIN * _fewest(target)
            return Finding("reached", _shortened(chosen, with_repeats or points), is_thin=is_thin)
        return Finding("missed with repeats", best=_shortened(passing[-1], with_repeats))

    # Rank by the interval's lower end, so that a few lucky rows at the top don't look like the best threshold.
    best = max(points, key=lambda point: wilson_interval(point.correct, point.rows)[0])
    reaching = [point for point in points if point.rate >= target]
    has_a_long_run = any(point.rows >= _fewest(target) for point in reaching)
    if not has_a_long_run and wilson_interval(best.correct, best.rows)[1] < target:
        return Finding("unreachable", best=_shortened(best, points))
    growth = min(_rows_to_tell(point, target) / point.rows for point in (best, *reaching))
    return Finding("too few rows", best=_shortened(best, points), rows_needed=_rounded_up(rows * max(growth, 1.2)))


def _passing(points: Sequence[Point], target: float) -> Iterator[Point]:
    """Yields the points that pass. Each start adds an equal share of alpha (`risk`), which carries on until a failure.

    So the chance that any threshold passes without reaching the target is at most the total alpha.
    """
    starts = _starts(points[-1].rows, target)
    share, risk = _RISK / len(starts), 0.0
    for point in points:
        while starts and starts[0] <= point.rows:
            del starts[0]
            risk += share
        if risk and _exceeds(point, target, risk):
            yield point
        else:
            risk = 0.0


def _starts(rows: int, target: float) -> list[int]:
    """The row counts at which testing starts: from the fewest that can pass, roughly doubling, up to all rows."""
    shares = next(shares for shares in count(1) if _fewest(target, shares + 1) * 2**shares > rows)
    return [round(start) for start in np.geomspace(_fewest(target, shares), rows, shares)]


def _fewest(target: float, shares: int = 1) -> int:
    return math.ceil(math.log(_RISK / shares) / math.log(target))


def _exceeds(point: Point, target: float, risk: float) -> bool:
    """Whether a true rate of just `target` would give so many right rows with a chance of at most `risk`."""
    if point.rate <= target:
        return False
    right, wrong = point.correct, point.rows - point.correct
    log_ways = math.lgamma(point.rows + 1) - math.lgamma(right + 1) - math.lgamma(wrong + 1)
    term, chance = math.exp(log_ways + right * math.log(target) + wrong * math.log1p(-target)), 0.0
    while term > 1e-15:  # the terms only shrink from here
        chance += term
        term *= wrong / (right + 1) * target / (1 - target)
        right, wrong = right + 1, wrong - 1
    return chance <= risk


def _shortened(point: Point, points: Sequence[Point]) -> float:
    """The point's threshold, rounded down to four digits, or to as many as it takes to exclude the next row."""
    below = max((each.threshold for each in points if each.threshold < point.threshold), default=-1.0)
    exact = Decimal(repr(point.threshold))
    leading_zeros = -min(exact, 1 - exact).adjusted() - 1  # near 0 and near 1, answers crowd
    for digits in range(leading_zeros + 4, leading_zeros + 10):
        if (rounded := float(exact.quantize(Decimal(10) ** -digits, ROUND_DOWN))) > below:
            return rounded
    return point.threshold


def _rows_to_tell(point: Point, target: float) -> float:
    """The rows that it takes to tell this rate from the target. The gap has a floor, to keep that number finite."""
    gap = max(abs(point.rate - target), (1 - target) / 10)
    return max(target * (1 - target) * (_Z_OF_A_START / gap) ** 2, _fewest(target))


def _rounded_up(estimate: float) -> int:
    step = max(10 ** (len(str(int(estimate))) - 2), 1)
    return int(math.ceil(estimate / step) * step)
