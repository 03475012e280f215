"""Edits a copy of a sheet where calamine couldn't read it as it is."""

import io
import re
from xml.etree import ElementTree
from zipfile import ZipFile

from fev4b_vllm.errors import InputError

_CELL = re.compile(rb"""<(?:\w+:)?c(?:\s[^>]*?)??\sr=["']([A-Z]+)([0-9]+)["'][^>]*(?<!/)>""")  # unless it is empty
_CELL_WITHOUT_PLACE = re.compile(rb"<(?:\w+:)?c(?![^>]*\sr=)[\s/>]")
_STYLE_OF_NO_DATE = re.compile(
    rb"""\ss=["']\d+["'](?=[^>]*>(?:<f[^>]*>(?:[^<]*</f>)?)?<v>(?:-|\d{10}|[\d.]+[eE][^-]))"""
)
_FEW_PLACES = 10_000
_MANY_PLACES = 8_000_000
_PLACES_PER_CELL = 100


class SheetXml:
    def __init__(self, archive: ZipFile, name: str) -> None:
        self._archive, self._member = archive, _member_of(archive, name)
        self._edited: bytes | None = None

    def close_gaps(self, where: str) -> list[int] | None:
        """Removes the empty rows and columns if they are many, and then returns the other rows' original numbers.

        calamine allocates 32 bytes for each cell of a sheet's bounding box, and aborts the process if that fails.
        """
        xml, used_columns, used_rows, cells = self._read(), set(), set(), 0
        for cell in _CELL.finditer(xml):
            used_columns.add(cell[1])
            used_rows.add(cell[2])
            cells += 1
        if not cells:
            return None
        columns, rows = sorted(used_columns, key=_number), sorted(used_rows, key=int)
        places, needed = _number(columns[-1]) * int(rows[-1]), len(columns) * len(rows)
        can_close = places > max(_FEW_PLACES, 2 * needed) and not _CELL_WITHOUT_PLACE.search(xml)
        if (needed if can_close else places) > max(_MANY_PLACES, _PLACES_PER_CELL * cells):
            raise InputError(
                f"{where} is nearly empty, but reaches to column {columns[-1].decode()} and row {rows[-1].decode()}. "
                "Delete the cells outside the table, or choose another sheet with --sheet."
            )
        if not can_close:
            return None

        new_columns = {column: _letters(number) for number, column in enumerate(columns, 1)}
        new_rows = {row: b"%d" % number for number, row in enumerate(rows, 1)}

        def moved(cell: re.Match[bytes]) -> bytes:
            place = new_columns[cell[1]] + new_rows[cell[2]]
            return xml[cell.start() : cell.start(1)] + place + xml[cell.end(2) : cell.end()]

        self._edited = _CELL.sub(moved, xml)
        return list(map(int, rows))

    def unformat_impossible_dates(self) -> bool:
        """Removes the format from negative and huge numbers, which can't be dates. False if there are none."""
        self._edited, count = _STYLE_OF_NO_DATE.subn(b"", self._read())
        return count > 0

    def workbook(self) -> io.BytesIO:
        with ZipFile(content := io.BytesIO(), "w") as copy:
            for name in dict.fromkeys(self._archive.namelist()):
                copy.writestr(name, self._read() if name == self._member else self._archive.read(name))
        content.seek(0)
        return content

    def _read(self) -> bytes:
        return self._edited or self._archive.read(self._member)


def _member_of(archive: ZipFile, sheet: str) -> str:
    members = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
    book = ElementTree.fromstring(archive.read(members["xl/workbook.xml"]))
    links = ElementTree.fromstring(archive.read(members["xl/_rels/workbook.xml.rels"]))
    entry = {each.get("name"): each.attrib for each in book.iterfind(".//{*}sheet")}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in entry.items()}["id"]
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return members["xl/" + target.lower().removeprefix("/").removeprefix("xl/")]


def _number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _letters(number: int) -> bytes:
    return _letters((number - 1) // 26) + bytes([ord("A") + (number - 1) % 26]) if number else b""
