"""What a state, an instruction or a description may hold, and the text that the model reads for it."""

import json
from typing import Annotated, Any

from pydantic import PlainValidator
from pydantic_core import PydanticCustomError

MAX_DEPTH = 32
TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep within one value"

Value = str | dict[str, Any] | list[Any]


def show(value: Any) -> str:
    # Python's default separators and float spelling are part of the trained format.
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _checked(value: object) -> Value:
    if isinstance(value, str):
        return value
    if not isinstance(value, dict | list):
        # One error for the union, where pydantic would give one for each member.
        raise PydanticCustomError("content_type", "Input should be a string, an object or an array")
    _check_container(value, depth=1)
    return value


def _check_container(container: dict[str, Any] | list[Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise PydanticCustomError("json_too_deep", TOO_DEEP)
    if isinstance(container, dict) and _is_picture(container):
        raise PydanticCustomError("image_unsupported", "This model reads no images. Remove the image part")
    for member in container.values() if isinstance(container, dict) else container:
        if isinstance(member, dict | list):
            _check_container(member, depth + 1)


def _is_picture(part: dict[str, Any]) -> bool:
    """A content part, in OpenAI's spellings or Anthropic's. A record that merely has an image's URL is not one."""
    if part.get("type") in ("image_url", "input_image"):
        return not part.keys().isdisjoint({"image_url", "url", "file_id"})
    return part.get("type") == "image" and isinstance(part.get("source"), dict)


Content = Annotated[Value, PlainValidator(_checked, json_schema_input_type=Value)]
