"""One sheet of an Excel workbook, as the text that its cells would have in a CSV file."""

import datetime
import io
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reading.header import MAX_TITLES, Body, Header, Record, filled_width, find_header
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.reading.opening import open_bytes
from fev4b_vllm.tools.reading.rows import Row, find_key
from fev4b_vllm.tools.reading.sheet_xml import SheetXml

_Sheet = list[Record]  # the rows that aren't empty


class WorkbookReader:
    unit = "row"
    is_table = True

    def __init__(self, path: Path, sheet: str | None, wanted: Sequence[str]) -> None:
        sheets = _read_sheets(path, sheet)
        headers = {
            name: find_header([cells for _, cells in rows[: MAX_TITLES + 1]], wanted) for name, rows in sheets.items()
        }
        fitting = [name for name, header in headers.items() if header is not None]
        if len(fitting) > 1:
            raise InputError(f"{path} has these columns in the sheets {fitting}. Choose one with --sheet.")
        name = next(iter(fitting or sheets))
        titles = headers[name] or 0
        (number, header), *below = sheets[name][titles:]
        body = Body(header, path, self.unit)
        self._records = list(body.records(_with_gaps(number, below)))
        columns = max(filled_width(cells) for _, cells in sheets[name][titles:])
        self._header = Header(header[:columns], wanted)
        self.notes = [f"The sheet {name!r} was read."] if len(sheets) > 1 else []
        if titles:
            self.notes.append(f"Row {number} is the header. The rows above it were skipped.")
        self.notes += body.notes

    def rows(self) -> Iterator[Row]:
        return (Row(number, self._header.fields(cells)) for number, cells in self._records)


def _with_gaps(last: int, rows: _Sheet) -> Iterator[Record]:
    """Yields the rows, with one empty row for each gap in their numbers."""
    for number, cells in rows:
        if number > last + 1:
            yield last + 1, []
        yield number, cells
        last = number


def _read_sheets(path: Path, chosen: str | None) -> dict[str, _Sheet]:
    with open_bytes(path) as stream:
        content = stream.read()
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook, ZipFile(io.BytesIO(content)) as archive:
            sheets = {name: _read_sheet(workbook, archive, name, path) for name in _sheet_names(workbook, path, chosen)}
    except (CalamineError, BadZipFile, zlib.error, ParseError, KeyError, OverflowError, RuntimeError) as error:
        raise InputError(f"{path} can't be read as an Excel workbook: {error}") from None
    if not any(sheets.values()):
        raise InputError(f"{path} has no rows.")
    return {name: rows for name, rows in sheets.items() if rows}


def _sheet_names(workbook: CalamineWorkbook, path: Path, chosen: str | None) -> list[str]:
    if chosen is None:
        shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        return [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == shown]
    if name := find_key(workbook.sheet_names, chosen):
        return [name]
    raise InputError(f"{path} has no sheet {chosen!r}, only {workbook.sheet_names}.")


def _read_sheet(workbook: CalamineWorkbook, archive: ZipFile, name: str, path: Path) -> _Sheet:
    xml = SheetXml(archive, name)
    numbers = xml.close_gaps(f"The sheet {name!r} of {path}")
    # Formatted as dates or times, a huge number overflows in calamine, and a negative one becomes a time of day.
    try:
        first, rows = _values(CalamineWorkbook.from_filelike(xml.workbook()) if numbers else workbook, name)
        read_again = datetime.time in map(type, chain.from_iterable(rows)) and xml.unformat_impossible_dates()
    except OverflowError:
        if not (read_again := xml.unformat_impossible_dates()):
            raise
    if read_again:
        first, rows = _values(CalamineWorkbook.from_filelike(xml.workbook()), name)
    texts = enumerate((list(map(_text, values)) for values in rows), first)
    return [(numbers[index] if numbers else index + 1, cells) for index, cells in texts if filled_width(cells)]


def _values(workbook: CalamineWorkbook, name: str) -> tuple[int, list[list[Any]]]:
    """The index of the first row that holds anything, and the rows from there."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    return sheet.start[0] if sheet.start else 0, sheet.to_python(preserve_errors=True)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")  # Excel has no integers
    return as_text(value)
