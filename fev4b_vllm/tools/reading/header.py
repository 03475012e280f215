"""The header of a table or a sheet. Title rows may come before it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import Any, Self

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reading import own_output
from fev4b_vllm.tools.reading.rows import find_key

MAX_TITLES = 10

Cells = Sequence[str]
Record = tuple[int, list[str]]  # its first line, and its cells


class RepeatedName(str):
    """`Labels (2)`, for the second column that is called `Labels`."""

    written: str

    @classmethod
    def of(cls, written: str, taken: set[str]) -> Self:
        name = cls(next(name for number in count(2) if (name := f"{written} ({number})") not in taken))
        name.written = written
        return name


def written_name(name: str) -> str:
    return name.written if isinstance(name, RepeatedName) else name


def distinct_names(written: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    taken = set(written)
    for name in written:
        name = RepeatedName.of(name, taken) if name in names else name
        names[name] = None
        taken.add(name)
    return list(names)


class Header:
    """Gives each cell of a row its column's name. `wanted` are the columns of the state."""

    def __init__(self, cells: Cells, wanted: Sequence[str] = (), may_be_guarded: bool = True) -> None:
        self._is_own, self._may_be_guarded = own_output.is_own(cells), may_be_guarded
        self._names = _names(cells)
        self._wanted = [key for name in wanted if (key := find_key(self._names, name))]

    def fields(self, cells: Iterable[Any]) -> dict[str, Any]:
        fields = dict(zip(self._names, chain(cells, repeat("")), strict=False))
        if self._is_own:
            return own_output.restored(own_output.unguarded_cells(fields) if self._may_be_guarded else fields)
        for name in self._wanted:  # a state is the same whichever system saved the file
            fields[name] = fields[name].replace("\r\n", "\n").replace("\r", "\n")
        return fields


class Body:
    """The rows under a header. Skips empty rows, and the repeated headers of concatenated files."""

    def __init__(self, header: Cells, file: object, unit: str) -> None:
        self._header = [_bare(cell) for cell in header[: filled_width(header)]]
        self._is_one_column = len(header) == 1
        self._file, self._unit = file, unit
        self._notes: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        """Notes for the user on the records that were read so far."""
        return list(self._notes.values())

    def records(self, records: Iterable[Record]) -> Iterator[Record]:
        names, first_empty = {*self._header, ""}, 0
        for line, cells in records:
            width = filled_width(cells)
            # In a file of one column, "" is how a missing value is told from an empty line.
            if not width and not (self._is_one_column and cells == [""]):
                first_empty = first_empty or line
            elif width == len(self._header) and _bare(cells[0]) in names and self._is_header(line, cells[:width]):
                self._note("Rows that repeat the header", line)
            else:
                if first_empty:  # at the end of the file, they shift nothing
                    self._note("Empty rows", first_empty)
                yield line, cells

    def _is_header(self, line: int, cells: Cells) -> bool:
        names = list(map(_bare, cells))
        if names != self._header and sorted(names) == sorted(self._header):
            raise InputError(
                f"{self._file} {self._unit} {line}: a second header has the columns in another order. Split the file."
            )
        return names == self._header

    def _note(self, what: str, line: int) -> None:
        self._notes.setdefault(what, f"{what} were skipped, the first at {self._unit} {line}.")


def filled_width(cells: Cells) -> int:
    """The number of cells up to the last non-blank one. Zero for an empty row."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def find_header(rows: Sequence[Cells], wanted: Sequence[str]) -> int | None:
    """The index of the header among the non-empty rows: it has the wanted columns, and only titles above it."""
    candidates = [
        index
        for index, cells in enumerate(rows[: MAX_TITLES + 1])
        if all(any(find_key([column], name) for column in _names(cells)) for name in wanted)
        and all(_is_title(above, cells) for above in rows[:index])
    ]
    # A title may be the very word that names a column.
    return next((index for index in candidates if not _is_lone(rows[index])), next(iter(candidates), None))


def _names(header: Cells) -> list[str]:
    cells = map(own_output.unguarded, header) if own_output.is_own(header) else header
    return distinct_names([cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)])


def _bare(cell: str) -> str:
    """Strips a concatenated file's byte-order mark, and the quotes after it, which the parser took for text."""
    return (cell[1:].strip('"') if cell.startswith("\ufeff") else cell).strip()


def _is_title(cells: Cells, header: Cells) -> bool:
    return _is_lone(cells) or filled_width(cells) < filled_width(header)


def _is_lone(cells: Cells) -> bool:
    return sum(bool(cell.strip()) for cell in cells) == 1
