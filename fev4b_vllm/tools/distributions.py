"""Any answer as a probability for each of its question's options."""

import math
from collections.abc import Mapping
from typing import Any

from fev4b_vllm.api.schema import Choice, DecisionRequest, Noul, Question
from fev4b_vllm.errors import RequestFailed

Distribution = dict[str, float]


def option_names(question: Question) -> list[str]:
    if isinstance(question, Noul):
        return ["false", "true"]
    if isinstance(question, Choice):
        return list(question.criteria)
    return [str(level) for level in range(len(question.criteria))]


def distributions(request: DecisionRequest, response: Mapping[str, Any]) -> dict[str, Distribution]:
    return {name: distribution_of(name, question, response) for name, question in request.questions.items()}


def distribution_of(name: str, question: Question, response: Mapping[str, Any]) -> Distribution:
    """Keeps the options in the request's order, so that a tie is broken as the server breaks it."""
    try:
        answer = response["answers"][name]
        if isinstance(question, Noul):
            given = {"false": 1 - answer["noul"], "true": answer["noul"]}
        else:
            given = answer["probabilities"]
        found = {option: float(given[option]) for option in option_names(question)}
    except (LookupError, TypeError, ValueError):
        raise RequestFailed(f"The response has no probabilities for the options of {name!r}") from None
    if len(given) > len(found):
        raise RequestFailed(f"The response has more options than {name!r}")
    # Other servers round, so the sum gets some room. NaN fails both tests.
    if not (all(0 <= p <= 1 for p in found.values()) and abs(math.fsum(found.values()) - 1) <= 0.05):
        raise RequestFailed(f"The probabilities of {name!r} are not a distribution")
    return found


def top(distribution: Distribution) -> str:
    return max(distribution, key=distribution.__getitem__)


def margin(distribution: Distribution) -> float:
    first, second, *_ = sorted([*distribution.values(), 0.0], reverse=True)
    return first - second
