"""An output file that survives a kill, with a `.resume` record beside it.

Rows are saved in the record before they are appended to the output. So a resumed run can prove that the output is its
own, completes a half-written row, and never has to cut anything off.
"""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fev4b_vllm.errors import InputError

_SAVE_SECONDS = 1
_SAVE_CHARACTERS = 1 << 20
_AFRESH = "Choose another --output, or delete this one to start again."


class Record(BaseModel):
    """Users keep this file between releases: a change needs a new `format`, and a migration."""

    format: Literal["fev4b-batch-1"]
    job: dict[str, str] = {}  # a digest or a name for each thing that must not change
    size: int = 0  # of the output, in bytes, without `pending`
    sha256: str = hashlib.sha256().hexdigest()  # of those bytes
    pending: str = ""  # what follows them; the output may have any prefix of it
    rows: int = 0  # with those in `pending`
    errors: int = 0


class Journal:
    def __init__(self, output: Path) -> None:
        self._output = output
        self._path = Path(f"{output}.resume")
        self._digest = hashlib.sha256()
        self._unsaved: list[str] = []
        self._unsaved_characters = 0
        self._saved_at = time.monotonic()
        self.record = Record(format="fev4b-batch-1")
        stored = self._read_record()
        if output.exists():
            if stored is None:
                raise InputError(f"{output} exists, and is never overwritten. {_AFRESH}")
            self._verify(stored)
            self.record = stored

    def require(self, job: Mapping[str, str]) -> None:
        for name, value in job.items():
            if self.record.job.setdefault(name, value) != value:
                raise InputError(f"Can't resume {self._output}: the {name} changed. {_AFRESH}")

    def begin(self, header: str) -> None:
        if not self._output.exists():
            self.record.pending = header
            self._write_record()
        self._append_pending()

    def add(self, line: str, failed: bool) -> None:
        self._unsaved.append(line)
        self._unsaved_characters += len(line)
        self.record.rows += 1
        self.record.errors += failed
        if time.monotonic() - self._saved_at > _SAVE_SECONDS or self._unsaved_characters > _SAVE_CHARACTERS:
            self.save()

    def save(self) -> None:
        self.record.pending += "".join(self._unsaved)
        self._unsaved, self._unsaved_characters = [], 0
        self._write_record()
        self._append_pending()
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self.save()
        self._write_record()  # now without a copy of the last rows

    def _read_record(self) -> Record | None:
        try:
            return Record.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(
                f"{self._path} is not a record that this version wrote. Choose another --output."
            ) from None

    def _verify(self, record: Record) -> None:
        pending = record.pending.encode()
        with self._output.open("rb") as output:
            while block := output.read(min(1 << 20, record.size - output.tell())):
                self._digest.update(block)
            if self._digest.hexdigest() != record.sha256 or not pending.startswith(output.read(len(pending) + 1)):
                raise InputError(f"Can't resume {self._output}: it was changed or replaced. {_AFRESH}")

    def _write_record(self) -> None:
        draft = Path(f"{self._path}.tmp")
        with draft.open("wb") as stream:
            stream.write(self.record.model_dump_json().encode())
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(self._path)

    def _append_pending(self) -> None:
        pending = self.record.pending.encode()
        with self._output.open("ab") as output:
            written = output.tell() - self.record.size
            if not 0 <= written <= len(pending):
                raise InputError(f"{self._output} was changed during the run. {_AFRESH}")
            output.write(pending[written:])
            output.flush()
            os.fsync(output.fileno())
        self._digest.update(pending)
        self.record.size += len(pending)
        self.record.sha256 = self._digest.hexdigest()
        self.record.pending = ""


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    try:
        lock = FileLock(f"{output}.resume.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing {output}.") from None
    with lock:
        yield Journal(output)
