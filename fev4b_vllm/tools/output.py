"""What `batch` writes for a row, as JSONL or as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import InvalidRequest

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def _free_name(name: str, taken: Iterable[str]) -> str:
    """Ours gives way, so that an input column of the same name is kept."""
    while name in taken:
        name = f"fev_{name}"
    return name


class JsonlLayout:
    header = ""

    def __init__(self, columns: Iterable[str]) -> None:
        self._response, self._error = (_free_name(name, columns) for name in ("response", "error"))

    def encode(self, fields: Mapping[str, Any], response: Mapping[str, Any] | None, error: str | None) -> str:
        row = {**fields, self._response: response, self._error: error}
        return json.dumps(row, ensure_ascii=False) + "\n"


class CsvLayout:
    """The input's columns, then `ID.answer`, `ID.probability` and so on for each question, then `error`."""

    def __init__(self, columns: Iterable[str], answer_columns: Iterable[tuple[str, str]]) -> None:
        self._columns = list(columns)
        self._answer_columns = list(answer_columns)
        names = list(self._columns)
        for name in (*(f"{question}.{part}" for question, part in self._answer_columns), "error"):
            names.append(_free_name(name, names))
        self.header = "\ufeff" + _csv_line(names)  # without the mark, Excel misreads UTF-8

    def encode(self, fields: Mapping[str, Any], response: Mapping[str, Any] | None, error: str | None) -> str:
        answers = {name: _parts(answer) for name, answer in (response["answers"] if response else {}).items()}
        parts = (answers.get(question, {}).get(part) for question, part in self._answer_columns)
        return _csv_line([*map(fields.get, self._columns), *parts, error])


_PARTS = {
    "noul": ("answer", "probability", "noul"),
    "choice": ("answer", "probability", "confidence"),
    "score": ("answer", "probability", "score", "confidence"),
}


def answer_columns(questions: Any) -> list[tuple[str, str]]:
    try:
        request = validate_request({"state": "", "questions": questions})
    except InvalidRequest:
        return []
    return [(name, part) for name, question in request.questions.items() for part in _PARTS[question.type]]


def _parts(answer: Mapping[str, Any]) -> dict[str, Any]:
    if answer["type"] == "noul":
        return {**answer, "answer": answer["noul"] > 0.5, "probability": max(answer["noul"], 1 - answer["noul"])}
    probabilities = answer["probabilities"]
    best = answer.get("choice") or max(probabilities, key=probabilities.get)
    return {**answer, "answer": best, "probability": probabilities[best]}


def _csv_line(values: Iterable[Any]) -> str:
    line = io.StringIO()
    # All quoted: a spreadsheet that splits at semicolons would otherwise find a formula in the middle of a text.
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
