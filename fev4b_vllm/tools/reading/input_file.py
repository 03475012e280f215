"""A file, or a folder of Parquet files, that is read more than once and must be the same each time."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.errors import InputError
from fev4b_vllm.file_version import file_version
from fev4b_vllm.tools.reading.formats import reader_for, reader_for_part
from fev4b_vllm.tools.reading.parts import partition_of, parts_of
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.settings import InputSettings


class InputFile:
    def __init__(self, path: Path, settings: InputSettings, wanted: Sequence[str], limit: int | None = None) -> None:
        """With a `limit`, only about that many rows are read to find out how the file is written."""
        self.path, self._is_folder = path, path.is_dir()
        self._files = [
            _Watched(file, hash_now=limit is None) for file in (parts_of(path) if self._is_folder else [path])
        ]
        with self._unchanged():
            if self._is_folder:
                self.readers = [reader_for_part(f.path, settings, partition_of(f.path, path)) for f in self._files]
            else:
                self.readers = [reader_for(path, settings, wanted, limit)]
        self.is_table = self.readers[0].is_table
        self.notes = [f"{path}: {note}" for note in self.readers[0].notes]
        if len(self._files) > 1:
            self.notes.append(f"{path}: Its {len(self._files)} files were read as one, in the order of their names.")

    def rows(self) -> Iterator[Row]:
        """A folder's rows are numbered consecutively across its files."""
        count = 0
        with self._unchanged():
            for file, reader in zip(self._files, self.readers, strict=True):
                for row in reader.rows():
                    file.require_unchanged()  # after the read, so that no row holds a byte of a later export
                    count += 1
                    yield replace(row, line=count) if self._is_folder else row

    def digest(self) -> str:
        if not self._is_folder:
            return self._files[0].digest()
        listing = (os.fsencode(f"{file.digest()} {file.path.relative_to(self.path)}\n") for file in self._files)
        return hashlib.sha256(b"".join(listing)).hexdigest()

    def place(self, row: Row) -> str:
        return f"{self.readers[0].unit} {row.line}"

    def fault(self, row: Row, cause: object) -> InputError:
        return InputError(f"{self.path} {self.place(row)}: {cause}")

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._require_unchanged()  # if the file changed, report that as the cause
            raise
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()
        if self._is_folder and parts_of(self.path) != [file.path for file in self._files]:
            raise _changed(self.path) from None


class _Watched:
    def __init__(self, path: Path, hash_now: bool) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} must be a regular file, because it is read more than once.")
        self.path = path
        self._version = file_version(path)
        self._digest = self._read_digest() if hash_now else None

    def digest(self) -> str:
        if self._digest is None:
            digest = self._read_digest()
            self.require_unchanged()
            self._digest = digest
        return self._digest

    def require_unchanged(self) -> None:
        with suppress(FileNotFoundError):
            version = file_version(self.path)
            if version == self._version:
                return
            # Both chmod and a copy that restores the old date move only this time. The content tells them apart.
            if version == self._version._replace(status_changed=version.status_changed) and (
                self._digest and self._read_digest() == self._digest
            ):
                self._version = version
                return
        raise _changed(self.path) from None

    def _read_digest(self) -> str:
        with self.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


def _changed(path: Path) -> InputError:
    return InputError(f"{path} changed while it was read.")
