"""An output that is only ever replaced whole, with its record and its answer store beside it."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO

from fev4b_vllm.tools.batch.journal import Journal, delete_draft, draft_of, open_journal
from fev4b_vllm.tools.batch.record import (
    RecordedOutput,
    StoreRecord,
    read_record,
    record_of,
    with_defaults,
    writing,
)
from fev4b_vllm.tools.batch.store import AnswerStore, Outcome, delete_store


def has_store(output: Path) -> bool:
    """Deleting a finished output means to start again, so this first deletes that output's record and store."""
    record = read_record(output)
    if isinstance(record, StoreRecord):
        if output.exists() or not record.is_finished:
            return True
        record_of(output).unlink()
    if record or not output.exists():  # else the run is refused, and the record may yet be put back
        delete_store(_store_of(output))
    return False


class StoredOutput(RecordedOutput[StoreRecord]):
    """Call `has_store` first. Nothing is saved before `begin`."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.how_to_start_again = f"Choose another --output, or delete this one and {record_of(output)} to start again."
        self._journal: Journal | None = None
        self._store: AnswerStore | None = None
        self.record = StoreRecord(format="fev4b-batch-2", is_finished=True)
        if isinstance(stored := read_record(output), StoreRecord):
            self.record = stored
            self._verify()
        elif output.exists():
            self._journal = open_journal(output)
            self._journal.begin("")  # completes a half-written row
            self.record.job = with_defaults(self._journal.record.job)
            self.record.sha256, self.record.rows = [self._journal.record.sha256], self._journal.record.rows
        self._was_finished = self.record.is_finished
        self._written: StoreRecord | None = None

    @property
    def store(self) -> AnswerStore:
        self._store = self._store or AnswerStore(_store_of(self.output))
        return self._store

    def begin(self, outcomes_in: Callable[[Path, Mapping[str, str]], Iterable[Outcome]]) -> None:
        """Takes over an output that earlier runs appended to. `outcomes_in` reads such a file, given its job."""
        if self._journal:
            draft = draft_of(self.output)
            for journal in (self._journal, *([Journal(draft)] if draft.exists() else [])):
                journal.begin("")
                if journal.record.rows:
                    self.store.add(outcomes_in(journal.output, journal.record.job))
        self._write_record_if_changed()
        delete_draft(draft_of(self.output))

    def save(self, outcomes: Iterable[Outcome]) -> None:
        self.record.is_finished = False
        self._write_record_if_changed()  # first, so that the store holds no answer of an unrecorded model
        self.store.add(outcomes)

    def replace(self, write: Callable[[IO[bytes]], tuple[int, int]], is_whole: bool) -> None:
        """`write` returns how many rows and errors it wrote. `is_whole` says that it covers the whole input."""
        successor = Path(f"{record_of(self.output)}.new")
        try:
            with writing(self.output), successor.open("wb") as stream:
                if self.output.exists():
                    shutil.copymode(self.output, successor)
                rows, errors = write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            self._verify()
            self.record.sha256.append(digest := _digest(successor))
            self._write_record()
            successor.replace(self.output)
        finally:
            successor.unlink(missing_ok=True)
        self.record.sha256, self.record.rows, self.record.errors = [digest], rows, errors
        self.record.is_finished = is_whole or self._was_finished
        self._write_record()

    def close(self) -> None:
        if self._store:
            self._store.close()

    def _verify(self) -> None:
        if not self.output.exists():
            self.record.rows = self.record.errors = 0
        elif _digest(self.output) not in self.record.sha256:
            raise self._was_changed() if self.record.sha256 else self._not_ours()

    def _write_record_if_changed(self) -> None:
        if self.record != self._written:
            self.store.require({name: value for name, value in self.record.job.items() if name != "input"})
            self._write_record()
            self._written = self.record.model_copy(deep=True)


def _store_of(output: Path) -> Path:
    return Path(f"{record_of(output)}.answers")


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
