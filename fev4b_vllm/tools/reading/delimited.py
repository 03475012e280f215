"""CSV, TSV and their like. A row whose cells may have shifted is an error, never a guess."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice
from pathlib import Path

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reading.dialect import BrokenQuoting, Dialect, find_dialect
from fev4b_vllm.tools.reading.header import Body, Header, Record, filled_width
from fev4b_vllm.tools.reading.opening import read_lines
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.settings import InputSettings

_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')
_SURVEY_MARGIN = 10_000  # records that are surveyed beyond a limit, since a few rows say little about the dialect


@dataclass
class _Survey:
    """What one pass over the whole file found, with one dialect."""

    header: list[str] = field(default_factory=list)
    widths: Counter[int] = field(default_factory=Counter)  # rows, by their number of cells
    filled: Counter[int] = field(default_factory=Counter)  # by number of cells, the largest filled width
    spanning_cells: int = 0  # cells that hold a line break
    first_spanning_line: int = 0
    broken_quoting: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        """The number of cells in a valid row. The header and the rows may differ in their trailing separators."""
        named, written = filled_width(self.header), len(self.header)
        if len(self.widths) == 1 and max(self.widths) > written >= max(self.filled.values()):
            return max(self.widths)
        return max(range(written, named - 1, -1), key=lambda width: self.widths[width] + (width == written))

    @property
    def misfits(self) -> int:
        return self.widths.total() - self.widths[self.width]


class DelimitedReader:
    unit = "line"
    is_table = True

    def __init__(self, path: Path, settings: InputSettings, wanted: Sequence[str], limit: int | None) -> None:
        self._path, self._settings = path, settings
        self._surveyed = None if limit is None else limit + _SURVEY_MARGIN
        self.notes: list[str] = []
        self._dialect = find_dialect(read_lines(path, settings.encoding), wanted)
        if settings.quotes is not None:
            self._dialect = replace(self._dialect, quotes=settings.quotes)
        elif self._dialect.delimiter == "\t" and self._quotes_are_text():
            self._dialect = replace(self._dialect, quotes=False)
            self.notes.append("Quotes were read as text, and each line as a row. If they enclose cells, add --quotes.")

        survey = self._survey(self._dialect)
        if survey.broken_quoting:
            raise self._broken(survey.broken_quoting)
        if not survey.header:
            raise InputError(f"{path} has no rows.")
        self._width, self._written_header = survey.width, survey.header
        self._columns = max(filled_width(survey.header), *(survey.filled[width] for width in range(self._width + 1)))
        self._header = Header([*survey.header, *[""] * self._columns][: self._columns], wanted)
        if self._dialect.titles:
            self.notes.append(f"Line {self._dialect.first_line} is the header. The lines above it were skipped.")
        if survey.spanning_cells:
            self.notes.append(
                f"Cells that span lines: {survey.spanning_cells}, the first from line {survey.first_spanning_line}. "
                "If each line is a row, add --no-quotes."
            )
        self.notes += survey.notes

    def rows(self) -> Iterator[Row]:
        records = self._records(self._dialect)
        next(records, None)
        try:
            for line, cells in Body(self._written_header, self._path, self.unit).records(records):
                yield Row(line, self._header.fields(cells), self._misfit(cells))
        except BrokenQuoting as error:  # beyond the survey
            raise self._broken(error) from None

    def _broken(self, cause: object) -> InputError:
        return InputError(
            f'{self._path} {cause}. Write a quote in a cell as "". If no cell is quoted, add --no-quotes.'
        )

    def _misfit(self, cells: list[str]) -> str | None:
        if len(cells) < self._width and not self._settings.pad_rows:
            return (
                f"Fewer cells than the header ({len(cells)} of {self._width}); is a line break not quoted? "
                "If the row only lacks its last cells, add --pad-rows"
            )
        # One cell too many on every row is a closing separator, unless a sentence was cut at its comma.
        is_cut = len(cells) > len(self._written_header) and any(cell.startswith(" ") for cell in cells[1:])
        if len(cells) > self._width or is_cut:
            return f"More cells than the header; is a separator not quoted? Extra: {cells[self._columns :]}"
        return None

    def _quotes_are_text(self) -> bool:
        """Spreadsheets quote the cells of a TSV file as in CSV. Databases and scripts only join them with tabs."""
        unquoted = replace(self._dialect, quotes=False)
        has_strays = shows_quoting = False
        for line, cells in islice(self._records(unquoted), self._surveyed):
            for cell in filter(lambda cell: '"' in cell, cells):
                has_strays |= not _QUOTED_CELL.fullmatch(cell)
                shows_quoting |= '""' in cell or line == unquoted.first_line
        if not has_strays:
            return False
        as_text, as_quoted = self._survey(unquoted), self._survey(self._dialect)
        if as_quoted.broken_quoting:
            return not as_text.misfits
        if as_text.misfits == as_quoted.misfits:
            return not shows_quoting and as_text.width <= as_quoted.width  # if wider, a quoted tab was split
        return as_text.misfits < as_quoted.misfits

    def _survey(self, dialect: Dialect) -> _Survey:
        survey, records = _Survey(), islice(self._records(dialect), self._surveyed)
        try:
            _, survey.header = next(records, (0, []))
            body = Body(survey.header, self._path, self.unit)
            for line, cells in body.records(records):
                survey.widths[len(cells)] += 1
                survey.filled[len(cells)] = max(survey.filled[len(cells)], filled_width(cells))
                if spanning := sum("\n" in cell or "\r" in cell for cell in cells):
                    survey.spanning_cells += spanning
                    survey.first_spanning_line = survey.first_spanning_line or line
            survey.notes = body.notes
        except BrokenQuoting as error:
            survey.broken_quoting = str(error)
        return survey

    def _records(self, dialect: Dialect) -> Iterator[Record]:
        """The file's records, from the header on."""
        records = dialect.all_records(read_lines(self._path, self._settings.encoding))
        return dropwhile(lambda record: not filled_width(record[1]), records)
