"""Converts Arrow arrays to JSON values. It avoids Python's date types, which hold less than Parquet's."""

import base64
import json
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from uuid import UUID

import pyarrow
from pyarrow import types

from fev4b_vllm.tools.reading import arrow_times
from fev4b_vllm.tools.reading.header import distinct_names
from fev4b_vllm.tools.reading.json_rows import Number, dumps, finite
from fev4b_vllm.tools.reading.rows import BYTES_PREFIX, CONTROL_BYTE


def values(array: Any, field: Any, twin: Any, parquet_types: Iterator[str]) -> list[Any]:
    """`twin` is the same array with its INT96 timestamps in nanoseconds, where `array` has milliseconds.

    `parquet_types` gives Parquet's own type of each leaf, in order.
    """
    extension, parameters = _extension(field)
    array, twin = _storage(array), _storage(twin)
    if not types.is_nested(array.type):
        return _leaf(array, twin, next(parquet_types), extension, parameters)

    members = [
        values(child, of_child, of_twin, parquet_types)
        for (child, of_child), (of_twin, _) in zip(_children(array), _children(twin), strict=True)
    ]
    found: list[Any]
    if types.is_struct(array.type):
        names = distinct_names(array.type.names)
        ends = {"closed": json.loads(parameters)["closed"]} if extension == "pandas.interval" else {}
        found = [dict(zip(names, row, strict=True)) | ends for row in zip(*members, strict=True)]
    else:
        found = [members[0][start:end] for start, end in _spans(array)]
        if types.is_map(array.type):
            found = list(map(_map, found))
    return [value if is_valid else None for value, is_valid in zip(found, array.is_valid().to_pylist(), strict=True)]


def _extension(field: Any) -> tuple[str, bytes]:
    """An extension type's name and parameters. They are in the metadata unless a library has registered the type."""
    if isinstance(field.type, pyarrow.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode())
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _storage(array: Any) -> Any:
    array = getattr(array, "storage", array)
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def _children(array: Any) -> list[tuple[Any, Any]]:
    if types.is_struct(array.type):
        return list(zip(array.flatten(), array.type.fields, strict=True))
    return [(array.values, array.type.field(0))]  # flatten() fails on maps, and on empty lists of an extension type


def _spans(array: Any) -> Iterator[tuple[int, int]]:
    """Where each list lies in `array.values`."""
    if types.is_fixed_size_list(array.type):
        return pairwise((array.offset + index) * array.type.list_size for index in range(len(array) + 1))
    starts = array.offsets.to_pylist()
    if types.is_list_view(array.type) or types.is_large_list_view(array.type):
        return ((start, start + size) for start, size in zip(starts, array.sizes.to_pylist(), strict=True))
    return pairwise(starts)


def _map(entries: list[dict[str, Any]]) -> Any:
    """A map becomes an object, or a list of key-value pairs if a key repeats."""
    pairs = [tuple(entry.values()) for entry in entries]
    members = {key if isinstance(key, str) else dumps(key): value for key, value in pairs}
    return members if len(members) == len(pairs) else [{"key": key, "value": value} for key, value in pairs]


def _leaf(array: Any, twin: Any, parquet_type: str, extension: str, parameters: bytes) -> list[Any]:
    def each(convert: Any, array: Any = array) -> list[Any]:
        return [None if value is None else convert(value) for value in array.to_pylist()]

    kind = array.type
    if extension == "pandas.period":
        frequency = json.loads(parameters)["freq"]
        return each(lambda ordinal: arrow_times.period(ordinal, frequency))
    if extension == "arrow.bool8":
        return each(bool)
    if extension == "arrow.uuid":
        return each(lambda value: str(UUID(bytes=value)))
    if parquet_type == "INTERVAL":
        return each(lambda value: arrow_times.interval(*struct.unpack("<3I", value)))
    if types.is_temporal(kind):
        return arrow_times.texts(array) if kind == twin.type else arrow_times.int96(array, twin)
    if types.is_floating(kind):  # through text, a float32 is 0.1 and not 0.10000000149011612
        return each(finite, array.cast("string").cast("float64") if types.is_float32(kind) else array)
    if types.is_decimal(kind):
        return each(lambda value: Number(f"{value:f}"))
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        return list(array.to_pylist())
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return each(_text, array.cast("large_binary"))  # no writer has to check that it is UTF-8
    return each(lambda value: _encoded(value) if CONTROL_BYTE.search(value) else _text(value))


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _encoded(value)


def _encoded(value: bytes) -> str:
    return BYTES_PREFIX + base64.b64encode(value).decode()
