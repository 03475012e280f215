"""Finds each input row's answer in the output of an earlier `batch` run.

Usually the nth line belongs to the nth row. But other flags, or another release, may read the input differently: a
value is spelled another way, or a row comes or goes. From the first mismatch on, answers are matched by their request.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from fev4b_vllm.errors import RequestFailed
from fev4b_vllm.tools.batch.output import Fields, LineLayout
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.reading.own_output import guarded, parsed, without_guards
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.source import Source

# The lines may not fit in memory, so this holds their sizes and offsets, by request and last first. None: a failed row.
_Places = dict[bytes, list[tuple[int, int] | None]]


@dataclass
class Review:
    rows: int  # input rows, up to the last one that the output covers
    is_sound: bool = True  # the output has just those rows, each with its answer
    notes: list[str] = field(default_factory=list)


class SavedAnswers:
    def __init__(self, output: Path, source: Source, layout: LineLayout, saw_guards: bool) -> None:
        """`saw_guards`: an earlier release read one of our own tables, and sent the model each cell's leading `'`."""
        self._output, self._source, self._layout, self._saw_guards = output, source, layout, saw_guards
        self._is_in_step = True
        self._left_over = 0

    def review(self, saved_rows: int) -> Review:
        review, doubted, first_doubt = Review(min(saved_rows, self._source.count)), 0, ""
        for number, (row, line) in enumerate(self.by_row(), 1):
            if line is None:
                review.is_sound = False
                continue
            review.rows = max(review.rows, number)
            try:
                self._source.require_readable(row)
            except RequestFailed as error:
                doubted, first_doubt = doubted + 1, first_doubt or f"{self._source.file.place(row)}: {error}"
        review.is_sound &= self._is_in_step
        if doubted:
            review.notes.append(
                f"Saved answers that were kept, although their rows now read as errors: {doubted}. "
                f"They may be wrong. The first is at {first_doubt}."
            )
        if self._left_over:
            review.notes.append(f"Saved answers that were dropped, as no row now asks the same: {self._left_over}.")
        return review

    def is_continued_by(self, draft: Path) -> bool:
        """Whether an earlier repair's draft matches the input as it now reads, and keeps every saved answer."""
        drafted = SavedAnswers(draft, self._source, self._layout, self._saw_guards)
        for (row, new), (_, old) in zip(drafted.by_row(), self.by_row(), strict=False):
            if (old and not new) or (new and not old and row.error):  # a lost answer, or other reading flags
                return False
        return drafted._is_in_step

    def by_row(self) -> Iterator[tuple[Row, str | None]]:
        """Each row with its answered line, if it has one. Rows that weren't reached may be left out."""
        for row, line in self._lines_by_row():
            asked = self._source.asked_fields(row.fields) if self._saw_guards else ()
            yield row, None if any(guarded(text) != text for text in map(as_text, asked)) else line

    def _lines_by_row(self) -> Iterator[tuple[Row, str | None]]:
        layout, rows = self._layout, self._source.rows()
        with self._output.open(encoding="utf-8", newline="\n") as output:
            header, lines = layout.split(output)
            offset = len(header.encode())
            self._is_in_step = header == layout.header
            for line in lines:
                row = next(rows, None)
                if not (row and self._is_in_step and layout.holds(line, row.fields)):
                    self._is_in_step = False
                    places = self._places(header, chain([line], lines), offset)
                    yield from self._by_request(chain([row] if row else [], rows), places, header, output.fileno())
                    return
                yield row, line if layout.has_answer(line) else None
                offset += len(line.encode())

    def _places(self, header: str, lines: Iterable[str], offset: int) -> _Places:
        places = defaultdict(list)
        for line in lines:
            size, (fields, _) = len(line.encode()), self._layout.decode(header, line)
            places[self._key(fields)].append((size, offset) if self._layout.has_answer(line) else None)
            offset += size
        return {key: found[::-1] for key, found in places.items()}

    def _by_request(
        self, rows: Iterable[Row], places: _Places, header: str, descriptor: int
    ) -> Iterator[tuple[Row, str | None]]:
        for row in rows:
            if (found := places.get(self._key(row.fields))) and (place := found.pop()):
                _, answer = self._layout.decode(header, os.pread(descriptor, *place).decode())
                yield row, self._layout.line(row.fields, answer, None)
            else:
                yield row, None
        self._left_over = sum(place is not None for found in places.values() for place in found)

    def _key(self, fields: Fields) -> bytes:
        """Hashes a row's request. A value matches its cell, and `=a` matches `'=a`, which old releases conflated."""
        values = map(parsed, self._source.asked_fields(fields))
        asked = [value if isinstance(value, dict | list) else without_guards(as_text(value)) for value in values]
        return hashlib.sha256(json.dumps(asked).encode()).digest()
