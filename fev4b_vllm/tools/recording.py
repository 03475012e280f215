"""Answers that a file already holds: `batch`'s output, or rows with a `response`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fev4b_vllm.api.schema import DecisionRequest, Noul, Question
from fev4b_vllm.errors import InputError, RequestFailed
from fev4b_vllm.tools.batch.journal import read_record
from fev4b_vllm.tools.batch.output import newest, probability_part
from fev4b_vllm.tools.distributions import Distribution, distribution_of, distributions, option_names
from fev4b_vllm.tools.reading import json_rows, own_output
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.source import Source, questions_digest

_JSON_COLUMNS = ("request", "questions", "labels", "expected")  # which a table holds as text


class Recording:
    """If `batch` ran on the file more than once, only the latest run counts, even for a row that failed in it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._is_table = source.file.is_table
        self._columns = list(source.columns)
        self._response, self._error = newest("response", self._columns), newest("error", self._columns)
        self._found: dict[str, str | None] = {}
        record = read_record(source.file.path)
        self._job = record.job if record else {}
        asked = source.questions_file
        if asked and self._job.get("questions") not in (None, questions_digest(None), questions_digest(asked)):
            raise InputError(f"{source.file.path} holds the answers to other questions than those in {asked.path}.")
        self._names: dict[str | None, set[str]] = {}  # for each requested model, the models that answered

    @property
    def exists(self) -> bool:
        return self._source.has_answer_columns if self._is_table else bool(self._response)

    @property
    def model(self) -> str | None:
        """The model that answered, according to the `.resume` record or else the rows read so far."""
        if mixed := next((names for names in self._names.values() if len(names) > 1), None):
            raise InputError(f"{self._source.file.path} mixes the answers of several models: {sorted(mixed)}.")
        return self._job.get("model") or " + ".join(sorted(set().union(*self._names.values()))) or None

    @property
    def temperature(self) -> float | None:
        return float(self._job["temperature"]) if "temperature" in self._job else None

    def restored(self, row: Row) -> Row:
        """Parses the objects that a table holds as JSON text, even if someone has edited that text."""
        if not self._is_table:
            return row
        objects = {name: own_output.parsed(row.fields[name]) for name in _JSON_COLUMNS if name in row.fields}
        return replace(row, fields=row.fields | objects)

    def error(self, row: Row) -> str | None:
        """Why `batch` got no answer."""
        if self._error is None or (self._response and not self._is_table and row.fields.get(self._response)):
            return None
        return str(row.fields.get(self._error) or "") or None

    def tokens(self, row: Row) -> Any:
        return None if self._is_table else (self._whole_response(row).get("usage") or {}).get("input_tokens")

    def distributions(self, row: Row, request: DecisionRequest) -> dict[str, Distribution]:
        """From a table without `--probabilities`, a choice or a score has only its top option."""
        if error := self.error(row):
            raise RequestFailed(error)
        if self._is_table:
            return {name: self._from_cells(row, name, question) for name, question in request.questions.items()}
        response = self._whole_response(row)
        if isinstance(response.get("model"), str):
            self._names.setdefault(request.model, set()).add(response["model"])
        return distributions(request, response)

    def _whole_response(self, row: Row) -> Mapping[str, Any]:
        response = row.fields.get(self._response or "")
        return response if isinstance(response, dict) else {}

    def _from_cells(self, row: Row, name: str, question: Question) -> Distribution:
        def number(part: str) -> float | None:
            with suppress(ValueError):
                return float(str(self._cell(row, name, part)).replace(",", "."))  # as a spreadsheet may save it again
            return None

        options = option_names(question)
        if isinstance(question, Noul):
            return distribution_of(name, question, {"answers": {name: {"noul": number("noul")}}})
        if self._cell(row, name, probability_part(options[0])) is not None:
            probabilities = {option: number(probability_part(option)) for option in options}
            return distribution_of(name, question, {"answers": {name: {"probabilities": probabilities}}})
        answer, probability = json_rows.as_text(self._cell(row, name, "answer")), number("probability")
        if answer not in options or probability is None or not 0 < probability <= 1:
            raise RequestFailed(f"The row has no answer among the options of {name!r}")
        return {answer: probability}

    def _cell(self, row: Row, question: str, part: str) -> Any:
        name = f"{question}.{part}"
        if name not in self._found:
            # A column with fewer prefixes than the latest answer's is an earlier run's.
            prefix = (newest(f"{question}.answer", self._columns) or "").removesuffix(f"{question}.answer")
            self._found[name] = newest(prefix + name, self._columns)
            self._source.require_single(self._found[name] or name)
        return row.fields.get(self._found[name] or "")
