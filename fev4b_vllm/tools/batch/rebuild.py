"""A run that asks for the answers that the store lacks, and then writes the whole output."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from fev4b_vllm.api.schema import DecisionRequest, Question
from fev4b_vllm.errors import InputError, RequestFailed, TargetLost
from fev4b_vllm.tools.batch.output import Answered, Fields, Result, newest
from fev4b_vllm.tools.batch.record import GUARDS, writing
from fev4b_vllm.tools.batch.same_model import require_same_answerer
from fev4b_vllm.tools.batch.store import Outcome, key_of
from fev4b_vllm.tools.batch.stored_output import StoredOutput
from fev4b_vllm.tools.distributions import distributions
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.reading.own_output import guarded, parsed
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.runner import progress_bar, run_in_any_order
from fev4b_vllm.tools.settings import InputSettings
from fev4b_vllm.tools.source import Source
from fev4b_vllm.tools.target import Target

# Confirming the model costs nothing with our server, and a request with another. So the pause between saves adapts.
_PAUSE_PER_CONFIRMING_SECOND = 4
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_NO_REQUEST = bytes(32)  # in place of the key of a row that gives no valid request


class Layout(Protocol):
    def answer(self, answered: Answered) -> Any:
        """What the output shows of an answer, as JSON values."""

    def answer_in(self, saved: Fields, questions: Mapping[str, Question]) -> Any: ...

    def write(self, stream: IO[bytes], results: Iterable[Result]) -> None: ...


async def rebuild(stored: StoredOutput, source: Source, layout: Layout, target: Target, concurrency: int) -> None:
    with _scratch_file(stored.output.parent) as keys:
        run = _Run(stored, source, layout, target, keys)
        stored.begin(run.outcomes_in)
        try:
            await run.ask_all(concurrency)
            stored.replace(run.write, is_whole=not source.is_cut)
        except (TargetLost, InputError) as error:
            advice = " With the same model, the same command resumes." if isinstance(error, TargetLost) else ""
            saved = f"This run saved {run.saved} answers, but didn't write {stored.output}."
            raise type(error)(f"{error} {saved}{advice}") from None
    source.notes.append(f"Rows that were asked: {run.asked}. Rows that had a saved answer: {run.reused}.")
    if source.is_cut:
        source.notes.append(f"Only the first {source.count} rows were read. Without --limit, the command goes on.")


class _Run:
    def __init__(self, stored: StoredOutput, source: Source, layout: Layout, target: Target, keys: IO[bytes]) -> None:
        """`keys` gets each row's key, in order, so that writing the output needn't build every request again."""
        self._stored, self._source, self._layout, self._target = stored, source, layout, target
        self._keys = keys
        self._unsaved: list[Outcome] = []
        self._has_unsaved = asyncio.Event()
        self._confirming_seconds = 0.0
        self.asked = self.reused = self.saved = self._errors = 0

    async def ask_all(self, concurrency: int) -> None:
        rows, total = self._source.rows(), self._source.count
        try:
            await run_in_any_order(rows, self._ask, self._keep_saving, concurrency=concurrency, total=total)
        except (TargetLost, InputError, asyncio.CancelledError):
            with suppress(TargetLost):  # if `confirm` fails, unsaved answers may be another model's, and are dropped
                await self._save()
            raise
        await self._save()

    def write(self, stream: IO[bytes]) -> tuple[int, int]:
        self._keys.seek(0)
        with progress_bar(self._source.count, items=self._source.rows(), title="Writing") as rows:
            self._layout.write(stream, map(self._result, rows))
        return self._source.count, self._errors

    def outcomes_in(self, output: Path, job: Mapping[str, str]) -> Iterator[Outcome]:
        """The answers in an output that was appended to. Its rows give the same requests as its input did."""
        settings = self._source.settings
        earlier = Source(output, InputSettings.of(questions=settings.questions, state_column=settings.state_column))
        error_column = newest("error", earlier.columns) or ""
        for row in earlier.rows():
            is_in_doubt = GUARDS not in job and any(map(_was_ambiguous, earlier.asked_fields(row.fields)))
            if not (row.fields[error_column] or is_in_doubt):
                with suppress(RequestFailed):
                    request = earlier.request(row)
                    if answer := self._layout.answer_in(row.fields, request.questions):
                        yield Outcome(self._key(request), json.dumps(answer), None)

    async def _ask(self, row: Row) -> None:
        try:
            request = self._source.request(row)
        except RequestFailed:
            self._keep_key(_NO_REQUEST)
            return
        self._keep_key(key := self._key(request))
        earlier = self._stored.store.find(key)
        if earlier and earlier.answer:
            self.reused += 1
            return
        self.asked += 1
        try:
            response = await self._target.decide(request, earlier is not None)
            answer = self._layout.answer(Answered(response, distributions(request, response)))
        except RequestFailed as error:
            self._unsaved.append(Outcome(key, None, str(error)))
        else:
            require_same_answerer(self._stored, self._target, str(response.get("model")))
            self._unsaved.append(Outcome(key, json.dumps(answer), None))
        self._has_unsaved.set()

    async def _keep_saving(self) -> None:
        while await self._has_unsaved.wait():
            self._has_unsaved.clear()
            await self._save()
            pause = _SHORTEST_PAUSE + _PAUSE_PER_CONFIRMING_SECOND * self._confirming_seconds
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))

    async def _save(self) -> None:
        if outcomes := self._unsaved.copy():  # `confirm` says nothing about answers that arrive while it runs
            started = time.monotonic()
            await self._target.confirm()
            self._confirming_seconds = time.monotonic() - started
            self._stored.save(outcomes)
            del self._unsaved[: len(outcomes)]
            self.saved += sum(outcome.error is None for outcome in outcomes)

    def _result(self, row: Row) -> Result:
        try:
            if (key := self._keys.read(len(_NO_REQUEST))) == _NO_REQUEST:
                self._source.request(row)  # raises the cause
            outcome = self._stored.store.find(key)
            assert outcome, "every valid request was asked"
            if outcome.answer:
                return Result(row.fields, json.loads(outcome.answer), None)
            cause = outcome.error
        except RequestFailed as error:
            cause = str(error)
        self._errors += 1
        return Result(row.fields, None, f"{self._source.file.place(row)}: {cause}")

    def _keep_key(self, key: bytes) -> None:
        with writing(self._stored.output):
            self._keys.write(key)

    def _key(self, request: DecisionRequest) -> bytes:
        return key_of(request, has_own_questions=self._source.questions_file is None)


@contextmanager
def _scratch_file(folder: Path) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            yield file
        finally:
            with suppress(OSError):  # on a full disk, its failed flush would hide the error that names the file
                file.close()


def _was_ambiguous(value: Any) -> bool:
    """Early releases wrote `=a` and `'=a` alike, and an object like the text that spells it."""
    return guarded(text := as_text(value)) != text or parsed(value) is not value
