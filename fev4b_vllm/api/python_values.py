"""Converts a request built in Python, including a DataFrame's values, to the JSON that it would be over HTTP."""

import datetime
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from fev4b_vllm.api import strict_json
from fev4b_vllm.api.content import TOO_DEEP, show
from fev4b_vllm.errors import InvalidRequest

_Path = tuple[str | int, ...]


def as_document(request: object) -> Any:
    plain = _plain(request, ())
    try:
        text = json.dumps(plain)
    except ValueError:
        raise InvalidRequest.at([], "finite_number", "An integer has too many digits") from None
    return strict_json.loads(text)  # the same parser as for HTTP, so that the same rules apply


def _plain(value: Any, path: _Path) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if len(path) > strict_json.MAX_DOCUMENT_DEPTH:
        raise InvalidRequest.at(path, "json_too_deep", TOO_DEEP)
    if _is_missing(value):
        raise InvalidRequest.at(path, "finite_number", "A missing value (NaN, NaT or NA) isn't finite JSON. Use None")
    if isinstance(value, float):
        return value
    if isinstance(value, Decimal) and not value.is_finite():  # as text, it would pass for a word
        raise InvalidRequest.at(path, "finite_number", "Numbers must be finite")
    if isinstance(value, numpy.bool_ | numpy.integer | numpy.floating | numpy.datetime64 | numpy.timedelta64):
        return _plain(_from_numpy(value), path)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta | Decimal | UUID):
        return to_jsonable_python(value)
    if isinstance(value, BaseModel):  # the SDK's Noul, Choice and Score, or a caller's own state
        return _plain(value.model_dump(mode="json", fallback=lambda member: _plain(member, path)), path)
    if isinstance(value, Mapping) or _from_pandas(value, "Series"):
        return _plain_object(value, path)
    if isinstance(value, numpy.ndarray) and value.ndim == 0:
        return _plain(value[()], path)
    if isinstance(value, list | tuple | numpy.ndarray):
        return [_plain(member, (*path, index)) for index, member in enumerate(value)]
    raise InvalidRequest.at(path, "json_invalid", f"A {type(value).__name__} can't be written as JSON")


def _plain_object(members: Any, path: _Path) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, member in members.items():
        name = show(_plain(key, path))
        if name in plain:
            raise InvalidRequest.at((*path, name), "duplicate_key", "Duplicate key")
        plain[name] = _plain(member, (*path, name))
    return plain


def _from_numpy(value: Any) -> object:
    if isinstance(value, numpy.floating):
        return float(str(value))  # item() would make a float32's 0.1 into 0.10000000149011612
    if isinstance(value, numpy.datetime64 | numpy.timedelta64) and isinstance(value.item(), int):
        # item() gives a bare count for units that Python's own types lack, such as pandas' nanoseconds.
        in_microseconds = value.astype(f"{value.dtype.kind}8[us]").item()
        return str(value) if isinstance(in_microseconds, int) else in_microseconds
    return value.item()


def _is_missing(value: object) -> bool:
    if isinstance(value, numpy.datetime64 | numpy.timedelta64):
        return bool(numpy.isnat(value))
    if isinstance(value, float):
        return math.isnan(value)
    return value is numpy.ma.masked or _from_pandas(value, "NaTType") or _from_pandas(value, "NAType")


def _from_pandas(value: object, class_name: str) -> bool:
    # Compare names, because pandas may not be installed.
    return type(value).__name__ == class_name and type(value).__module__.startswith("pandas")
