"""`eval`: how well does the model answer labelled rows?"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.distributions import Distribution, distributions
from fev4b_vllm.tools.labels import labels_of
from fev4b_vllm.tools.metrics import Outcome, summarise
from fev4b_vllm.tools.reader import Row, checked_request, count_rows, read_rows, request_of
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.table import table
from fev4b_vllm.tools.target import RequestFailed, Target

_LISTED = 5


@dataclass
class Evaluation:
    rows: int
    outcomes: dict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    failures: list[dict[str, Any]] = field(default_factory=list)

    def report(self, target_accuracy: float | None) -> dict[str, Any]:
        questions = {name: summarise(outcomes, target_accuracy) for name, outcomes in self.outcomes.items()}
        return {"rows": self.rows, "failures": self.failures, "questions": questions}


def is_held_out(state: Any) -> bool:
    """By content, so that the split ignores the file's order and repeated states stay on one side."""
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).digest()[0] % 2 == 1


async def evaluate(path: Path, open_target: AbstractAsyncContextManager[Target], concurrency: int) -> Evaluation:
    evaluation = Evaluation(count_rows(path))
    if not sum(len(labels_of(path, row, checked_request(path, row))) for row in read_rows(path)):
        raise InputError(f"{path} has no labels.")

    async with open_target as target:

        async def ask(row: Row) -> dict[str, Distribution] | RequestFailed:
            try:
                return distributions(checked_request(path, row), await target.decide(request_of(row.fields)))
            except RequestFailed as error:
                return error

        def take(row: Row, answers: dict[str, Distribution] | RequestFailed) -> None:
            if isinstance(answers, RequestFailed):
                evaluation.failures.append({"line": row.line, "error": str(answers)})
                answers = {}
            request = checked_request(path, row)
            labels = labels_of(path, row, request)
            for name, question in request.questions.items():
                if name in labels:
                    outcome = Outcome(question.type, labels[name], answers.get(name), is_held_out(request.state))
                    evaluation.outcomes[name].append(outcome)

        await run_in_order(read_rows(path), ask, take, concurrency=concurrency, total=evaluation.rows)
    return evaluation


def render(report: Mapping[str, Any]) -> str:
    questions = report["questions"].items()
    header = ["question", "rows", "failed", "accuracy", "95% interval", "Brier", "NLL", "ECE", "MAE"]
    keys = ["rows", "failed", "accuracy", "accuracy_interval", "brier", "nll", "ece", "mae"]
    parts = [table(header, [[name, *(_shown(each[key]) for key in keys)] for name, each in questions])]

    if automations := [(name, each["automation"]) for name, each in questions if each["automation"]]:
        header = ["question", "threshold", "chosen on", "reported on", "automated", "accuracy", "95% interval"]
        keys = ["threshold", "chosen_on", "reported_on", "automated", "accuracy", "accuracy_interval"]
        parts.append(
            f"Thresholds on the top answer's probability, for an accuracy of {automations[0][1]['target_accuracy']}\n"
            + table(header, [[name, *(_shown(each[key]) for key in keys)] for name, each in automations])
        )
    if confusions := [[name, *pair.values()] for name, each in questions for pair in each["confusions"][:_LISTED]]:
        parts.append("Most frequent confusions\n" + table(["question", "label", "answer", "rows"], confusions))
    if failures := report["failures"]:
        listing = table(["line", "error"], [failure.values() for failure in failures[:_LISTED]])
        parts.append(f"Failed requests, counted as wrong: {len(failures)}\n{listing}")
    return "\n\n".join(parts)


def _shown(value: Any) -> Any:
    return "{:.3f} to {:.3f}".format(*value) if isinstance(value, list) else value
