"""JSON that has exactly one meaning: what `json.loads` would guess at is refused."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from fev4b_vllm.api.content import MAX_DEPTH, TOO_DEEP
from fev4b_vllm.errors import InvalidRequest

# The schema counts within each value. This bounds recursion, with room for whatever surrounds the values.
MAX_DOCUMENT_DEPTH = MAX_DEPTH + 8

_SURROGATE = re.compile("[\ud800-\udfff]")
_Hook = Callable[[str], Any] | None


class _Ambiguous(dict[str, Any]):
    """An object that repeats a key. The parser doesn't know its path, so `_check` reports it."""

    repeated: str


def loads(document: bytes | str, parse_float: _Hook = None, parse_constant: _Hook = None) -> Any:
    """The hooks are those of `json.loads`. If one returns a subclass of float, that number needn't be finite."""
    try:
        text = document if isinstance(document, str) else document.decode("utf-8-sig")
        value = json.loads(text, object_pairs_hook=_object, parse_float=parse_float, parse_constant=parse_constant)
    except UnicodeDecodeError as error:
        raise InvalidRequest.at([], "json_invalid", f"Invalid UTF-8 at byte {error.start}") from None
    except json.JSONDecodeError as error:
        raise InvalidRequest.at([], "json_invalid", f"Invalid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest.at([], "json_too_deep", TOO_DEEP) from None
    except ValueError:
        raise InvalidRequest.at([], "finite_number", "An integer has too many digits") from None
    _check(value, ())
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    ambiguous = _Ambiguous(members)
    ambiguous.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return ambiguous


def _check(value: Any, path: tuple[str | int, ...]) -> None:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise InvalidRequest.at(path, "string_unicode", "Text holds a lone surrogate")
    elif type(value) is float:
        if not math.isfinite(value):
            raise InvalidRequest.at(path, "finite_number", "Numbers must be finite")
    elif isinstance(value, dict | list):
        if len(path) >= MAX_DOCUMENT_DEPTH:
            raise InvalidRequest.at(path, "json_too_deep", TOO_DEEP)
        if isinstance(value, dict):
            _check("".join(value), path)  # keys first: a bad one can't be written into an error's path
            if isinstance(value, _Ambiguous):
                raise InvalidRequest.at((*path, value.repeated), "duplicate_key", "Duplicate key")
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            _check(member, (*path, key))
