"""Finds the copies of each message. A copy gets the same answer, so it is no new evidence about the model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fev4b_vllm.tools.evaluation.cases import Case
from fev4b_vllm.tools.evaluation.states import exact_hash


@dataclass(frozen=True)
class Distinct:
    """One question's rows."""

    cases: list[Case]  # one for each message
    repeats: int  # the rows beyond those
    conflicts: int  # messages whose copies have different labels


def distinct_by_question(cases: Sequence[Case], questions_of: Callable[[Case], Iterable[str]]) -> dict[str, Distinct]:
    copies: dict[str, dict[Any, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for name in questions_of(case):
            # Rows may give one id different wordings or models, and then each is a trial of its own.
            asked = hash(case.request.questions[name].model_dump_json()), case.request.model
            copies[name][case.message_hash, asked].append(case)
    return {
        name: Distinct(
            cases=[_drawn(group, name) for group in groups.values()],
            repeats=sum(len(group) - 1 for group in groups.values()),
            conflicts=sum(len({case.labels.get(name) for case in group}) > 1 for group in groups.values()),
        )
        for name, groups in copies.items()
    }


def _drawn(copies: list[Case], question: str) -> Case:
    """Picks a copy pseudo-randomly, whatever the file's order. Taking the majority label would hide label noise."""
    if len(copies) == 1:
        return copies[0]
    ordered = sorted(copies, key=lambda case: (exact_hash(case.request.state), case.labels.get(question, "")))
    return ordered[(copies[0].message_hash >> 1) % len(copies)]  # the lowest bit decides `held_out`
