"""What our CSV files add to their cells, and how it is taken off when they are read again."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from fev4b_vllm.api.media import MEDIA_FIELDS
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.tools.reading import json_rows

PARQUET_MARK = b"fev4b-vllm"  # a key in the metadata of our Parquet files, whose text has no guards
JSON_COLUMNS = "fev_json_columns"  # names the cells of its row that hold an object or an array, and not just text

_STRUCTURED = ("request", "questions", "labels", "expected", *MEDIA_FIELDS)  # parsed even if not listed there
_FORMULA = re.compile(r"'*([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-](\d+([.,]\d+)*|[.,]\d+)([eE][+-]?\d+)?%?")
_OF_MISTAKES = {"line", "question", "answer", "probability", "failure"}  # columns of eval's list


def guarded(text: str) -> str:
    """Puts `'` before a formula. Text that already looks guarded gets one too, or reading would strip its own `'`."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def without_guards(text: str) -> str:
    return text.lstrip("'") if _FORMULA.match(text) else text


def is_own(header: Iterable[str]) -> bool:
    """Whether batch or eval wrote this table. Only column names count, since they survive a spreadsheet's save."""
    names = {name.strip().lower() for name in header}
    questions = (name.removesuffix(".answer") for name in names if name.endswith(".answer"))
    has_answers = any(f"{question}.probability" in names or f"{question}.noul" in names for question in questions)
    return has_answers or names >= _OF_MISTAKES


def json_columns(fields: Mapping[str, Any]) -> list[str]:
    return [name for name, value in fields.items() if isinstance(value, dict | list)]


def unguarded_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    return {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}


def restored(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Parses the cells that hold an object or an array."""
    fields = dict(cells)
    listed = parsed(fields.get(JSON_COLUMNS))
    for name in listed if isinstance(listed, list) else ():
        if isinstance(name, str) and name in fields:
            fields[name] = parsed(fields[name])
    for name in fields.keys() & _STRUCTURED:
        if json_rows.as_text(value := parsed(fields[name])) == fields[name]:  # else it would be written differently
            fields[name] = value
    return fields


def parsed(cell: Any) -> Any:
    """The object or array that a cell spells, or else the cell."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(InvalidRequest):
            return json_rows.loads(cell)
    return cell
