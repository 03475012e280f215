"""`compare`: does a server answer like another, or like a recording?"""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.distributions import distributions, margin, top
from fev4b_vllm.tools.reader import Row, checked_request, count_rows, read_rows, request_of
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.settings import CompareSettings
from fev4b_vllm.tools.table import table
from fev4b_vllm.tools.target import RequestFailed, Target

_LISTED = 10


@dataclass
class Comparison:
    """Each finding begins with its row's line and id. `theirs` is the second server, or the recording."""

    threshold: float
    requests: int = 0
    differences: list[float] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    token_mismatches: list[dict[str, Any]] = field(default_factory=list)
    changed_answers: list[dict[str, Any]] = field(default_factory=list)
    threshold_crossings: list[dict[str, Any]] = field(default_factory=list)
    row_differences: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self, where: dict[str, Any], request: DecisionRequest, ours: Mapping[str, Any], theirs: Mapping[str, Any]
    ) -> None:
        answers = distributions(request, ours), distributions(request, theirs)
        tokens = [(response.get("usage") or {}).get("input_tokens") for response in (ours, theirs)]
        if tokens[0] != tokens[1]:
            self.token_mismatches.append(where | {"ours": tokens[0], "theirs": tokens[1]})
        largest = {}
        for name, question in request.questions.items():
            a, b = answers[0][name], answers[1][name]
            about = where | {"question": name}
            # A noul reports one probability, so it counts once.
            gaps = [abs(a[option] - b[option]) for option in (["true"] if question.type == "noul" else a)]
            self.differences += gaps
            largest[name] = max(gaps)
            if top(a) != top(b):
                margins = {"our_margin": margin(a), "their_margin": margin(b)}
                self.changed_answers.append(about | {"ours": top(a), "theirs": top(b)} | margins)
            self.threshold_crossings += [
                about | {"option": option, "ours": a[option], "theirs": b[option]}
                for option in a
                if (a[option] >= self.threshold) != (b[option] >= self.threshold)
            ]
        self.row_differences.append(where | {"question": top(largest), "difference": max(largest.values())})

    def report(self, settings: CompareSettings) -> dict[str, Any]:
        gaps = np.array(self.differences or [0.0])
        clear = [
            row for row in self.changed_answers if max(row["our_margin"], row["their_margin"]) > settings.max_margin
        ]
        checks = {
            f"{len(self.failures)} requests failed": bool(self.failures),
            f"{len(self.token_mismatches)} token counts differ": self.token_mismatches and not settings.ignore_tokens,
            f"the mean difference is over {settings.max_mean}": gaps.mean() > settings.max_mean,
            f"the largest difference is over {settings.max_difference}": gaps.max() > settings.max_difference,
            f"{len(clear)} answers changed with a margin over {settings.max_margin}": bool(clear),
        }
        violations = [finding for finding, failed in checks.items() if failed]
        measured = {"mean": gaps.mean(), "p99": np.quantile(gaps, 0.99), "max": gaps.max()}
        return {
            "passed": not violations,
            "violations": violations,
            "requests": self.requests,
            "probabilities": len(self.differences),
            "difference": {name: float(value) if self.differences else None for name, value in measured.items()},
            "threshold": self.threshold,
            "failures": self.failures,
            "token_mismatches": self.token_mismatches,
            "changed_answers": self.changed_answers,
            "threshold_crossings": self.threshold_crossings,
            "worst_rows": sorted(
                (row for row in self.row_differences if row["difference"]), key=lambda row: -row["difference"]
            )[:_LISTED],
        }


async def compare(
    path: Path,
    open_ours: AbstractAsyncContextManager[Target],
    open_theirs: AbstractAsyncContextManager[Target] | None,
    settings: CompareSettings,
    concurrency: int,
) -> dict[str, Any]:
    total = count_rows(path)
    for row in read_rows(path):
        request = checked_request(path, row)
        if open_theirs is None:
            try:
                distributions(request, row.fields.get("response", {}))
            except RequestFailed as error:
                raise InputError(f"{path} line {row.line}: {error}. Record a `response`, or use --against.") from None

    comparison = Comparison(settings.threshold, total)
    async with open_theirs or nullcontext() as theirs, open_ours as ours:

        async def replay(row: Row) -> list[Any]:
            calls = [target.decide(request_of(row.fields)) for target in (ours, theirs) if target]
            return [*await asyncio.gather(*calls, return_exceptions=True), row.fields.get("response")][:2]

        def take(row: Row, responses: list[Any]) -> None:
            where = {"line": row.line, "id": row.fields.get("id")}
            try:
                for response in responses:
                    if isinstance(response, BaseException):
                        raise response
                comparison.add(where, checked_request(path, row), *responses)
            except RequestFailed as error:
                comparison.failures.append(where | {"error": str(error)})

        await run_in_order(read_rows(path), replay, take, concurrency=concurrency, total=total)
    return comparison.report(settings)


def render(report: Mapping[str, Any]) -> str:
    sections = {
        "failures": "Failed requests",
        "token_mismatches": "Token-count mismatches",
        "changed_answers": "Changed top answers",
        "threshold_crossings": f"Crossings of {report['threshold']}",
        "worst_rows": "Worst rows",
    }
    counts = [report["requests"], report["probabilities"], *report["difference"].values()]
    parts = [table(["requests", "probabilities", "mean difference", "p99", "max"], [counts])]
    for key, title in sections.items():
        findings = report[key]
        listing = [table(findings[0], [row.values() for row in findings[:_LISTED]])] if findings else []
        parts.append("\n".join([f"{title}: {len(findings)}", *listing]))
    parts.append("PASS" if report["passed"] else "FAIL: " + "; ".join(report["violations"]))
    return "\n\n".join(parts)
