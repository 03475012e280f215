"""A run that appends each row to a CSV or JSONL output as it is answered."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat

from fev4b_vllm.errors import InputError, RequestFailed, TargetLost
from fev4b_vllm.tools.batch.journal import Journal
from fev4b_vllm.tools.batch.output import Answered, LineLayout
from fev4b_vllm.tools.batch.record import GUARDS
from fev4b_vllm.tools.batch.same_model import require_same_answerer
from fev4b_vllm.tools.batch.saved import SavedAnswers
from fev4b_vllm.tools.distributions import distributions
from fev4b_vllm.tools.reading.own_output import is_own
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.source import Source
from fev4b_vllm.tools.target import Target


@dataclass(frozen=True)
class _Line:
    text: str
    failed: bool = False
    model: str | None = None  # as the response names it


async def append(journal: Journal, source: Source, layout: LineLayout, target: Target, concurrency: int) -> None:
    journal.begin(layout.header)
    run = _Run(source, layout, target, concurrency)
    try:
        await run.repair(journal)
        journal.require({GUARDS: "removed"})
        await run.extend(journal)
    except (TargetLost, InputError) as error:
        raise type(error)(f"{error} {_how_to_resume(error, journal)}") from None


def _how_to_resume(error: Exception, journal: Journal) -> str:
    saved = f"{journal.record.rows} rows are saved"
    if isinstance(error, TargetLost):
        return f"{saved}; with the same model, the same command resumes."
    return f"{saved}, all from the input and the model as they were at the start."


@dataclass(frozen=True)
class _Run:
    source: Source
    layout: LineLayout
    target: Target
    concurrency: int

    async def repair(self, journal: Journal) -> None:
        """Retries each saved row that has an error, and rewrites the rows that the input now gives differently."""
        is_our_table = self.source.file.is_table and is_own(self.source.columns)
        saw_guards = is_our_table and GUARDS not in journal.record.job
        saved = SavedAnswers(journal.output, self.source, self.layout, saw_guards)
        review = saved.review(journal.record.rows)
        self.source.notes += review.notes
        if review.is_sound:
            return
        draft = journal.draft(self.layout.header, saved.is_continued_by)
        needs_another_pass = draft.record.errors > 0 or (saw_guards and draft.record.rows > 0)
        await self._write(draft, islice(saved.by_row(), review.rows), review.rows, is_repair=True)
        journal.replace_with(draft)
        if needs_another_pass:
            await self.repair(journal)

    async def extend(self, journal: Journal) -> None:
        await self._write(journal, zip(self.source.rows(), repeat(None)), self.source.count, is_repair=False)

    async def _write(
        self, journal: Journal, rows: Iterable[tuple[Row, str | None]], total: int, is_repair: bool
    ) -> None:
        async def ask(item: tuple[Row, str | None]) -> _Line:
            row, saved = item
            return await self._ask(row, is_repair) if saved is None else _Line(saved)

        async def take(line: _Line) -> None:
            if line.model is not None:
                require_same_answerer(journal, self.target, line.model)
            journal.add(line.text, line.failed)
            if journal.is_due:
                await self.target.confirm()
                journal.save()

        done = journal.record.rows
        try:
            await run_in_order(
                islice(rows, done, None), ask, take, concurrency=self.concurrency, total=total, done=done
            )
        except (TargetLost, InputError):
            with suppress(TargetLost):  # if `confirm` fails, unsaved rows may be another model's, and are dropped
                await self.target.confirm()
                journal.finish()
            raise
        await self.target.confirm()
        journal.finish()

    async def _ask(self, row: Row, failed_before: bool) -> _Line:
        try:
            request = self.source.request(row)
            response = await self.target.decide(request, failed_before)
            answered = Answered(response, distributions(request, response))
        except RequestFailed as error:
            return _Line(self.layout.line(row.fields, None, f"{self.source.file.place(row)}: {error}"), failed=True)
        return _Line(self.layout.line(row.fields, self.layout.answer(answered), None), model=str(response.get("model")))
