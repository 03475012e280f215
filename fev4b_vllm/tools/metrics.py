"""How good one question's answers are, and how far they can be trusted."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fev4b_vllm.tools.distributions import Distribution, top

BINS = 10

_Z95 = statistics.NormalDist().inv_cdf(0.975)
_MIN_PROBABILITY = 1e-15  # keeps one certain mistake from making the NLL infinite


@dataclass(frozen=True)
class Outcome:
    kind: str
    label: str
    distribution: Distribution | None  # None if the request failed
    held_out: bool

    @property
    def correct(self) -> bool:
        return self.distribution is not None and top(self.distribution) == self.label

    @property
    def probability(self) -> float:
        """Of the top answer. No threshold automates a failed request."""
        return max(self.distribution.values()) if self.distribution else 0.0


def wilson_interval(correct: int, count: int) -> list[float]:
    share, spread = correct / count, _Z95**2 / count
    half = _Z95 * math.sqrt(share * (1 - share) / count + spread / (4 * count))
    return [min(max((share + spread / 2 + side * half) / (1 + spread), 0.0), 1.0) for side in (-1, 1)]


def reliability(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    bins: list[list[Outcome]] = [[] for _ in range(BINS)]
    for outcome in outcomes:
        if outcome.distribution:
            bins[max(math.ceil(outcome.probability * BINS), 1) - 1].append(outcome)
    return [
        {
            "count": len(members),
            "probability": statistics.fmean(outcome.probability for outcome in members),
            "accuracy": statistics.fmean(outcome.correct for outcome in members),
        }
        for members in bins
        if members
    ]


def coverage_curve(outcomes: Sequence[Outcome]) -> list[tuple[float, float, float]]:
    """(threshold, share of rows at or above it, their accuracy), from the highest threshold down."""
    points, correct = {}, 0
    answered = sorted((outcome for outcome in outcomes if outcome.distribution), key=lambda each: -each.probability)
    for count, outcome in enumerate(answered, 1):
        correct += outcome.correct
        points[outcome.probability] = (outcome.probability, count / len(outcomes), correct / count)  # ties go together
    return list(points.values())


def automation(outcomes: Sequence[Outcome], target: float) -> dict[str, Any]:
    """The lowest threshold that reaches the target on one part of the rows, and how it does on the other."""
    choosing = [outcome for outcome in outcomes if not outcome.held_out]
    held_out = [outcome for outcome in outcomes if outcome.held_out]
    threshold = min((point[0] for point in coverage_curve(choosing) if point[2] >= target), default=None)
    automated = [outcome for outcome in held_out if threshold is not None and outcome.probability >= threshold]
    correct = sum(outcome.correct for outcome in automated)
    return {
        "target_accuracy": target,
        "threshold": threshold,
        "chosen_on": len(choosing),
        "reported_on": len(held_out),
        "automated": len(automated) / len(held_out) if held_out else None,
        "accuracy": correct / len(automated) if automated else None,
        "accuracy_interval": wilson_interval(correct, len(automated)) if automated else None,
    }


def summarise(outcomes: Sequence[Outcome], target: float | None) -> dict[str, Any]:
    answered = [(outcome.kind, outcome.label, outcome.distribution) for outcome in outcomes if outcome.distribution]
    correct = sum(outcome.correct for outcome in outcomes)
    bins = reliability(outcomes)
    confusions = Counter((label, top(given)) for _, label, given in answered if top(given) != label)
    return {
        "rows": len(outcomes),
        "failed": len(outcomes) - len(answered),
        "accuracy": correct / len(outcomes),
        "accuracy_interval": wilson_interval(correct, len(outcomes)),
        "brier": _mean([_brier(*each) for each in answered]),
        "nll": _mean([-math.log(max(given[label], _MIN_PROBABILITY)) for _, label, given in answered]),
        "ece": (
            sum(each["count"] * abs(each["accuracy"] - each["probability"]) for each in bins) / len(answered)
            if answered
            else None
        ),
        "mae": _mean([abs(_expected(given) - int(label)) for kind, label, given in answered if kind == "score"]),
        "confusions": [
            {"label": pair[0], "answer": pair[1], "count": count} for pair, count in confusions.most_common()
        ],
        "reliability": bins,
        "automation": None if target is None else automation(outcomes, target),
    }


def _brier(kind: str, label: str, distribution: Distribution) -> float:
    total = sum((p - (option == label)) ** 2 for option, p in distribution.items())
    return total / 2 if kind == "noul" else total  # the usual binary score counts one outcome


def _expected(distribution: Distribution) -> float:
    return sum(int(level) * p for level, p in distribution.items())


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
