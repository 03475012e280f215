"""`batch`: one output row for each input row, in order."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import InputError, TargetLost
from fev4b_vllm.tools.distributions import distributions
from fev4b_vllm.tools.journal import Record, open_journal
from fev4b_vllm.tools.output import CsvLayout, JsonlLayout, answer_columns
from fev4b_vllm.tools.reader import Row, count_rows, find_key, is_csv, read_questions, read_rows, request_of
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.target import RequestFailed, Target

Result = tuple[Mapping[str, Any] | None, str | None]  # a response, or an error


@dataclass(frozen=True)
class Source:
    """Whole requests, or with `questions`, rows that give a state each."""

    path: Path
    questions: dict[str, Any] | None
    state_column: str

    def request(self, row: Row) -> dict[str, Any]:
        if row.error:
            raise RequestFailed(row.error)
        if self.questions is None:
            return request_of(row.fields)
        column = find_key(row.fields, self.state_column)
        state = None if column is None else row.fields[column]
        if state is None or (isinstance(state, str) and not state.strip()):
            raise RequestFailed(f"The column {self.state_column!r} is empty")
        return {"state": state, "questions": self.questions}

    def layout(self, as_csv: bool) -> CsvLayout | JsonlLayout:
        columns: dict[str, None] = {}
        answers = dict.fromkeys(answer_columns(self.questions))
        for row in read_rows(self.path):
            columns |= dict.fromkeys(row.fields)
            if as_csv and self.questions is None:
                answers |= dict.fromkeys(answer_columns(request_of(row.fields).get("questions")))
        if self.questions and not any(find_key([column], self.state_column) is not None for column in columns):
            found = ", ".join(map(repr, islice(columns, 20)))
            raise InputError(
                f"{self.path} has no column {self.state_column!r}, only {found}. "
                "Name one with --state-column. A CSV file's header must be its first line."
            )
        return CsvLayout(columns, answers) if as_csv else JsonlLayout(columns)

    def identity(self) -> dict[str, str]:
        with self.path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        questions = hashlib.sha256(json.dumps(self.questions).encode()).hexdigest()
        return {"input": digest, "questions": questions, "state column": self.state_column}


async def batch(
    path: Path,
    output: Path,
    questions: Path | None,
    state_column: str | None,
    open_target: AbstractAsyncContextManager[Target],
    concurrency: int,
) -> Record:
    if output.suffix.lower() not in (".jsonl", ".csv"):
        raise InputError("--output must end in .jsonl or .csv.")
    if questions is None and (is_csv(path) or state_column):
        raise InputError("Rows that give only a state need --questions FILE.json.")
    source = Source(path, read_questions(questions) if questions else None, state_column or "state")
    total = count_rows(path)
    layout = source.layout(is_csv(output))

    with open_journal(output) as journal:
        journal.require(source.identity())
        async with open_target as target:
            journal.require({"model": target.identity})
            journal.begin(layout.header)

            async def ask(row: Row) -> Result:
                try:
                    request = source.request(row)
                    response = await target.decide(request)
                    distributions(validate_request(request), response)
                except RequestFailed as error:
                    return None, f"line {row.line}: {error}"
                return response, None

            def take(row: Row, result: Result) -> None:
                journal.add(layout.encode(row.fields, *result), failed=result[0] is None)

            done = journal.record.rows
            try:
                await run_in_order(
                    islice(read_rows(path), done, None), ask, take, concurrency=concurrency, total=total, done=done
                )
            except TargetLost as error:
                journal.finish()
                raise TargetLost(f"{error} {journal.record.rows} rows are saved; the same command resumes.") from None
            journal.finish()
        return journal.record
