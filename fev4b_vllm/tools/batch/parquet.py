"""Parquet output: the input's columns with their types, and then a typed column for each part of an answer."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.batch.output import Result, TableLayout
from fev4b_vllm.tools.reading.json_rows import as_text
from fev4b_vllm.tools.reading.own_output import PARQUET_MARK
from fev4b_vllm.tools.reading.parquet import ParquetReader
from fev4b_vllm.tools.reading.rows import find_key
from fev4b_vllm.tools.source import Source

_BATCH_ROWS = 256
_ROW_GROUP_BYTES = 16 << 20  # a row group is held in memory until it is written
_ANSWER_TYPES = {"noul": "bool", "choice": "string", "score": "int64"}
# Other keys are dropped. Spark, for one, would go by its own copy of the schema, and hide our columns.
_KEPT_METADATA = (b"pandas", b"huggingface", b"geo")


class ParquetLayout(TableLayout):
    def __init__(self, source: Source, probabilities: bool) -> None:
        self._path = source.file.path
        self._parts = [reader for reader in source.file.readers if isinstance(reader, ParquetReader)]
        lists_json = source.has_structured_states and not self._parts
        super().__init__(source.columns, source.all_questions(), probabilities, lists_json)
        self._int96_unit = "ns" if all(part.fits_nanoseconds() for part in self._parts) else "us"
        self._kept = self._common_schema() if self._parts else _inferred_schema(source, self._names_before_answers())
        types = [_answer_type(part, kinds) for (_, part), kinds in self._answer_columns.items()]
        self._added = pyarrow.schema(
            zip(self._names[len(self._names_before_answers()) :], [*types, "string"], strict=True)
        )

    def write(self, stream: IO[bytes], results: Iterable[Result]) -> None:
        schema = pyarrow.schema([*self._kept, *self._added], {**(self._kept.metadata or {}), PARQUET_MARK: b"batch"})
        batches = (
            pyarrow.record_batch([*kept, *_arrays(map(self._added_cells, chunk), self._added)], schema=schema)
            for kept, chunk in (self._copied if self._parts else self._converted)(iter(results))
        )
        try:
            with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
                for group in _row_groups(batches):
                    writer.write_table(pyarrow.Table.from_batches(group))
        except pyarrow.ArrowException as error:
            raise self._unfit(error) from None

    def _names_before_answers(self) -> list[str]:
        return self._names[: len(self._columns) + self._lists_json]

    def _added_cells(self, result: Result) -> list[Any]:
        return [*self._answer_cells(result.answer), result.error]

    def _converted(self, results: Iterator[Result]) -> Iterator[tuple[list[Any], list[Result]]]:
        while chunk := list(islice(results, _BATCH_ROWS)):
            yield _arrays((self._cells(result.fields) for result in chunk), self._kept), chunk

    def _copied(self, results: Iterator[Result]) -> Iterator[tuple[list[Any], list[Result]]]:
        for arrays in chain.from_iterable(part.batches(self._int96_unit) for part in self._parts):
            chunk = list(islice(results, len(next(iter(arrays.values())))))
            if not chunk:  # --limit is reached
                return
            yield [_fitted(arrays.get(field.name), field.type, len(chunk)) for field in self._kept], chunk

    def _common_schema(self) -> Any:
        """The parts of a folder may differ, in their columns or in the width of a type."""
        schemas = [part.schema(self._int96_unit) for part in self._parts]
        try:
            fields = pyarrow.unify_schemas(schemas, promote_options="permissive")
        except pyarrow.ArrowException as error:
            raise self._unfit(error) from None
        first, *others = map(_kept_metadata, schemas)
        metadata = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
        return pyarrow.schema([field.with_nullable(True) for field in fields], metadata)

    def _unfit(self, error: Exception) -> InputError:
        return InputError(f"The columns of {self._path} don't fit one Parquet file: {error}. Write .jsonl or .csv.")


def _kept_metadata(schema: Any) -> dict[bytes, bytes]:
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key in _KEPT_METADATA}
    with suppress(ValueError, LookupError, TypeError):  # there is none, or in a form unknown to us
        pandas = json.loads(metadata.pop(b"pandas"))
        # An index that was stored only as a range is a real column by now.
        pandas["index_columns"] = [name for name in pandas["index_columns"] if isinstance(name, str)]
        pandas["column_indexes"] = []  # else pandas would parse our columns' names as numbers or tuples too
        metadata[b"pandas"] = json.dumps(pandas).encode()
    return metadata


def _fitted(array: Any, kind: Any, rows: int) -> Any:
    if array is None:
        return pyarrow.nulls(rows, kind)
    return array[:rows] if array.type == kind else array[:rows].cast(kind)


def _answer_type(part: str, question_types: set[str]) -> str:
    if part != "answer":
        return "float64"
    return _ANSWER_TYPES[min(question_types)] if len(question_types) == 1 else "string"


def _inferred_schema(source: Source, names: Sequence[str]) -> Any:
    """A JSON column gets the type that holds all its values exactly. Other cells are text, so `007` keeps its zeros."""
    fitting: dict[str, tuple[str, ...]] = {}
    for row in () if source.file.is_table else source.rows():
        for name, value in row.fields.items():
            if value is not None:
                kinds = _types_for(value)
                fitting[name] = tuple(kind for kind in fitting.get(name, kinds) if kind in kinds)
    for column in source.settings.state_columns:  # the model read a number's digits, which only text keeps
        fitting.pop(find_key(names, column) or "", None)
    return pyarrow.schema([(name, next(iter(fitting.get(name, ())), "string")) for name in names])


def _types_for(value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        return ("bool",)
    if isinstance(value, int):
        return ("int64", "float64") if abs(value) <= 2**53 else ("int64",) if -(2**63) <= value < 2**63 else ()
    if isinstance(value, float):
        with suppress(ArithmeticError):  # an exponent too large for Decimal
            return ("float64",) if Decimal(as_text(value)) == Decimal(repr(value)) else ()
    return ()


def _arrays(rows: Iterable[list[Any]], schema: Any) -> list[Any]:
    return [_array(values, field.type) for values, field in zip(zip(*rows, strict=True), schema, strict=True)]


def _array(values: Sequence[Any], kind: Any) -> Any:
    """An answer is its option's name, which becomes a boolean for a noul, and a number for a score."""
    convert: Any = {
        "string": as_text,
        "bool": lambda value: value in (True, "true"),
        "int64": int,
        "double": lambda value: value if isinstance(value, int | float) else None,  # another server may send anything
    }[str(kind)]
    return pyarrow.array([None if value is None else convert(value) for value in values], kind)


def _row_groups(batches: Iterable[Any]) -> Iterator[list[Any]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
