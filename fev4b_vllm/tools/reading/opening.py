"""A file's bytes and lines, unpacked if it is gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from fev4b_vllm.errors import InputError


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as stream:
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if stream.peek().startswith(b"\x1f\x8b") else stream
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}") from None


def read_lines(path: Path, encoding: str) -> Generator[str]:
    """Yields lines with their endings. Only \\n and \\r end a line."""
    try:
        yield from _decoded(path, encoding, "strict")
    except UnicodeDecodeError:
        marked = (number for number, line in enumerate(_decoded(path, encoding, "replace"), 1) if "\ufffd" in line)
        raise InputError(
            f"{path} line {next(marked, 1)}: not {encoding}. Name the file's encoding with --encoding. "
            "Excel on Windows writes cp1252 for a western CSV, and utf-16 for Unicode text."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding}: {error}. Check --encoding.") from None


def _decoded(path: Path, encoding: str, errors: str) -> Iterator[str]:
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, errors, newline="") as lines:
        yield lines.readline().removeprefix(codecs.BOM_UTF8.decode())
        yield from lines
