"""A cut on `noul` itself, at or above which a row is flagged. It suits a rare class, such as fraud."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fev4b_vllm.tools.evaluation.guarantee import Point
from fev4b_vllm.tools.evaluation.metrics import Outcome, wilson_interval
from fev4b_vllm.tools.evaluation.thresholds import curve


def precision_curve(outcomes: Sequence[Outcome]) -> list[Point]:
    """The precision at each cut, from the highest cut down."""
    if not any(map(_is_true, outcomes)):
        return []
    return curve((outcome.distribution["true"], _is_true(outcome)) for outcome in outcomes if outcome.distribution)


def recall_curve(outcomes: Sequence[Outcome]) -> list[Point]:
    """The recall at each cut, from the lowest cut up. A true row whose request failed counts as missed."""
    true = list(filter(_is_true, outcomes))
    return [replace(point, rows=len(true)) for point in reversed(precision_curve(true))]


def at_cut(outcomes: Sequence[Outcome], cut: float | None) -> dict[str, Any]:
    answered = [outcome for outcome in outcomes if outcome.distribution]
    flagged = [outcome for outcome in answered if cut is not None and outcome.distribution["true"] >= cut]
    true, found = sum(map(_is_true, outcomes)), sum(map(_is_true, flagged))
    baseline = true / len(outcomes)  # the precision of flagging rows at random
    precision_interval = wilson_interval(found, len(flagged)) if flagged else None
    return {
        "threshold": cut,
        "reported_on": len(outcomes),
        "failed": true - sum(map(_is_true, answered)),  # of the true rows
        "flagged": len(flagged) / len(outcomes),
        "recall": found / true if true else None,
        "recall_interval": wilson_interval(found, true) if true else None,
        "precision": found / len(flagged) if flagged else None,
        "precision_interval": precision_interval,
        "baseline": baseline,
        "beats_baseline": precision_interval is not None and precision_interval[0] > baseline,
    }


def _is_true(outcome: Outcome) -> bool:
    return outcome.label == "true"
