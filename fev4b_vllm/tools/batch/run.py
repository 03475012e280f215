"""`batch`: one output row for each input row, in order.

A CSV or JSONL output can simply be appended to. That can't work for Parquet, for an input that changes, or for an input
of which only the first rows are known. Those outputs are rebuilt from a store of answers.
"""

from contextlib import closing

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.batch.append import append
from fev4b_vllm.tools.batch.ids import check_ids
from fev4b_vllm.tools.batch.journal import open_journal
from fev4b_vllm.tools.batch.output import CsvLayout, JsonlLayout, LineLayout
from fev4b_vllm.tools.batch.rebuild import Layout, rebuild
from fev4b_vllm.tools.batch.record import Record, StoreRecord, locked, with_defaults
from fev4b_vllm.tools.batch.same_model import require_same_model
from fev4b_vllm.tools.batch.stored_output import StoredOutput, has_store
from fev4b_vllm.tools.reading.formats import require_extra
from fev4b_vllm.tools.settings import BatchSettings
from fev4b_vllm.tools.source import Source, questions_digest
from fev4b_vllm.tools.target import OpenTargets


async def batch(
    source: Source, settings: BatchSettings, open_targets: OpenTargets, concurrency: int
) -> Record | StoreRecord:
    if source.file.path.resolve() in settings.output.resolve().parents:
        raise InputError(f"--output must lie outside {source.file.path}, which is the input.")
    if settings.id_column is not None:
        source.require_columns([settings.id_column], "--id-column")
    layout = _layout(source, settings)
    job = _job(source, settings.probabilities and not isinstance(layout, JsonlLayout))

    with locked(settings.output):
        must_rebuild = has_store(settings.output) or settings.id_column is not None or settings.limit is not None
        if isinstance(layout, LineLayout) and not must_rebuild:
            journal = open_journal(settings.output)
            journal.record.job = with_defaults(journal.record.job)
            journal.require({"input": source.file.digest(), **job})
            async with open_targets(source.models()) as [target]:
                source.notes += require_same_model(journal, target.identity)
                await append(journal, source, layout, target, concurrency)
            return journal.record

        with closing(StoredOutput(settings.output)) as stored:
            stored.require(job)
            notes = _check_input(stored, source, settings.id_column)
            async with open_targets(source.models()) as [target]:
                source.notes += require_same_model(stored, target.identity)
                await rebuild(stored, source, layout, target, concurrency)
            source.notes += notes
            return stored.record


def _layout(source: Source, settings: BatchSettings) -> Layout:
    suffix = settings.output.suffix.lower()
    if suffix == ".parquet":
        require_extra("pyarrow", f"{settings.output} is Parquet")
        from fev4b_vllm.tools.batch.parquet import ParquetLayout

        return ParquetLayout(source, settings.probabilities)
    if source.has_class_numbers:
        source.notes.append("The output has the input's class numbers without their names. Run eval on the input.")
    if suffix == ".csv":
        return CsvLayout(source.columns, source.all_questions(), settings.probabilities, source.has_structured_states)
    return JsonlLayout(source.columns)


def _job(source: Source, probabilities: bool) -> dict[str, str]:
    """What must not change on a resume. Reading flags are left out, since each saved row is compared with the input."""
    return {
        "questions": questions_digest(source.questions_file),
        "state column": "\n".join(source.settings.state_columns),
        "sheet": source.settings.sheet or "",
        "--probabilities flag": "on" if probabilities else "off",
    }


def _check_input(stored: StoredOutput, source: Source, id_column: str | None) -> list[str]:
    """Raises if rebuilding the output would lose rows that the user means to keep. Returns notes on other losses."""
    rows, job = stored.record.rows, stored.record.job
    if source.is_cut and rows > source.count:
        raise InputError(
            f"{stored.output} has {rows} rows already. Raise --limit, drop it, or choose another --output."
        )
    notes = []
    if id_column is not None:
        has_rows_to_keep = rows and "input" in job  # a first try under --limit records no input
        notes = check_ids(source, id_column, stored.output if has_rows_to_keep else None)
    if "input" in job or not source.is_cut:  # a first try doesn't wait for the hash of a huge file
        if id_column is not None:
            job.pop("input", None)
        stored.require({"input": source.file.digest()})
    return notes
