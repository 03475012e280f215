"""What `batch` writes for a row, as JSONL or in a table."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import IO, Any, NamedTuple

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


class Result(NamedTuple):
    fields: Fields
    answer: Any  # as the layout's `answer` gives it, or None
    error: str | None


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

    def answer(self, answered: Answered) -> Response:
        return answered.response

    def answer_in(self, saved: Fields, questions: Mapping[str, Question]) -> Any:
        """The answer in an output's row, as the tools read that row."""
        return saved[newest("response", saved) or ""]

    def write(self, stream: IO[bytes], results: Iterable[Result]) -> None:
        stream.writelines(self.line(*result).encode() for result in results)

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


TableAnswer = Mapping[str, Mapping[str, Any]]  # by question and part, such as "topic" and "probability"


class TableLayout:
    """The input's columns, then `ID.answer`, `ID.probability` and so on for each question, then `error`."""

    def __init__(
        self, columns: Iterable[str], asked: Iterable[Mapping[str, Question]], probabilities: bool, lists_json: bool
    ) -> None:
        """`lists_json` adds a column that lists the cells with objects or arrays, since text can look the same."""
        self._columns = list(columns)
        self._lists_json = lists_json and JSON_COLUMNS not in self._columns
        self._probabilities = probabilities
        self._answer_columns: dict[tuple[str, str], set[str]] = {}  # with the types of the questions that fill each
        for questions in asked:
            for name, question in questions.items():
                for part in _parts_of(question, probabilities):
                    self._answer_columns.setdefault((name, part), set()).add(question.type)
        names = [*self._columns, *[JSON_COLUMNS] * self._lists_json]
        for name, part in self._answer_columns:
            # A question's columns share one prefix, which distinguishes them from an earlier run's columns.
            prefix = free_name(f"{name}.answer", self._columns).removesuffix(f"{name}.answer")
            column = f"{prefix}{name}.{part}"
            names.append(free_name(column, names) if column in names else column)
        self._names = [*names, free_name("error", names)]

    def answer(self, answered: Answered) -> TableAnswer:
        return {
            name: {
                part: value for part, value in _values(answered, name).items() if (name, part) in self._answer_columns
            }
            for name in answered.distributions
        }

    def answer_in(self, saved: Fields, questions: Mapping[str, Question]) -> TableAnswer | None:
        """The answer in an output's row, as the tools read that row. None if its columns can't be told by name."""
        if not self._has_clear_names:
            return None
        columns = tuple(saved)
        return {
            name: {part: saved[_saved_column(name, part, columns)] for part in _parts_of(question, self._probabilities)}
            for name, question in questions.items()
        }

    @cached_property
    def _has_clear_names(self) -> bool:
        """The tools strip a column's name, and would take a question `fev_q` for a later run's `q`."""
        questions = {name for name, _ in self._answer_columns}
        columns = (f"{name}.{part}" for name, part in self._answer_columns)
        return all(each == each.strip() for each in columns) and all(newest(q, questions) == q for q in questions)

    def _cells(self, fields: Fields) -> list[Any]:
        cells = list(map(fields.get, self._columns))
        if self._lists_json:
            cells.append(json_columns(fields))
        return cells

    def _answer_cells(self, answer: TableAnswer | None) -> list[Any]:
        return [answer[name].get(part) if answer and name in answer else None for name, part in self._answer_columns]


class CsvLayout(TableLayout):
    @property
    def header(self) -> str:
        return spreadsheet.header(self._names)

    def write(self, stream: IO[bytes], results: Iterable[Result]) -> None:
        stream.write(self.header.encode())
        stream.writelines(self.line(*result).encode() for result in results)

    def line(self, fields: Fields, answer: TableAnswer | None, error: str | None) -> str:
        return spreadsheet.line([*self._cells(fields), *self._answer_cells(answer), error])

    def holds(self, line: str, fields: Fields) -> bool:
        return line.startswith(spreadsheet.line(self._cells(fields)).removesuffix("\r\n") + ",")

    def has_answer(self, line: str) -> bool:
        return line.endswith(',""\r\n')

    def split(self, output: Iterator[str]) -> tuple[str, Iterator[str]]:
        lines = spreadsheet.split_lines(output)
        return next(lines, ""), lines

    def decode(self, header: str, line: str) -> tuple[Fields, Any]:
        fields = dict(zip(_names_in(header), spreadsheet.cells(line), strict=True))
        added, answer = fields.keys() - self._columns, defaultdict[str, dict[str, Any]](dict)
        for name, part in self._answer_columns:
            answer[name][part] = fields.get(newest(f"{name}.{part}", added) or "")
        return fields, answer


LineLayout = JsonlLayout | CsvLayout


@lru_cache(maxsize=4096)
def _saved_column(question: str, part: str, columns: tuple[str, ...]) -> str:
    return newest(f"{question}.{part}", columns) or ""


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
