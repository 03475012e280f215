"""Fits one temperature for all questions, as the server has only one, and tests it on held-out rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fev4b_vllm.api.answers import softmax
from fev4b_vllm.tools.evaluation.metrics import MIN_PROBABILITY, Outcome

LOWEST, HIGHEST = 0.01, 100.0
FLATTEST = 10.0  # the highest to recommend; more would flatten the answers to the server's other questions
FEWEST_TO_TEST = 30  # answers; a few that happen to be right would favour any sharper temperature
_ONE_SIDED_Z = statistics.NormalDist().inv_cdf(0.95)
_HALVINGS = 40

_Group = tuple[NDArray[np.float64], NDArray[np.float64]]  # the logits of each row's options, and of its label


def fit_temperature(outcomes: Sequence[Outcome]) -> float | None:
    """The temperature with the lowest NLL, up to HIGHEST. None if it is below LOWEST, as when no answer is wrong."""
    groups = _by_option_count(outcomes)
    # The NLL is convex in 1/T, so its slope crosses zero once.
    low, high = LOWEST, HIGHEST
    if _slope(groups, low) <= 0:
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if _slope(groups, middle) > 0 else (low, middle)
    return middle


def with_temperature(outcomes: Sequence[Outcome], temperature: float) -> list[Outcome]:
    def scaled(outcome: Outcome) -> Outcome:
        probabilities = softmax(_logits(outcome), temperature)
        return replace(outcome, distribution=dict(zip(outcome.distribution, probabilities, strict=True)))

    return [scaled(outcome) if outcome.is_complete else outcome for outcome in outcomes]


def gains_beyond_chance(outcomes: Sequence[Outcome], scaled: Sequence[Outcome]) -> bool:
    """Whether the NLL falls, by a one-sided paired test at 95%."""
    if len(outcomes) < FEWEST_TO_TEST:
        return False
    gains = [before.loss - after.loss for before, after in zip(outcomes, scaled, strict=True)]
    return statistics.fmean(gains) > _ONE_SIDED_Z * float(np.std(gains, ddof=1)) / math.sqrt(len(gains))


def _logits(outcome: Outcome) -> list[float]:
    return [math.log(max(probability, MIN_PROBABILITY)) for probability in outcome.distribution.values()]


def _by_option_count(outcomes: Sequence[Outcome]) -> list[_Group]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[len(outcome.distribution)].append(outcome)
    return [
        (np.array(list(map(_logits, members))), np.array([-outcome.loss for outcome in members]))
        for members in groups.values()
    ]


def _slope(groups: Sequence[_Group], temperature: float) -> float:
    """The NLL's derivative by 1/T: the expected logit minus the label's. Positive means overconfident answers."""
    slope = 0.0
    for logits, of_label in groups:
        weights = np.exp((logits - logits.max(axis=1, keepdims=True)) / temperature)
        slope += float(((weights * (logits - of_label[:, None])).sum(axis=1) / weights.sum(axis=1)).sum())
    return slope
