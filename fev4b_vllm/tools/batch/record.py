"""The `.resume` record beside an output. Users keep it between releases: a change needs a new `format`."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fev4b_vllm.errors import InputError

AFRESH = "Choose another --output, or delete this one to start again."
GUARDS = "formula guards"  # without this key in a job, the model may have been sent cells with our `'` still in front
RESUMES = "The saved rows are safe. Once it can be written, the same command resumes."

_DEFAULTS = {"sheet": "", "--probabilities flag": "off"}  # assumed for older records, which lack these keys


class Record(BaseModel):
    """Of an output that is appended to, and holds the only copy of its answers."""

    format: Literal["fev4b-batch-1"]
    job: dict[str, str] = {}  # a digest or a name for each thing that must not change
    size: int = 0  # the output's length in bytes, without `pending`
    sha256: str = hashlib.sha256().hexdigest()  # of those bytes
    pending: str = ""  # the text that follows those bytes; any prefix of it may already be in the output
    rows: int = 0  # including the rows in `pending`
    errors: int = 0


class StoreRecord(BaseModel):
    """Of an output that is written whole, from an answer store."""

    format: Literal["fev4b-batch-2"]
    job: dict[str, str] = {}
    sha256: list[str] = []  # of the output; while it is being replaced, of its successor too
    is_finished: bool = False  # no run was cut short since the output was written
    rows: int = 0  # in the output
    errors: int = 0


R = TypeVar("R", Record, StoreRecord)
_ANY_RECORD: TypeAdapter[Record | StoreRecord] = TypeAdapter(
    Annotated[Record | StoreRecord, Field(discriminator="format")]
)


class RecordedOutput(Generic[R]):
    output: Path
    record: R
    how_to_start_again = AFRESH

    def require(self, job: Mapping[str, str]) -> None:
        """Raises if a value differs from the recorded one. A name that the record lacks is added to it."""
        for name, value in job.items():
            if (before := self.record.job.setdefault(name, value)) != value:
                shown = "" if name in ("input", "questions") else f", from {before!r} to {value!r}"
                hint = " If it is a newer export of the same table, add --id-column." if name == "input" else ""
                raise InputError(
                    f"Can't resume {self.output}: the {name} changed{shown}. {self.how_to_start_again}{hint}"
                )

    def _write_record(self) -> None:
        unfinished = Path(f"{record_of(self.output)}.tmp")
        with writing(record_of(self.output)), unfinished.open("wb") as stream:
            stream.write(self.record.model_dump_json().encode())
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(record_of(self.output))

    def _not_ours(self) -> InputError:
        return InputError(f"{self.output} exists, and is never overwritten. {AFRESH}")

    def _was_changed(self) -> InputError:
        return InputError(f"Can't resume {self.output}: it was changed or replaced. {self.how_to_start_again}")


def read_record(output: Path) -> Record | StoreRecord | None:
    try:
        return _ANY_RECORD.validate_json(record_of(output).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(f"{record_of(output)} is not a record that this version can read.") from None


def with_defaults(job: dict[str, str]) -> dict[str, str]:
    return _DEFAULTS | job if job else job


def record_of(output: Path) -> Path:
    return Path(f"{output}.resume")


@contextmanager
def locked(output: Path) -> Iterator[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(f"{record_of(output)}.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing {output}.") from None
    with lock:
        yield


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds the path and advice to an OSError, because the error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"Can't write {path}: {error.strerror or error}. {RESUMES}") from None
