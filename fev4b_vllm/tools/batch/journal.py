"""An output file that survives a kill, with a `.resume` record beside it.

The record is a write-ahead log: rows are saved there before they are appended to the output. So a resumed run can check
that the output is its own and complete a half-written row, and never truncates. To change saved rows, a run writes a
draft in the same way, and then replaces the output with it.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fev4b_vllm.errors import InputError

_SAVE_SECONDS = 1.0
_SAVE_CHARACTERS = 1 << 20
_BASIS = "basis of the draft"
_AFRESH = "Choose another --output, or delete this one to start again."


class Record(BaseModel):
    """Users keep this file between releases: a change needs a new `format`, and a migration."""

    format: Literal["fev4b-batch-1"]
    job: dict[str, str] = {}  # a digest or a name for each thing that must not change
    size: int = 0  # the output's length in bytes, without `pending`
    sha256: str = hashlib.sha256().hexdigest()  # of those bytes
    pending: str = ""  # the text that follows those bytes; any prefix of it may already be in the output
    rows: int = 0  # including the rows in `pending`
    errors: int = 0


def read_record(output: Path) -> Record | None:
    try:
        return Record.model_validate_json(_record_of(output).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(f"{_record_of(output)} is not a record that this version can read.") from None


class Journal:
    def __init__(self, output: Path) -> None:
        self.output = output
        self._unsaved: list[str] = []
        self._unsaved_errors = self._unsaved_characters = 0
        self._saved_at = time.monotonic()
        self._load()

    def require(self, job: Mapping[str, str]) -> None:
        """Raises if a value differs from the recorded one. A name that the record lacks is added to it."""
        for name, value in job.items():
            if (before := self.record.job.setdefault(name, value)) != value:
                shown = "" if name in ("input", "questions") else f", from {before!r} to {value!r}"
                raise InputError(f"Can't resume {self.output}: the {name} changed{shown}. {_AFRESH}")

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
        path = _draft_of(self.output)
        earlier = read_record(path)
        if earlier and earlier.job.get(_BASIS, "").startswith(self.record.sha256):
            draft = self._open_draft(path, header)
            if can_go_on(path):
                return draft
        _delete(path)
        return self._open_draft(path, header)

    def replace_with(self, draft: "Journal") -> None:
        self._verify(self.record)
        del draft.record.job[_BASIS]
        draft.finish()
        draft.output.replace(self.output)
        _record_of(draft.output).replace(_record_of(self.output))  # after a kill here, `_settle_draft` does it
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
            if stored is None:
                raise InputError(f"{self.output} exists, and is never overwritten. {_AFRESH}")
            self._digest = self._verify(stored)
            self.record = stored

    def _verify(self, record: Record) -> "hashlib._Hash":
        digest = _digest_if_as_recorded(self.output, record)
        if digest is None:
            raise InputError(f"Can't resume {self.output}: it was changed or replaced. {_AFRESH}")
        return digest

    def _write_record(self) -> None:
        unfinished = Path(f"{_record_of(self.output)}.tmp")
        with _writing(_record_of(self.output)), unfinished.open("wb") as stream:
            stream.write(self.record.model_dump_json().encode())
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(_record_of(self.output))

    def _append_pending(self) -> None:
        pending = self.record.pending.encode()
        with _writing(self.output), self.output.open("ab") as output:
            written = output.tell() - self.record.size
            if not 0 <= written <= len(pending):
                raise InputError(f"{self.output} was changed during the run. {_AFRESH}")
            output.write(pending[written:])
            output.flush()
            os.fsync(output.fileno())
        self._digest.update(pending)
        self.record.size += len(pending)
        self.record.sha256 = self._digest.hexdigest()
        self.record.pending = ""


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(f"{output}.resume.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing {output}.") from None
    with lock:
        _settle_draft(output)
        yield Journal(output)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Adds the path and advice to an OSError, because the error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        advice = "The saved rows are safe. Once it can be written, the same command resumes."
        raise OSError(f"Can't write {path}: {error.strerror}. {advice}") from None


def _settle_draft(output: Path) -> None:
    """Cleans up the draft that a killed run left, unless it is unfinished and can be resumed."""
    draft = _draft_of(output)
    if output.exists() and draft.exists():
        return
    record = read_record(draft)
    if record and record.rows and output.exists() and _digest_if_as_recorded(output, record):
        _record_of(draft).replace(_record_of(output))
    _delete(draft)


def _delete(draft: Path) -> None:
    _record_of(draft).unlink(missing_ok=True)
    draft.unlink(missing_ok=True)


def _digest_if_as_recorded(output: Path, record: Record) -> "hashlib._Hash | None":
    digest, pending = hashlib.sha256(), record.pending.encode()
    with output.open("rb") as stream:
        while block := stream.read(min(1 << 20, record.size - stream.tell())):
            digest.update(block)
        is_as_recorded = digest.hexdigest() == record.sha256 and pending.startswith(stream.read(len(pending) + 1))
    return digest if is_as_recorded else None


def _record_of(output: Path) -> Path:
    return Path(f"{output}.resume")


def _draft_of(output: Path) -> Path:
    return Path(f"{output}.resume.draft")
