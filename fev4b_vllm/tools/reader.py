"""Streams the rows of a JSONL or CSV file, as people save them."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from fev4b_vllm.api import strict_json
from fev4b_vllm.api.schema import DecisionRequest, validate_request
from fev4b_vllm.errors import InputError, InvalidRequest

_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any]
    error: str | None = None  # why the row can't be used


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def read_rows(path: Path) -> Iterator[Row]:
    """A fault within one row becomes that row's error. One that blurs where rows end is raised."""
    with _open(path) as stream:
        yield from _csv_rows(path, stream) if is_csv(path) else _jsonl_rows(stream)


def count_rows(path: Path) -> int:
    """Reads the whole file, so that a fault in it shows before any work starts."""
    count = sum(1 for _ in read_rows(path))
    if not count:
        raise InputError(f"{path} has no rows.")
    return count


def read_questions(path: Path) -> dict[str, Any]:
    """A map of questions, or a whole request from which they are taken."""
    with _open(path) as stream:
        text = stream.read()
    try:
        questions = strict_json.loads(text)
        if isinstance(questions, dict) and isinstance(inner := questions.get("questions"), dict):
            questions = questions if isinstance(inner.get("type"), str) else inner
        validate_request({"state": "", "questions": questions})
    except InvalidRequest as error:
        raise InputError(f"{path}: {error}") from None
    return dict(questions)


def find_key(keys: Iterable[str], wanted: str) -> str | None:
    """`wanted` itself, or else the only key that differs from it in case or in surrounding spaces."""
    alike = [key for key in keys if key.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def request_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The request in a row, flat or under `request`. Its `model` is left out: the target decides that."""
    request = fields.get("request")
    if not isinstance(request, dict):
        # Other keys of a flat row are the user's own columns, but these would have changed the answer.
        request = {name: fields[name] for name in ("state", "questions", "images", "assets") if name in fields}
    return {name: value for name, value in request.items() if name != "model"}


def checked_request(path: Path, row: Row) -> DecisionRequest:
    if row.error:
        raise InputError(f"{path} line {row.line}: {row.error}")
    try:
        return validate_request(request_of(row.fields))
    except InvalidRequest as error:
        raise InputError(f"{path} line {row.line}: {error}") from None


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} must be a regular file, because it is read more than once.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError:
        with path.open("rb") as lines:
            line = next(number for number, raw in enumerate(lines, 1) if raw.decode(errors="ignore").encode() != raw)
        raise InputError(f"{path} line {line}: not UTF-8. Save the file as UTF-8.") from None


def _jsonl_rows(stream: TextIO) -> Iterator[Row]:
    for number, line in enumerate(stream, 1):
        if not (text := line.strip()):
            continue
        try:
            fields = strict_json.loads(text)
        except InvalidRequest as error:
            yield Row(number, {"unreadable": text}, str(error).removeprefix("request: "))
        else:
            if isinstance(fields, dict):
                yield Row(number, fields)
            else:
                yield Row(number, {"unreadable": text}, "The row is not a JSON object")


def _csv_rows(path: Path, stream: TextIO) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    records = csv.reader(stream, strict=True, **_dialect(stream))
    header: list[str] = []
    line = 1
    try:
        for cells in records:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = _header(path, line, cells)
            else:
                yield _csv_row(line, header, cells)
            line = records.line_num + 1
    except csv.Error as error:
        raise InputError(f'{path} line {line}: broken quoting ({error}). Write a quote in a cell as "".') from None


def _dialect(stream: TextIO) -> dict[str, Any]:
    """As the header shows it. Users' text, which is full of commas, has no say."""

    def header(delimiter: str) -> list[str]:
        stream.seek(0)
        return next((cells for cells in csv.reader(stream, delimiter=delimiter) if "".join(cells).strip()), [])

    delimiter = max(_NO_DELIMITER + _DELIMITERS, key=lambda each: len(header(each)))  # a file of one column has none
    spaced = [name.startswith(" ") for name in header(delimiter)[1:]]
    stream.seek(0)
    return {"delimiter": delimiter, "skipinitialspace": bool(spaced) and all(spaced)}


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    while not cells[-1].strip():
        cells.pop()
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} line {line}: {count} columns are called {name!r}. Rename them.")
    return names


def _csv_row(line: int, header: list[str], cells: list[str]) -> Row:
    # A quoted line break is the same text whichever system saved the file.
    cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
    fields = dict(zip(header, cells + [""] * len(header), strict=False))
    if any(cell.strip() for cell in cells[len(header) :]):
        return Row(line, fields, f"More cells than the header has; is a quote missing? Extra: {cells[len(header) :]}")
    return Row(line, fields)
