"""Which reader a file needs. Its content counts for more than its name."""

import importlib.util
import mimetypes
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import filetype

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reading.delimited import DelimitedReader
from fev4b_vllm.tools.reading.json_rows import JsonArrayReader, JsonlReader, is_comment
from fev4b_vllm.tools.reading.opening import open_bytes, read_lines
from fev4b_vllm.tools.reading.rows import CONTROL_BYTE, Reader
from fev4b_vllm.tools.settings import InputSettings

_HEAD_BYTES = 8192
_PARQUET = b"PAR1"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_DOCUMENT = re.compile(r"\[\s*[{\]]|\{\s*$")  # an array of objects, or an object over several lines
_OBJECT = re.compile(r'\{\s*"')
_MARKUP = re.compile(r"<(\?xml|!doctype|html)", re.IGNORECASE)


def reader_for(path: Path, settings: InputSettings, wanted: Sequence[str], limit: int | None) -> Reader:
    """`wanted` names the columns that a table's header must have."""
    with open_bytes(path) as stream:
        head = stream.read(_HEAD_BYTES)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    has_control_bytes = bool(CONTROL_BYTE.search(head))
    # A header such as `BMI` begins as a bitmap does, so a signature counts only in what isn't text.
    binary = filetype.guess(head) if has_control_bytes or head.startswith(b"%PDF-") else None

    if binary and (binary.extension == "xlsx" or (binary.extension, suffix) == ("zip", ".xlsx")):
        require_extra("python_calamine", f"{path} is an Excel workbook")
        from fev4b_vllm.tools.reading.workbook import WorkbookReader

        return WorkbookReader(path, settings.sheet, wanted)
    _refuse_sheet(path, settings)
    if head.startswith(_PARQUET) and has_control_bytes:
        return _parquet_reader(path, {})
    if binary:
        raise _unreadable(path, f"a .{binary.extension} file ({binary.mime})")
    if has_control_bytes and suffix not in ("", *_JSON_SUFFIXES, *_TABLE_SUFFIXES):
        raise _unreadable(path, f"a binary {suffix} file")
    return _text_reader(path, suffix, settings, wanted, limit)


def reader_for_part(path: Path, settings: InputSettings, partition: Mapping[str, str | None]) -> Reader:
    """The reader for one file of a folder. Only Parquet is allowed there."""
    with open_bytes(path) as stream:
        if stream.read(len(_PARQUET)) != _PARQUET:
            raise InputError(f"{path} is not Parquet. A folder is read as one table only if all its files are.")
    _refuse_sheet(path, settings)
    return _parquet_reader(path, partition)


def _parquet_reader(path: Path, partition: Mapping[str, str | None]) -> Reader:
    require_extra("pyarrow", f"{path} is Parquet")
    from fev4b_vllm.tools.reading.parquet import ParquetReader

    return ParquetReader(path, partition)


def _refuse_sheet(path: Path, settings: InputSettings) -> None:
    if settings.sheet is not None:
        raise InputError(f"--sheet is for an .xlsx workbook, and {path} is none.")


def _text_reader(path: Path, suffix: str, settings: InputSettings, wanted: Sequence[str], limit: int | None) -> Reader:
    with closing(read_lines(path, settings.encoding)) as lines:
        content = (line.strip() for line in lines if line.strip() and not is_comment(line))
        first, second = next(content, ""), next(content, "")

    if _DOCUMENT.match(first) or _DOCUMENT.match(first + second) or (suffix == ".json" and first.startswith("[")):
        return JsonArrayReader(path, settings.encoding)
    if _OBJECT.match(first):
        is_one_object = suffix == ".json" and not first.endswith("}") and not _OBJECT.match(second)
        return (JsonArrayReader if is_one_object else JsonlReader)(path, settings.encoding)
    if _MARKUP.match(first):
        raise _unreadable(path, "an HTML or XML page")
    if suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and _OBJECT.match(second)):
        return JsonlReader(path, settings.encoding)  # whose first line is broken
    if suffix not in _TABLE_SUFFIXES and (mime := mimetypes.MimeTypes().guess_type(f"file{suffix}")[0]):
        raise _unreadable(path, f"text, named as a {suffix} file ({mime})")
    return DelimitedReader(path, settings, wanted, limit)


def require_extra(module: str, finding: str) -> None:
    if not importlib.util.find_spec(module):
        raise InputError(f'{finding}, which needs an extra. In the checkout, run `pip install ".[tables]"`.')


def _unreadable(path: Path, kind: str) -> InputError:
    return InputError(f"{path} is {kind}. Save it as .csv, .tsv, .jsonl, .json, .parquet or .xlsx.")
