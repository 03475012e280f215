"""Finds a text table's header and delimiter. The header decides, because users' text is full of commas."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from fev4b_vllm.tools.reading.header import Record, filled_width, find_header

_NO_DELIMITER = "\udfff"  # for a file of one column: no decoded text holds it
_DELIMITERS = (_NO_DELIMITER, ",", ";", "\t", "|")
_HEAD_LINES = 200
_EXCELS_HINT = re.compile(r'"?sep=([^"\r\n])"?\1*\s*', re.IGNORECASE)


class BrokenQuoting(Exception):
    pass


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    first_line: int = 1
    spaced: bool = False  # a space follows each delimiter
    quotes: bool = True  # quotes enclose cells, and aren't just text
    titles: int = 0  # rows above the header

    def records(self, lines: Iterable[str]) -> Iterator[Record]:
        """The non-empty records from `first_line` on. Broken quoting is tolerated, since the dialect is a guess."""
        return (record for record in self.all_records(lines, strict=False) if filled_width(record[1]))

    def all_records(self, lines: Iterable[str], strict: bool = True) -> Iterator[Record]:
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            islice(lines, self.first_line - 1, None),
            delimiter=self.delimiter,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            strict=strict,
        )
        line = self.first_line
        try:
            for cells in reader:
                yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error as error:
            raise BrokenQuoting(f"line {line}: broken quoting ({error})") from None


def find_dialect(lines: Iterable[str], wanted: Sequence[str]) -> Dialect:
    """The dialect whose header has the wanted columns, or else the one that gives the first row the most cells."""
    head = list(islice(lines, _HEAD_LINES))
    hint = _EXCELS_HINT.fullmatch(head[0])
    dialects = [Dialect(hint[1], 2), Dialect(_NO_DELIMITER, 2)] if hint else map(Dialect, _DELIMITERS)
    readings = [reading for dialect in dialects if (reading := _with_header(dialect, head, wanted))]
    if readings:
        return max(readings, key=lambda reading: _merit(reading, head))
    return find_dialect(head, []) if wanted else Dialect(_NO_DELIMITER)


def _with_header(dialect: Dialect, head: list[str], wanted: Sequence[str]) -> Dialect | None:
    for spaced in (False, True):  # `id, "message"` has the column only once the space is skipped
        records = list(replace(dialect, spaced=spaced).records(head))
        titles = find_header([cells for _, cells in records], wanted) if wanted or not records else 0
        if titles is None:
            continue
        line, header = records[titles]
        if len(header) == 1 and dialect.delimiter != _NO_DELIMITER:
            return None
        names = [name for name in header[1:] if name]
        all_spaced = bool(names) and all(name.startswith(" ") for name in names)
        return Dialect(dialect.delimiter, line, spaced or all_spaced, titles=titles)
    return None


def _merit(dialect: Dialect, head: list[str]) -> tuple[bool, bool, int, float, int]:
    """A sort key. Any text fits one column, so several win, unless most rows don't fit a header under a title."""
    width, *widths = (len(cells) for _, cells in dialect.records(head))
    fitting = widths.count(width) / len(widths) if widths else 0
    is_convincing = width > 1 and (not dialect.titles or fitting > 0.5)
    return is_convincing, width == 1, -dialect.titles, fitting, width
