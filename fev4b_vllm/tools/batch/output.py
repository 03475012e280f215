"""What `batch` writes for a row, as JSONL or as CSV."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fev4b_vllm.api.schema import Question
from fev4b_vllm.tools import spreadsheet
from fev4b_vllm.tools.distributions import Distribution, option_names, top
from fev4b_vllm.tools.reading.header import distinct_names
from fev4b_vllm.tools.reading.json_rows import Number, dumps
from fev4b_vllm.tools.reading.own_output import JSON_COLUMNS, json_columns
from fev4b_vllm.tools.target import Response

_PREFIX = "fev_"
_PARTS = {
    "noul": ("answer", "probability", "noul"),
    "choice": ("answer", "probability", "confidence"),
    "score": ("answer", "probability", "score", "confidence"),
}

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Answered:
    response: Response
    distributions: Mapping[str, Distribution]


def newest(name: str, columns: Iterable[str]) -> str | None:
    """The column that the latest `batch` run wrote for this name. Each run adds one more `fev_` prefix."""
    prefixed = (each for each in columns if each.endswith(name) and not each.removesuffix(name).replace(_PREFIX, ""))
    return max(prefixed, key=len, default=None)


def free_name(name: str, columns: Iterable[str]) -> str:
    """A name for our column. It gets a prefix if the input has that name, so that the input's column is kept."""
    taken = newest(name, columns)
    return name if taken is None else _PREFIX + taken


def probability_part(option: str) -> str:
    return f"probabilities.{option}"


class JsonlLayout:
    header = ""

    def __init__(self, columns: Iterable[str]) -> None:
        self._response, self._error = (free_name(name, columns) for name in ("response", "error"))

    def encode(self, fields: Fields, answered: Answered | None, error: str | None) -> str:
        return self.line(fields, answered and answered.response, error)

    def line(self, fields: Fields, answer: Any, error: str | None) -> str:
        return dumps({**fields, self._response: answer, self._error: error}) + "\n"

    def holds(self, line: str, fields: Fields) -> bool:
        """Whether a saved line has exactly these input fields."""
        return line.startswith(dumps({**fields, self._response: None}).removesuffix("null}"))

    def has_answer(self, line: str) -> bool:
        return line.endswith(": null}\n")

    def split(self, output: Iterator[str]) -> tuple[str, Iterator[str]]:
        """A saved output's header, and its lines."""
        return "", output

    def decode(self, header: str, line: str) -> tuple[Fields, Any]:
        """A saved line's fields, and its answer as `line` takes it."""
        *fields, (_, response), _ = json.loads(line, parse_float=Number).items()
        return dict(fields), response


class CsvLayout:
    """The input's columns, then `ID.answer`, `ID.probability` and so on for each question, then `error`."""

    def __init__(
        self, columns: Iterable[str], asked: Iterable[Mapping[str, Question]], probabilities: bool, lists_json: bool
    ) -> None:
        """`lists_json` adds a column that lists the cells with objects or arrays, since text can look the same."""
        self._columns = list(columns)
        self._lists_json = lists_json and JSON_COLUMNS not in self._columns
        self._answer_columns = dict.fromkeys(
            (name, part)
            for questions in asked
            for name, question in questions.items()
            for part in _parts_of(question, probabilities)
        )
        names = [*self._columns, *[JSON_COLUMNS] * self._lists_json]
        for question, part in self._answer_columns:
            # A question's columns share one prefix, which distinguishes them from an earlier run's columns.
            prefix = free_name(f"{question}.answer", self._columns).removesuffix(f"{question}.answer")
            name = f"{prefix}{question}.{part}"
            names.append(free_name(name, names) if name in names else name)
        self.header = spreadsheet.header([*names, free_name("error", names)])

    def encode(self, fields: Fields, answered: Answered | None, error: str | None) -> str:
        answers = {name: _values(answered, name) for name in answered.distributions} if answered else {}
        return self.line(fields, [answers.get(name, {}).get(part) for name, part in self._answer_columns], error)

    def line(self, fields: Fields, answer: Sequence[Any], error: str | None) -> str:
        return spreadsheet.line([*self._cells(fields), *answer, error])

    def holds(self, line: str, fields: Fields) -> bool:
        return line.startswith(spreadsheet.line(self._cells(fields)).removesuffix("\r\n") + ",")

    def has_answer(self, line: str) -> bool:
        return line.endswith(',""\r\n')

    def split(self, output: Iterator[str]) -> tuple[str, Iterator[str]]:
        lines = spreadsheet.split_lines(output)
        return next(lines, ""), lines

    def decode(self, header: str, line: str) -> tuple[Fields, Any]:
        fields = dict(zip(_names_in(header), spreadsheet.cells(line), strict=True))
        added = fields.keys() - self._columns
        return fields, [fields.get(newest(f"{name}.{part}", added) or "") for name, part in self._answer_columns]

    def _cells(self, fields: Fields) -> list[Any]:
        cells = list(map(fields.get, self._columns))
        if self._lists_json:
            cells.append(json_columns(fields))
        return cells


Layout = JsonlLayout | CsvLayout


@lru_cache(maxsize=1)
def _names_in(header: str) -> list[str]:
    return distinct_names(spreadsheet.cells(header))


def _parts_of(question: Question, probabilities: bool) -> list[str]:
    options = option_names(question) if probabilities and question.type != "noul" else []
    return [*_PARTS[question.type], *map(probability_part, options)]


def _values(answered: Answered, name: str) -> dict[str, Any]:
    answer, distribution = answered.response["answers"][name], answered.distributions[name]
    best = answer["choice"] if answer.get("choice") in list(distribution) else top(distribution)
    options = {probability_part(option): probability for option, probability in distribution.items()}
    return {**answer, **options, "answer": best, "probability": distribution[best]}
