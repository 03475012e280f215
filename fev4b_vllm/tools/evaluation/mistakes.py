"""Saves the wrong answers, most confident first, because wrong labels are usually among those."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fev4b_vllm.tools import spreadsheet
from fev4b_vllm.tools.batch.output import free_name
from fev4b_vllm.tools.evaluation.run import Evaluation
from fev4b_vllm.tools.reading.json_rows import dumps
from fev4b_vllm.tools.reading.own_output import JSON_COLUMNS, json_columns

_FINDINGS = ("line", "question", "label", "answer", "probability", "failure")  # `own_output` detects these columns


def save_mistakes(path: Path, evaluation: Evaluation, has_structured_states: bool) -> None:
    columns = list(dict.fromkeys(name for case in evaluation.runs[0].cases for name in case.row.fields))
    findings = list(_FINDINGS)
    if len(runs := evaluation.runs) > 1:
        findings.append("answering_model" if runs[0].asked is runs[1].asked else "questions_file")
    names = {finding: free_name(finding, columns) for finding in findings}
    mistakes = sorted(_mistakes(evaluation), key=lambda mistake: -(mistake[0]["probability"] or 0))
    rows = ({name: found[finding] for finding, name in names.items()} | fields for found, fields in mistakes)
    with path.open("x", encoding="utf-8", newline="") as stream:
        if path.suffix.lower() == ".csv":
            stream.writelines(_csv([*names.values(), *columns], rows, has_structured_states))
        else:
            stream.writelines(dumps(row) + "\n" for row in rows)


def _mistakes(evaluation: Evaluation) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for run in evaluation.runs:
        for case in run.cases:
            for question in case.labelled():
                if not (outcome := case.outcome(question)).correct:
                    values = (case.row.line, question, outcome.label, outcome.answer, outcome.probability or None)
                    found = dict(zip(_FINDINGS, (*values, case.error), strict=True))
                    yield found | {"questions_file": run.name, "answering_model": run.name}, case.row.fields


def _csv(columns: list[str], rows: Iterable[dict[str, Any]], lists_json: bool) -> Iterator[str]:
    if lists_json and JSON_COLUMNS not in columns:
        columns, rows = [*columns, JSON_COLUMNS], (row | {JSON_COLUMNS: json_columns(row)} for row in rows)
    yield spreadsheet.header(columns)
    yield from (spreadsheet.line(map(row.get, columns)) for row in rows)
