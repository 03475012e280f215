"""How good one question's answers are, and how far they can be trusted."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fev4b_vllm.tools.distributions import Distribution, top

BINS = 10
MIN_PROBABILITY = 1e-15  # keeps one certain mistake from making the NLL infinite

_Z95 = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Outcome:
    kind: str
    label: str
    distribution: Distribution  # empty if the request failed
    held_out: bool
    has_all_options: bool = True  # a table may give only the top one

    @property
    def is_complete(self) -> bool:
        return self.has_all_options and bool(self.distribution)

    @cached_property
    def answer(self) -> str | None:
        return top(self.distribution) if self.distribution else None

    @property
    def correct(self) -> bool:
        return self.answer == self.label

    @property
    def probability(self) -> float:
        """The top answer's probability, or 0 for a failed request."""
        return 0.0 if self.answer is None else self.distribution[self.answer]

    @property
    def loss(self) -> float:
        return -math.log(max(self.distribution[self.label], MIN_PROBABILITY))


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


def nll(outcomes: Sequence[Outcome]) -> float | None:
    return _mean([each.loss for each in outcomes if each.is_complete])


def ece(outcomes: Sequence[Outcome]) -> float | None:
    bins = reliability(outcomes)
    gaps = sum(each["count"] * abs(each["accuracy"] - each["probability"]) for each in bins)
    return gaps / sum(each["count"] for each in bins) if bins else None


def by_class(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    labelled = Counter(outcome.label for outcome in outcomes)
    answered = Counter(outcome.answer for outcome in outcomes if outcome.answer is not None)
    right = Counter(outcome.label for outcome in outcomes if outcome.correct)
    return [
        {
            "class": name,
            "labelled": labelled[name],
            "answered": answered[name],
            "precision": right[name] / answered[name] if answered[name] else None,
            "recall": right[name] / labelled[name] if labelled[name] else None,
        }
        for name in in_class_order(labelled | answered)
    ]


def in_class_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else math.inf, name))


def accuracy(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The accuracy and its baseline, which is the accuracy of always answering these rows' most common label."""
    if not outcomes:
        return dict.fromkeys(("accuracy", "accuracy_interval", "baseline", "majority_class", "beats_baseline"))
    labels = Counter(outcome.label for outcome in outcomes)
    majority = max(in_class_order(labels), key=labels.__getitem__)
    correct = [outcome.correct for outcome in outcomes]
    gain = paired([outcome.label == majority for outcome in outcomes], correct)
    return {
        "accuracy": sum(correct) / len(outcomes),
        "accuracy_interval": wilson_interval(sum(correct), len(outcomes)),
        "baseline": labels[majority] / len(outcomes),
        "majority_class": majority,
        "beats_baseline": gain["interval"][0] > 0,
    }


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    complete = [outcome for outcome in outcomes if outcome.is_complete]
    confusions = Counter((each.label, each.answer) for each in outcomes if each.distribution and not each.correct)
    return {
        "rows": len(outcomes),
        "failed": sum(not outcome.distribution for outcome in outcomes),
        **accuracy(outcomes),
        "brier": _mean(list(map(_brier, complete))),
        "nll": nll(outcomes),
        "ece": ece(outcomes),
        "mae": _mean(
            [abs(_expected(each.distribution) - int(each.label)) for each in complete if each.kind == "score"]
        ),
        "classes": by_class(outcomes),
        "confusions": [
            {"label": pair[0], "answer": pair[1], "count": count} for pair, count in confusions.most_common()
        ],
        "reliability": reliability(outcomes),
    }


def paired(first: Sequence[bool], second: Sequence[bool]) -> dict[str, Any]:
    """The second's accuracy minus the first's, on the same rows, with Bonett and Price's 95% interval."""
    pairs, count = Counter(zip(first, second, strict=True)), len(first)
    lost, won = pairs[True, False], pairs[False, True]
    # Adding one row to each count keeps the interval's coverage when few rows differ.
    worse, better = (lost + 1) / (count + 2), (won + 1) / (count + 2)
    half = _Z95 * math.sqrt((worse + better - (better - worse) ** 2) / (count + 2))
    return {
        "rows": count,
        "only_first_right": lost,
        "only_second_right": won,
        "difference": (won - lost) / count,
        "interval": [max(better - worse - half, -1.0), min(better - worse + half, 1.0)],
    }


def _brier(outcome: Outcome) -> float:
    total = sum((p - (option == outcome.label)) ** 2 for option, p in outcome.distribution.items())
    return total / 2 if outcome.kind == "noul" else total  # the usual binary score counts one outcome


def _expected(distribution: Distribution) -> float:
    return sum(int(level) * p for level, p in distribution.items())


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
