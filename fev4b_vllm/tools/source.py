"""Turns a file's rows into requests, for all the tools."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from fev4b_vllm.api import strict_json
from fev4b_vllm.api.media import MEDIA_FIELDS
from fev4b_vllm.api.python_values import as_document
from fev4b_vllm.api.schema import DecisionRequest, Question, validate_request
from fev4b_vllm.errors import InputError, InvalidRequest, RequestFailed
from fev4b_vllm.tools.batch.output import newest
from fev4b_vllm.tools.reading.header import written_name
from fev4b_vllm.tools.reading.input_file import InputFile
from fev4b_vllm.tools.reading.json_rows import UNREADABLE, as_text, dumps
from fev4b_vllm.tools.reading.rows import BYTES_PREFIX, ClassNumber, Row, find_key
from fev4b_vllm.tools.settings import InputSettings

_ANNOTATIONS = ("label", "src")  # what Fev's and Kev's training files add to a question
_LISTED = 20
_FORMULA_ERROR = re.compile(  # of Excel, Google Sheets and LibreOffice
    r"#(N/A|NAME\?|GETTING_DATA|(NULL|DIV/0|VALUE|REF|NUM|SPILL|CALC|BLOCKED|UNKNOWN|FIELD|CONNECT|BUSY|PYTHON"
    r"|TIMEOUT|EXTERNAL|ERROR)!)|Err:5\d\d"
)
_MISFIT = re.compile(r"line \d+: ((?:More|Fewer) cells than the header)")  # in the `error` of batch's output


@dataclass(frozen=True)
class QuestionsFile:
    path: Path
    document: dict[str, Any]
    questions: dict[str, Question]

    @classmethod
    def read(cls, path: Path) -> "QuestionsFile":
        """A map of questions, or a whole request from which they are taken."""
        try:
            document = strict_json.loads(path.read_bytes())
            inner = document.get("questions") if isinstance(document, dict) else None
            if isinstance(inner, dict) and not isinstance(inner.get("type"), str):  # else a question has that id
                document = inner
            document = _without_annotations(document)
            return cls(path, document, validate_request({"state": "", "questions": document}).questions)
        except InvalidRequest as error:
            raise InputError(f"{path}: {error}") from None


def questions_digest(asked: QuestionsFile | None) -> str:
    return hashlib.sha256(json.dumps(asked and asked.document).encode()).hexdigest()


class Source:
    """A file of whole requests or, with --questions, of rows that each give a state.

    The constructor scans the whole file, so that a fault in it shows before any work starts. With a `limit`, only
    that many rows count, and the rest of the file isn't scanned.
    """

    def __init__(self, path: Path, settings: InputSettings, limit: int | None = None) -> None:
        self.settings, self._limit = settings, limit
        self.questions_files = list(map(QuestionsFile.read, settings.questions))
        state_columns = settings.state_columns if self.questions_files else []
        self.file = InputFile(path, settings, state_columns, limit)
        self.notes = list(self.file.notes)  # for the user, at the end
        self.count = 0
        self.is_cut = False  # the file has rows beyond the limit
        self.columns: dict[str, None] = {}
        self.has_structured_states = False  # objects or arrays
        self.has_class_numbers = False
        self._nests_requests = False
        self._error_column: str | None = None  # of an earlier batch run
        self._survey()
        self._error_column = newest("error", self.columns)
        if not (self.questions_files or self._holds_requests):
            raise InputError("Rows that give only a state need --questions FILE.json.")
        if settings.state_column or not self._nests_requests:
            self.require_columns(state_columns, "--state-column")
        self.require_columns(list(settings.label_columns.values()), "--label-column")

    @property
    def questions_file(self) -> QuestionsFile | None:
        return next(iter(self.questions_files), None)

    @property
    def has_answer_columns(self) -> bool:
        return any(name.endswith(".answer") for name in self.columns)

    @property
    def _holds_requests(self) -> bool:
        """A table holds requests only if `batch` wrote it from whole requests."""
        has_columns = not self.columns.keys().isdisjoint({"questions", "request"})
        return has_columns and (self.has_answer_columns or not self.file.is_table)

    def rows(self) -> Iterator[Row]:
        rows = islice(self.file.rows(), self._limit)
        return map(self._with_earlier_misfit, rows) if self._error_column else rows

    def models(self) -> Iterator[str | None]:
        """Every row's model, also beyond the limit, so that a run without the limit asks the same models."""
        if not self.columns.keys().isdisjoint({"questions", "request"}):
            yield from map(model_of, self.file.rows())

    def request(self, row: Row, asked: QuestionsFile | None = None) -> DecisionRequest:
        """Uses the questions of `asked`, or else of the first --questions file, or else of the row itself."""
        if row.error:
            raise RequestFailed(row.error)
        try:
            if asked := asked or self.questions_file:
                document = {**as_document({"state": self._state(row)}), "questions": asked.questions}
            else:
                document = as_document(_own_request(self._given(row)))
            return validate_request({**document, "model": model_of(row)})
        except InvalidRequest as error:
            raise RequestFailed(str(error)) from None

    def checked_request(self, row: Row, asked: QuestionsFile | None = None) -> DecisionRequest:
        """Like `request`, but a bad row raises InputError, which stops the tool."""
        try:
            return self.request(row, asked)
        except RequestFailed as error:
            raise self.file.fault(row, error) from None

    def all_questions(self) -> Iterator[Mapping[str, Question]]:
        if self.questions_file:
            yield self.questions_file.questions
        else:
            yield from (_questions_in(dumps(_own_request(row.fields).get("questions"))) for row in self.rows())

    def require_readable(self, row: Row) -> None:
        """Quicker than `request`, since it leaves the request itself unchecked."""
        if row.error:
            raise RequestFailed(row.error)
        if self.questions_files:
            self._state(row)

    def asked_fields(self, fields: Mapping[str, Any]) -> list[Any]:
        """The values of a row that its request is built from."""
        others = () if self.settings.state_column else ("request", "questions", *MEDIA_FIELDS)
        asks_a_model = bool(fields.get("questions"))
        return [
            *(value_of(fields, column) for column in self.settings.state_columns),
            *map(fields.get, others),
            fields.get("model") if asks_a_model else None,
        ]

    def require_single(self, name: str) -> None:
        """A table may repeat a column's name, as Jira does, unless that column is needed."""
        alike = [written for written in map(written_name, self.columns) if find_key([written], name)]
        if self.file.is_table and (count := alike.count(name) or len(alike)) > 1:
            raise InputError(f"{self.file.path}: {count} columns are called {name!r}. Rename all but one.")

    def _with_earlier_misfit(self, row: Row) -> Row:
        """Keeps an earlier run's cell-count error. The row now has the right width, but may still be cut or shifted."""
        if row.error or not (misfit := _MISFIT.match(self._earlier_error(row))):
            return row
        advice = f"Once you have corrected the row, empty its {self._error_column!r}"
        return replace(row, error=f"{misfit[1]} in the file that it came from. {advice}")

    def _earlier_error(self, row: Row) -> str:
        return as_text(row.fields.get(self._error_column or ""))

    def _given(self, row: Row) -> Mapping[str, Any]:
        """Drops a table's empty cells, which stand for absent keys. An empty state stays if the row was answered."""
        if not self.file.is_table:
            return row.fields
        was_answered = not self._earlier_error(row)
        return {
            name: value
            for name, value in row.fields.items()
            if value not in ("", None) or (name == "state" and was_answered)
        }

    def _state(self, row: Row) -> Any:
        columns = self.settings.state_columns
        fields = row.fields if self.settings.state_column else request_fields(row.fields)
        values = {column: _as_state(value_of(fields, column)) for column in columns}
        if all(isinstance(value, str) and not value.strip() for value in values.values()):
            raise RequestFailed(f"The column {' and '.join(map(repr, columns))} is empty")
        for column, text in zip(columns, map(as_text, values.values()), strict=True):
            if _FORMULA_ERROR.fullmatch(text):
                raise RequestFailed(f"The column {column!r} holds a spreadsheet's error, {text}")
            if text.startswith(BYTES_PREFIX) and " " not in text:
                raise RequestFailed(f"The column {column!r} holds bytes that aren't text")
        return values if len(columns) > 1 else values[columns[0]]

    def _survey(self) -> None:
        first_fault = None
        for row in self.file.rows():
            if self.count == self._limit:
                self.is_cut = True
                break
            self.count += 1
            self.columns |= dict.fromkeys(row.fields)
            self._nests_requests |= request_fields(row.fields) is not row.fields
            kinds = set(map(type, row.fields.values()))
            self.has_class_numbers |= ClassNumber in kinds
            if kinds & {dict, list}:
                states = (value_of(row.fields, column) for column in self.settings.state_columns)
                self.has_structured_states |= any(isinstance(state, dict | list) for state in states)
            first_fault = first_fault or (row.error and self.file.fault(row, row.error))
        if not self.count:
            raise InputError(f"{self.file.path} has no rows.")
        if first_fault and list(self.columns) == [UNREADABLE]:
            raise first_fault

    def require_columns(self, wanted: Sequence[str], flag: str) -> None:
        for name in wanted:
            if not any(find_key([column], name) for column in self.columns):
                found = ", ".join(map(repr, islice(self.columns, _LISTED)))
                hint = " If those look wrong, check --encoding." if "\\x00" in found else ""
                raise InputError(f"{self.file.path} has no column {name!r}, only {found}. Name one with {flag}.{hint}")
            self.require_single(name)


def value_of(fields: Mapping[str, Any], column: str) -> Any:
    """Finds the column as `find_key` does. None if the row lacks it."""
    key = column if column in fields else find_key(fields, column)
    return None if key is None else fields[key]


def request_fields(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """A row holds its request either flat, or under `request`."""
    nested = fields.get("request")
    return nested if isinstance(nested, dict) and not nested.keys().isdisjoint({"state", "questions"}) else fields


def model_of(row: Row) -> str | None:
    """The model that a whole request names. In a row without questions, `model` is data, such as a car's model."""
    given = request_fields(row.fields)
    name = given.get("model") if isinstance(given.get("questions"), dict) else None
    return name if isinstance(name, str) and name else None


def _own_request(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = request_fields(fields)
    # Other keys of a flat row are the user's own columns, but these would have changed the answer.
    names = ("state", "questions", *MEDIA_FIELDS) if given is fields else given.keys() - {"model"}
    request = {name: value for name, value in given.items() if name in names}
    if "questions" in request:
        request["questions"] = _without_annotations(request["questions"])
    return request


def _without_annotations(questions: Any) -> Any:
    def bare(question: Any) -> Any:
        if not isinstance(question, dict):
            return question
        return {key: value for key, value in question.items() if key not in _ANNOTATIONS}

    return {name: bare(question) for name, question in questions.items()} if isinstance(questions, dict) else questions


def _as_state(value: Any) -> Any:
    """Numbers become text, so that every format of a table gives the same state."""
    return value if isinstance(value, dict | list) else as_text(value)


@lru_cache(maxsize=64)  # most files repeat a few sets of questions
def _questions_in(text: str) -> Mapping[str, Question]:
    try:
        return validate_request({"state": "", "questions": strict_json.loads(text)}).questions
    except InvalidRequest:
        return {}
