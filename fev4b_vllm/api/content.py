"""What a state, an instruction or a description may hold, and the text that the model reads for it."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator
from pydantic_core import PydanticCustomError

from fev4b_vllm.api.media import CONTENT_KEYS, ENCODED_FILE, SHORTEST_TEXT, is_media

MAX_DEPTH = 32
TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep within one value"
NO_MEDIA = "This model reads no images, sound, video or files"

Value = str | dict[str, Any] | list[Any]
_Path = list[str | int]


def show(value: Any) -> str:
    # Python's default separators and float spelling are part of the trained format.
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _checked(value: object) -> Value:
    if not isinstance(value, (str, dict, list)):
        # Raise one error for the whole union. pydantic would give one for each member.
        raise PydanticCustomError("content_type", "Input should be a string, an object or an array")
    if (path := _find_media(value, depth=1, is_content=True)) is not None:
        which = f"the one at {'.'.join(map(str, path))}" if path else "this one"
        raise PydanticCustomError("image_unsupported", NO_MEDIA + ". Remove {which}", {"which": which})
    return value


def _find_media(value: Value, depth: int, is_content: bool) -> _Path | None:
    """The path to the first picture, sound, video or file. The same walk refuses a value that is too deep."""
    if isinstance(value, str):
        return [] if len(value) >= SHORTEST_TEXT and _text_holds_media(value, depth, is_content) else None
    if depth > MAX_DEPTH:
        raise PydanticCustomError("json_too_deep", TOO_DEEP)
    members: Iterable[tuple[str | int, Any]]
    if isinstance(value, dict):
        if is_media(value, is_content):
            return []
        members, is_content = value.items(), False
    else:
        members = enumerate(value)
        for member in value:
            if isinstance(member, dict) and member.get("type") == "text":
                is_content = True
    for key, member in members:
        may_hold_one = len(member) >= SHORTEST_TEXT if isinstance(member, str) else isinstance(member, (dict, list))
        if may_hold_one:
            path = _find_media(member, depth + 1, is_content or key in CONTENT_KEYS)
            if path is not None:
                return [key, *path]
    return None


def _text_holds_media(text: str, depth: int, is_content: bool) -> bool:
    text = text.strip()
    if not text.startswith(("{", "[")):
        return ENCODED_FILE.fullmatch(text) is not None
    # A tool's result or a table's cell holds its JSON as text.
    try:
        return _find_media(json.loads(text), depth, is_content) is not None
    except (ValueError, RecursionError):  # not JSON, or too deep: text like any other
        return False


Content = Annotated[Value, PlainValidator(_checked, json_schema_input_type=Value)]
Text = Annotated[str, AfterValidator(_checked)]
