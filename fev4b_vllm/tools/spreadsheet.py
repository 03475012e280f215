"""CSV that a spreadsheet opens as text, never as formulas."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import Any

from fev4b_vllm.tools.reading.header import written_name
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.reading.own_output import guarded, unguarded


def header(names: Iterable[str]) -> str:
    return "\ufeff" + line(map(written_name, names))  # without the BOM, Excel misreads UTF-8


def line(values: Iterable[Any]) -> str:
    written = io.StringIO()
    # All quoted: a spreadsheet that splits at semicolons would otherwise find a formula in the middle of a text.
    csv.writer(written, quoting=csv.QUOTE_ALL).writerow(guarded(as_text(value)) for value in values)
    return written.getvalue()


def split_lines(stream: Iterable[str]) -> Iterator[str]:
    """Yields each record that `line` wrote. A line break after an odd number of quotes is inside a cell."""
    pieces, quotes = [], 0
    for piece in stream:
        pieces.append(piece)
        quotes += piece.count('"')
        if quotes % 2 == 0:
            yield "".join(pieces)
            pieces = []


def cells(written: str) -> list[str]:
    """The texts that `line` or `header` was given."""
    csv.field_size_limit(2**31 - 1)
    return list(map(unguarded, next(csv.reader([written.removeprefix("\ufeff")]))))
