"""`batch`: one output row for each input row, in order."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat

from fev4b_vllm.errors import InputError, RequestFailed, TargetLost
from fev4b_vllm.tools.batch.journal import Journal, Record, open_journal
from fev4b_vllm.tools.batch.output import Answered, CsvLayout, JsonlLayout, Layout
from fev4b_vllm.tools.batch.same_model import require_same_model
from fev4b_vllm.tools.batch.saved import SavedAnswers
from fev4b_vllm.tools.by_row import ByRow
from fev4b_vllm.tools.distributions import distributions
from fev4b_vllm.tools.reading.own_output import is_own
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.runner import run_in_order
from fev4b_vllm.tools.settings import BatchSettings
from fev4b_vllm.tools.source import Source, model_of, questions_digest
from fev4b_vllm.tools.target import OpenTargets, Target

_DEFAULTS = {"sheet": "", "--probabilities flag": "off"}  # assumed for older records, which lack these keys
_GUARDS = "formula guards"  # without this key, the model may have been sent cells with our `'` still in front


@dataclass(frozen=True)
class _Line:
    text: str
    failed: bool = False
    model: str | None = None  # as the response names it


async def batch(source: Source, settings: BatchSettings, open_targets: OpenTargets, concurrency: int) -> Record:
    if source.file.path.resolve() in settings.output.resolve().parents:
        raise InputError(f"--output must lie outside {source.file.path}, which is the input.")
    layout: Layout = JsonlLayout(source.columns)
    if settings.output.suffix.lower() == ".csv":
        layout = CsvLayout(source.columns, source.all_questions(), settings.probabilities, source.has_structured_states)
    if source.has_class_numbers:
        source.notes.append("The output has the input's class numbers without their names. Run eval on the input.")

    with open_journal(settings.output) as journal:
        if journal.record.job:
            journal.record.job = _DEFAULTS | journal.record.job
        journal.require(_job(source, settings.probabilities and isinstance(layout, CsvLayout)))
        async with open_targets(map(model_of, source.rows())) as [target]:
            source.notes += require_same_model(journal, target.identity)
            journal.begin(layout.header)
            run = _Run(source, layout, target, concurrency)
            try:
                await run.repair(journal)
                journal.require({_GUARDS: "removed"})
                await run.extend(journal)
            except (TargetLost, InputError) as error:
                raise type(error)(f"{error} {_how_to_resume(error, journal)}") from None
        return journal.record


def _job(source: Source, probabilities: bool) -> dict[str, str]:
    """What must not change on a resume. Reading flags are left out, since each saved row is compared with the input."""
    return {
        "input": source.file.digest(),
        "questions": questions_digest(source.questions_file),
        "state column": "\n".join(source.settings.state_columns),
        "sheet": source.settings.sheet or "",
        "--probabilities flag": "on" if probabilities else "off",
    }


def _how_to_resume(error: Exception, journal: Journal) -> str:
    saved = f"{journal.record.rows} rows are saved"
    if isinstance(error, TargetLost):
        return f"{saved}; with the same model, the same command resumes."
    return f"{saved}, all from the input and the model as they were at the start."


@dataclass(frozen=True)
class _Run:
    source: Source
    layout: Layout
    target: Target
    concurrency: int

    async def repair(self, journal: Journal) -> None:
        """Retries each saved row that has an error, and rewrites the rows that the input now gives differently."""
        is_our_table = self.source.file.is_table and is_own(self.source.columns)
        saw_guards = is_our_table and _GUARDS not in journal.record.job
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
            if line.model is not None and not isinstance(self.target, ByRow):  # its identity covers all its models
                journal.require({"answering model": line.model})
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
            return _Line(self.layout.encode(row.fields, None, f"{self.source.file.place(row)}: {error}"), failed=True)
        return _Line(self.layout.encode(row.fields, answered, None), model=str(response.get("model")))
