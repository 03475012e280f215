"""Option logits to probabilities, and probabilities to typed answers."""

import math
from collections.abc import Sequence

from fev4b_vllm.api.schema import Answer, Choice, Noul, Question


def softmax(logits: Sequence[float], temperature: float) -> list[float]:
    peak = max(logits)
    weights = [math.exp((logit - peak) / temperature) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def answer(question: Question, probabilities: list[float]) -> Answer:
    if isinstance(question, Noul):
        return {"type": "noul", "noul": probabilities[1]}

    count = len(probabilities)
    best = probabilities.index(max(probabilities))
    if isinstance(question, Choice):
        chance = 1 / count
        return {
            "type": "choice",
            "choice": list(question.criteria)[best],
            "probabilities": dict(zip(question.criteria, probabilities, strict=True)),
            "confidence": _clamp((probabilities[best] - chance) / (1 - chance), 1) if count > 1 else 1.0,
        }

    spread = math.fsum(p * abs(level - best) for level, p in enumerate(probabilities))
    uniform_spread = math.fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return {
        "type": "score",
        "score": _clamp(math.fsum(level * p for level, p in enumerate(probabilities)), count - 1),
        "legend": {str(level): description for level, description in enumerate(question.criteria)},
        "probabilities": {str(level): p for level, p in enumerate(probabilities)},
        "confidence": _clamp(1 - spread / uniform_spread, 1),
    }


def _clamp(value: float, top: int) -> float:
    # Clients refuse a number that rounding has put just outside its range.
    return min(max(value, 0.0), float(top))
