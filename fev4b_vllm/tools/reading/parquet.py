"""Reads Parquet rows as JSON values, or as Arrow batches to copy them."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reading.arrow_values import values
from fev4b_vllm.tools.reading.header import Header, distinct_names
from fev4b_vllm.tools.reading.opening import open_bytes
from fev4b_vllm.tools.reading.own_output import PARQUET_MARK
from fev4b_vllm.tools.reading.rows import ClassNumber, Row

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # without one, a whole row group is read at once


class ParquetReader:
    unit = "row"
    is_table = True  # a column of questions would give every row the options of all rows
    notes = ()

    def __init__(self, path: Path, partition: Mapping[str, str | None]) -> None:
        """`partition` has the extra columns that come from folder names, such as `year=2026`."""
        self._path, self._partition = path, partition

    def rows(self) -> Iterator[Row]:
        return (Row(number, fields) for number, fields in enumerate(self._fields(), 1))

    def schema(self, int96_unit: str) -> Any:
        """The types of the columns that `rows` gives."""
        with self._opened() as stream:
            file = _open(stream, int96_unit)
            schema, (indexes, partition) = file.schema_arrow, self._extra_columns(file)
        fields = [field.with_name(name) for field, name in zip(schema, distinct_names(schema.names), strict=True)]
        extra = [*((name, "int64") for name in indexes), *((name, "string") for name in partition)]
        return pyarrow.schema([*fields, *extra], _with_text_columns(schema, partition))

    def batches(self, int96_unit: str) -> Iterator[dict[str, Any]]:
        """The rows as they are stored: an Arrow array under each name in `schema`."""
        with self._opened() as stream:
            file = _open(stream, int96_unit)
            names, (indexes, partition) = distinct_names(file.schema_arrow.names), self._extra_columns(file)
            for batch in _batches(file):
                yield {
                    **dict(zip(names, batch.columns, strict=True)),
                    **{name: pyarrow.array(islice(numbers, len(batch)), "int64") for name, numbers in indexes.items()},
                    **{name: pyarrow.array([value] * len(batch), "string") for name, value in partition.items()},
                }

    def fits_nanoseconds(self) -> bool:
        """Whether every INT96 timestamp lies between 1677 and 2262, which is all that Arrow's nanoseconds span."""
        with self._opened() as stream:
            coarse, fine = _open(stream, "us"), _open(stream, "ns").schema_arrow
            names = [field.name for field, other in zip(fine, coarse.schema_arrow, strict=True) if field != other]
            try:
                for batch in _batches(coarse, names) if names else ():
                    batch.cast(pyarrow.schema(map(fine.field, names)))
            except pyarrow.ArrowInvalid:
                return False
        return True

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with open_bytes(self._path) as stream:
                yield stream
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{self._path} can't be read as Parquet: {error}") from None

    def _extra_columns(self, file: Any) -> tuple[dict[str, Iterator[int]], dict[str, str | None]]:
        schema = file.schema_arrow
        partition = {name: value for name, value in self._partition.items() if name not in schema.names}
        return _range_index(schema, file.metadata.num_rows), partition

    def _fields(self) -> Iterator[dict[str, Any]]:
        with self._opened() as stream:
            file = _open(stream, int96_unit="ms")
            schema, leaf_types = file.schema_arrow, [leaf.converted_type for leaf in file.schema]
            (indexes, partition), classes = self._extra_columns(file), _class_names(schema)
            is_marked = PARQUET_MARK in (schema.metadata or {})
            header = Header([*schema.names, *indexes, *partition], may_be_guarded=not is_marked)
            twins = (
                _batches(_open(stream, "ns")) if any(leaf.physical_type == "INT96" for leaf in file.schema) else None
            )
            for batch in _batches(file):
                twin = next(twins) if twins else batch
                leaves = iter(leaf_types)
                columns = [
                    _with_classes(values(array, field, of_twin, leaves), classes.get(field.name))
                    for array, field, of_twin in zip(batch.columns, schema, twin.columns, strict=True)
                ]
                columns += [list(islice(numbers, len(batch))) for numbers in indexes.values()]
                yield from (header.fields(chain(row, partition.values())) for row in zip(*columns, strict=True))


def _open(stream: IO[bytes], int96_unit: str) -> Any:
    return pyarrow.parquet.ParquetFile(
        stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
    )


def _batches(file: Any, columns: list[str] | None = None) -> Iterator[Any]:
    for group in range(file.num_row_groups):  # pyarrow can't read nested categories across two row groups
        yield from file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)


def _range_index(schema: Any, rows: int) -> dict[str, Iterator[int]]:
    """pandas keeps an index of evenly spaced numbers, such as ticket ids, only in the file's metadata."""
    with suppress(ValueError, LookupError, TypeError):  # there is none, or in a form unknown to us
        (index,) = schema.pandas_metadata["index_columns"]
        numbers = range(index["start"], index["stop"], index["step"])
        if index["name"] not in (None, *schema.names) and len(numbers) == rows:
            return {str(index["name"]): iter(numbers)}
    return {}


def _with_text_columns(schema: Any, names: Collection[str]) -> dict[bytes, bytes]:
    """The schema's metadata. In it, pandas still has the type that a column had before it became a folder's name."""
    metadata = dict(schema.metadata or {})
    with suppress(ValueError, LookupError, TypeError):  # there is none, or in a form unknown to us
        pandas = json.loads(metadata[b"pandas"])
        for column in pandas["columns"]:
            if column["name"] in names:
                column.update(pandas_type="unicode", numpy_type="object", metadata=None)
        metadata[b"pandas"] = json.dumps(pandas).encode()
    return metadata


def _class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    """Each column's class names, as Hugging Face's `datasets` records them."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # there are none, or in a form unknown to us
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: tuple(map(str, feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _with_classes(column: list[Any], names: tuple[str, ...] | None) -> list[Any]:
    return [ClassNumber.of(value, names) if type(value) is int else value for value in column] if names else column
