"""Answers under a hash of their request, in SQLite. A row that changes has another hash, so no answer can go stale.

The tables and the hash belong to the format `fev4b-batch-2`, which later releases must read.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.batch.record import RESUMES

_SET_UP = """
PRAGMA locking_mode = EXCLUSIVE;  -- the log then needs no shared memory, which a network drive lacks
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;  -- a commit survives a kill, and doesn't wait for the disk
CREATE TABLE IF NOT EXISTS outcomes (request BLOB NOT NULL UNIQUE, answer TEXT, error TEXT);
CREATE TABLE IF NOT EXISTS job (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""
_ADD = """
INSERT INTO outcomes VALUES (?, ?, ?)
ON CONFLICT (request) DO UPDATE SET answer = excluded.answer, error = excluded.error WHERE answer IS NULL
"""


class Outcome(NamedTuple):
    request: bytes  # from `key_of`
    answer: str | None  # JSON
    error: str | None


def key_of(request: DecisionRequest, has_own_questions: bool) -> bytes:
    """Questions that all rows share are left out, since the record has their hash."""
    own = request.model_dump(include={"questions"}, exclude_unset=True) if has_own_questions else None
    return hashlib.sha256(json.dumps([request.model, request.state, own]).encode()).digest()


class AnswerStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._database = sqlite3.connect(path)
            self._database.executescript(_SET_UP)
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from None

    def require(self, job: Mapping[str, str]) -> None:
        """Raises if the answers are another job's, as after an output and its record were moved without their store."""
        try:
            with self._database:
                self._database.executemany("INSERT OR IGNORE INTO job VALUES (?, ?)", job.items())
                for name, value in self._database.execute("SELECT * FROM job").fetchall():
                    if job.get(name, value) != value:
                        raise InputError(
                            f"{self._path} has the answers of another run, which differs in the {name}. "
                            "Put this output's own store there, or delete that file to have every row asked again."
                        )
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from None

    def find(self, request: bytes) -> Outcome | None:
        try:
            found = self._database.execute("SELECT * FROM outcomes WHERE request = ?", (request,)).fetchone()
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from None
        return Outcome(*found) if found else None

    def add(self, outcomes: Iterable[Outcome]) -> None:
        """Commits all or none. An answer is never replaced."""
        try:
            with self._database:
                self._database.executemany(_ADD, outcomes)
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from None

    def close(self) -> None:
        self._database.close()

    def _explained(self, error: sqlite3.DatabaseError) -> Exception:
        if isinstance(error, sqlite3.OperationalError):
            return OSError(f"Can't write {self._path}: {error}. {RESUMES}")
        return InputError(f"{self._path} is damaged: {error}. Delete it to have every row asked again.")


def delete_store(path: Path) -> None:
    Path(f"{path}-wal").unlink(missing_ok=True)
    path.unlink(missing_ok=True)
