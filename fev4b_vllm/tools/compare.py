"""`compare`: does a server answer like another, or like a recording?"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import RequestFailed
from fev4b_vllm.tools.distributions import Distribution, distributions, margin, option_names, top
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.recording import Recording
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.settings import CompareSettings
from fev4b_vllm.tools.source import Source
from fev4b_vllm.tools.table import table
from fev4b_vllm.tools.target import OpenTargets, Response, Target

_LISTED = 10


@dataclass(frozen=True)
class Side:
    """One side's answer to a request."""

    distributions: Mapping[str, Distribution]
    tokens: int | None


@dataclass(frozen=True)
class Replay:
    where: dict[str, Any]
    request: DecisionRequest
    recorded: Side | None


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

    def add(self, where: dict[str, Any], request: DecisionRequest, ours: Side, theirs: Side) -> None:
        if ours.tokens != theirs.tokens:
            self.token_mismatches.append(where | {"ours": ours.tokens, "theirs": theirs.tokens})
        largest = {}
        for name, question in request.questions.items():
            a, b = ours.distributions[name], theirs.distributions[name]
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
    source: Source, open_ours: OpenTargets, open_theirs: OpenTargets | None, settings: CompareSettings, concurrency: int
) -> dict[str, Any]:
    recording = None if open_theirs else Recording(source)
    replays = [_replay_of(source, row, recording) for row in source.rows()]
    recorded_model = recording and recording.model
    asked = [replay.request.model for replay in replays]
    async with open_theirs(asked) if open_theirs else nullcontext(()) as theirs, open_ours(asked) as ours:
        targets = [*ours, *theirs]
        comparison = await replay_all(replays, targets, settings.threshold, concurrency)
        for target in targets:
            await target.confirm()
    models = {"ours": str(ours[0].identity), "theirs": str(theirs[0].identity) if theirs else recorded_model}
    return {"models": models, **comparison.report(settings)}


async def replay_all(
    replays: Sequence[Replay], targets: Sequence[Target], threshold: float, concurrency: int
) -> Comparison:
    """Compares the first target with the second, or else with what each replay has recorded."""
    comparison = Comparison(threshold, len(replays))

    async def ask(replay: Replay) -> tuple[Replay, list[Side | BaseException]]:
        calls = (_side_from(target, replay.request) for target in targets)
        return replay, await asyncio.gather(*calls, return_exceptions=True)

    async def take(result: tuple[Replay, list[Side | BaseException]]) -> None:
        replay, outcomes = result
        sides = [each for each in (*outcomes, replay.recorded) if isinstance(each, Side)]
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        if fatal := next((error for error in errors if not isinstance(error, RequestFailed)), None):
            raise fatal
        if errors:
            comparison.failures.append(replay.where | {"error": str(errors[0])})
        else:
            comparison.add(replay.where, replay.request, *sides)

    await run_in_order(replays, ask, take, concurrency=concurrency, total=len(replays))
    return comparison


def _replay_of(source: Source, row: Row, recording: Recording | None) -> Replay:
    row = recording.restored(row) if recording else row
    where = {"line": row.line, "id": row.fields.get("id")}
    request = source.checked_request(row)
    if recording is None:
        return Replay(where, request, None)
    try:
        recorded = recording.distributions(row, request)
    except RequestFailed as error:
        raise source.file.fault(row, f"{error}. Record a `response`, or use --against.") from None
    if any(len(recorded[name]) < len(option_names(question)) for name, question in request.questions.items()):
        raise source.file.fault(row, "It has only the top option's probability. Run batch with --probabilities.")
    return Replay(where, request, Side(recorded, recording.tokens(row)))


async def _side_from(target: Target, request: DecisionRequest) -> Side:
    return side_of(request, await target.decide(request))


def side_of(request: DecisionRequest, response: Response) -> Side:
    return Side(distributions(request, response), (response.get("usage") or {}).get("input_tokens"))


def render(report: Mapping[str, Any]) -> str:
    sections = {
        "failures": "Failed requests",
        "token_mismatches": "Token-count mismatches",
        "changed_answers": "Changed top answers",
        "threshold_crossings": f"Crossings of {report['threshold']}",
        "worst_rows": "Worst rows",
    }
    counts = [report["requests"], report["probabilities"], *report["difference"].values()]
    parts = [
        table(["side", "model"], report["models"].items()),
        table(["requests", "probabilities", "mean difference", "p99", "max"], [counts]),
    ]
    for key, title in sections.items():
        findings = report[key]
        listing = [table(findings[0], [row.values() for row in findings[:_LISTED]])] if findings else []
        parts.append("\n".join([f"{title}: {len(findings)}", *listing]))
    parts.append("PASS" if report["passed"] else "FAIL: " + "; ".join(report["violations"]))
    return "\n\n".join(parts)
