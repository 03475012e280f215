"""`--id-column`: checks the ids, and finds the output's rows that have left the export."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reading.input_file import InputFile
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.reading.rows import Row
from fev4b_vllm.tools.settings import InputSettings
from fev4b_vllm.tools.source import Source, value_of


def check_ids(source: Source, column: str, output: Path | None) -> list[str]:
    """`output` is an earlier run's, which this run will replace. Returns notes for the user, for once it has."""
    try:
        with closing(sqlite3.connect("")) as ids:  # a temporary file, since the ids may not fit in memory
            ids.execute("CREATE TABLE ids (id, is_checked, line, PRIMARY KEY (id, is_checked)) WITHOUT ROWID")
            _add_distinct(ids, source, column)
            return _compare(ids, source, column, output) if output else []
    except sqlite3.OperationalError as error:
        raise OSError(f"Can't keep the ids in a temporary file: {error}. Set TMPDIR to a folder with room.") from None


def _add_distinct(ids: sqlite3.Connection, source: Source, column: str) -> None:
    for row, name in _with_ids(source.rows(), column):
        is_new = ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", (name, not row.error, row.line)).rowcount
        if row.error:  # its cells may have shifted, and it gets no answer
            continue
        if not name:
            raise source.file.fault(row, f"the id in {column!r} is empty. --id-column needs an id in every row.")
        if not is_new:
            first = source.file.place(replace(row, line=_line_of(ids, name) or 0))
            raise source.file.fault(row, f"the id {name!r} is also in {first}. --id-column needs distinct ids.")


def _compare(ids: sqlite3.Connection, source: Source, column: str, output: Path) -> list[str]:
    stayed, left, example = 0, 0, ""
    for _, name in _with_ids(InputFile(output, InputSettings.of(), []).rows(), column):
        if name and _line_of(ids, name) is not None:
            stayed += 1
        elif name:
            left, example = left + 1, example or name
    if left and source.is_cut:
        raise InputError(f"--limit would take the row {example!r} out of {output}. Try it with another --output.")
    if not stayed:
        raise InputError(
            f"{source.file.path} has none of the ids in {output}, whose rows would all be dropped. "
            "Check the input and --id-column, or choose another --output."
        )
    note = f"Ids that have left the input, and so leave the output: {left}. The first is {example!r}."
    return [note] if left else []


def _with_ids(rows: Iterable[Row], column: str) -> Iterator[tuple[Row, str]]:
    return ((row, as_text(value_of(row.fields, column)).strip()) for row in rows)


def _line_of(ids: sqlite3.Connection, name: str) -> int | None:
    found = ids.execute("SELECT line FROM ids WHERE id = ? ORDER BY is_checked DESC", (name,)).fetchone()
    return int(found[0]) if found else None
