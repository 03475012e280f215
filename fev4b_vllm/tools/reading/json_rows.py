"""JSONL, and JSON arrays."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from fev4b_vllm.api import strict_json
from fev4b_vllm.errors import InputError, InvalidRequest
from fev4b_vllm.tools.reading.opening import read_lines
from fev4b_vllm.tools.reading.rows import Row

UNREADABLE = "unreadable"

_encode = json.JSONEncoder(ensure_ascii=False).encode  # json.dumps would make an encoder for each value
_BETWEEN_MEMBERS = re.compile(r"[\s,]*")


class Number(float):
    """A float that remembers its original text, which `repr` can't always reproduce."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number


def finite(number: float) -> float | str | None:
    """JSON has only finite numbers. NaN, which pandas writes for a missing value, becomes None, and infinity text."""
    return number if math.isfinite(number) else None if math.isnan(number) else json.dumps(number)


def loads(text: str) -> Any:
    return strict_json.loads(text, parse_float=Number, parse_constant=lambda name: finite(float(name)))


def dumps(value: Any) -> str:
    """As json.dumps, but a `Number` keeps its digits."""
    if type(value) is float and math.isfinite(value):  # most of an answer, for which the encoder is slow to set up
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(key)}: {dumps(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumps, value)) + "]"
    return value.written if isinstance(value, Number) else _encode(value)


def as_text(value: Any) -> str:
    """The value as a table's cell would hold it."""
    return "" if value is None else value if isinstance(value, str) else dumps(value)


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


class JsonlReader:
    unit = "line"
    is_table = False
    notes = ()

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding = path, encoding

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(read_lines(self._path, self._encoding), 1):
            if (text := line.strip()) and not is_comment(text):
                yield _parsed_row(number, text)


class JsonArrayReader:
    """Holds the whole file in memory. An object that stands alone is one row."""

    unit = "row"
    is_table = False
    notes = ()

    def __init__(self, path: Path, encoding: str) -> None:
        text = "".join("\n" if is_comment(line) else line for line in read_lines(path, encoding))
        try:
            document = loads(text)
            self._rows = [_row(*pair) for pair in enumerate(document if isinstance(document, list) else [document], 1)]
        except InvalidRequest as error:
            try:
                self._rows = [_parsed_row(*pair) for pair in enumerate(_members(text), 1)]
            except (ValueError, RecursionError):
                raise InputError(f"{path}: {_cause(error)}") from None

    def rows(self) -> Iterator[Row]:
        return iter(self._rows)


def _members(text: str) -> Iterator[str]:
    """Yields the text of each array member, so that a fault such as a repeated key fails only its own row."""
    decoder = json.JSONDecoder(parse_int=str)
    document, end = decoder.decode(text), text.find("[") + 1
    if not isinstance(document, list):
        raise ValueError
    for _ in document:
        start = _BETWEEN_MEMBERS.match(text, end).end()  # type: ignore[union-attr]
        end = decoder.raw_decode(text, start)[1]
        yield text[start:end]


def _parsed_row(line: int, text: str) -> Row:
    try:
        return _row(line, loads(text))
    except InvalidRequest as error:
        return Row(line, {UNREADABLE: text}, _cause(error))


def _row(line: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(line, value)
    return Row(line, {UNREADABLE: dumps(value)}, "The row is not a JSON object")


def _cause(error: InvalidRequest) -> str:
    return str(error).removeprefix("request: ")
