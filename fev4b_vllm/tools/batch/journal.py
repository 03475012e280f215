"""An output file that survives a kill, with a `.resume` record beside it.

The record is a write-ahead log: rows are saved there before they are appended to the output. So a resumed run can check
that the output is its own and complete a half-written row, and never truncates. To change saved rows, a run writes a
draft in the same way, and then replaces the output with it.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.batch.record import AFRESH, Record, RecordedOutput, read_record, record_of, writing

__all__ = ["Journal", "delete_draft", "draft_of", "open_journal", "read_record"]

_SAVE_SECONDS = 1.0
_SAVE_CHARACTERS = 1 << 20
_BASIS = "basis of the draft"


class Journal(RecordedOutput[Record]):
    def __init__(self, output: Path) -> None:
        self.output = output
        self._unsaved: list[str] = []
        self._unsaved_errors = self._unsaved_characters = 0
        self._saved_at = time.monotonic()
        self._load()

    def begin(self, header: str) -> None:
        if not self.output.exists():
            self.record.pending = header
            self._write_record()
        self._append_pending()

    def add(self, line: str, failed: bool) -> None:
        self._unsaved.append(line)
        self._unsaved_errors += failed
        self._unsaved_characters += len(line)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at > _SAVE_SECONDS or self._unsaved_characters > _SAVE_CHARACTERS

    def save(self) -> None:
        self.record.pending += "".join(self._unsaved)
        self.record.rows += len(self._unsaved)
        self.record.errors += self._unsaved_errors
        self._unsaved, self._unsaved_errors, self._unsaved_characters = [], 0, 0
        self._write_record()
        self._append_pending()
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self.save()
        self._write_record()  # now without a copy of the last rows

    def draft(self, header: str, can_go_on: Callable[[Path], bool]) -> "Journal":
        """Opens a draft. An earlier run's draft resumes if it was made from this output, and `can_go_on` agrees."""
        path = draft_of(self.output)
        earlier = read_record(path)
        if earlier and earlier.job.get(_BASIS, "").startswith(self.record.sha256):
            draft = self._open_draft(path, header)
            if can_go_on(path):
                return draft
        delete_draft(path)
        return self._open_draft(path, header)

    def replace_with(self, draft: "Journal") -> None:
        self._verify(self.record)
        del draft.record.job[_BASIS]
        draft.finish()
        draft.output.replace(self.output)
        record_of(draft.output).replace(record_of(self.output))  # after a kill here, `_settle_draft` does it
        self._load()

    def _open_draft(self, path: Path, header: str) -> "Journal":
        draft = Journal(path)
        draft.record.job[_BASIS] = self.record.sha256
        draft.require(self.record.job)
        draft.begin(header)
        shutil.copymode(self.output, draft.output)
        return draft

    def _load(self) -> None:
        self._digest = hashlib.sha256()
        self.record = Record(format="fev4b-batch-1")
        stored = read_record(self.output)
        if self.output.exists():
            if not isinstance(stored, Record):
                raise self._not_ours()
            self._digest = self._verify(stored)
            self.record = stored

    def _verify(self, record: Record) -> "hashlib._Hash":
        digest = _digest_if_as_recorded(self.output, record)
        if digest is None:
            raise self._was_changed()
        return digest

    def _append_pending(self) -> None:
        pending = self.record.pending.encode()
        with writing(self.output), self.output.open("ab") as output:
            written = output.tell() - self.record.size
            if not 0 <= written <= len(pending):
                raise InputError(f"{self.output} was changed during the run. {AFRESH}")
            output.write(pending[written:])
            output.flush()
            os.fsync(output.fileno())
        self._digest.update(pending)
        self.record.size += len(pending)
        self.record.sha256 = self._digest.hexdigest()
        self.record.pending = ""


def open_journal(output: Path) -> Journal:
    _settle_draft(output)
    return Journal(output)


def _settle_draft(output: Path) -> None:
    """Cleans up the draft that a killed run left, unless it is unfinished and can be resumed."""
    draft = draft_of(output)
    if output.exists() and draft.exists():
        return
    record = read_record(draft)
    if isinstance(record, Record) and record.rows and output.exists() and _digest_if_as_recorded(output, record):
        record_of(draft).replace(record_of(output))
    delete_draft(draft)


def delete_draft(draft: Path) -> None:
    record_of(draft).unlink(missing_ok=True)
    draft.unlink(missing_ok=True)


def _digest_if_as_recorded(output: Path, record: Record) -> "hashlib._Hash | None":
    digest, pending = hashlib.sha256(), record.pending.encode()
    with output.open("rb") as stream:
        while block := stream.read(min(1 << 20, record.size - stream.tell())):
            digest.update(block)
        is_as_recorded = digest.hexdigest() == record.sha256 and pending.startswith(stream.read(len(pending) + 1))
    return digest if is_as_recorded else None


def draft_of(output: Path) -> Path:
    return Path(f"{output}.resume.draft")
