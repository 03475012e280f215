"""Recognizes a picture, sound, video or file in a request. The model would read only its URL or its base64."""

import re
from typing import Any

MEDIA_FIELDS = ("images", "assets", "audio", "videos")  # request fields of servers that accept media
SHORTEST_TEXT = 24  # characters; no shorter string holds a file, or a content part as JSON

# A whole string that is a file: a data URL, or base64 that starts with the signature of a well-known format.
ENCODED_FILE = re.compile(
    r"data:(image/|audio/|video/|application/(pdf|octet-stream|zip|msword|vnd\.))"
    r"[^,\n]{0,200}base64, ?[\w+/=\r\n-]++"
    r"|(data:[^,\n]{0,200}base64, ?"  # a data URL of any type, if it is long
    r"|iVBORw0KGg|[/_]9j[/_]|R0lGOD[dl]|UklGR|SUkqA|TU0AK"  # PNG, JPEG, GIF, WebP and WAV, TIFF
    r"|SUQz[AB]|T2dnUw|ZkxhQ|AAAA..Z0eX|GkXfo"  # MP3, Ogg, FLAC, MP4 and HEIC, WebM
    r"|JVBERi0|UEsDB)[\w+/=\r\n-]{40,}+",  # PDF, ZIP and Office
    re.ASCII,
)
_BINARY_MEDIA_TYPE = re.compile(r"(image|audio|video)/|application/pdf")
_NO_PROSE = re.compile(r"\w+://|data:|[.~]{0,2}/|[A-Z]:\\|[\w+/=]{40}")  # how a URL, a path or base64 starts
_MEDIA_TYPE_KEYS = ("mime_type", "mimeType", "media_type", "mediaType")

# Only content parts have these types: OpenAI's, vLLM's and Mistral's, and then Vercel's and Pydantic AI's.
_PART_TYPE = re.compile(
    r"input_(image|audio|video|video_reference|file)|(image|audio|video)_(url|embeds)|document_url"
    r"|image_file|output_audio|computer_screenshot|container_upload"
    r"|(image|audio|video|document|file)-(url|data)|(image-)?file-id|uploaded-file"
)
# Ordinary data records use these types too, so the object's other keys decide.
_EVERYDAY_TYPES = ("image", "audio", "video", "file", "document", "media", "binary", "text-plain", "reasoning-file")

_REFERENCES = {"url", "uri", "file_id", "fileId", "data"}
_PAYLOADS = _REFERENCES | {"image_url", "audio_url", "file_url", "file_data", "video_id"}
_PART_KEYS = {"type", "id", "index", "extras", "source_type", "detail", "resolution", "cache_control"}
_PART_KEYS |= {"providerOptions", "providerMetadata", *_REFERENCES, *_MEDIA_TYPE_KEYS}
_QWEN_KEYS = {"min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width", "fps", "nframes"}
_UNTYPED = {"image_url", "audio_url", "video_url", "input_audio"}  # vLLM lets these parts leave out their type

# Every known form of a media part has one of these keys, or one of the types above.
_CLUES = {"data", "source", "blob", "images", "inline_data", "inlineData", "file_data", "fileData", *_UNTYPED}

# These keys hold a message's content parts.
CONTENT_KEYS = {"content", "contents", "content_blocks", "parts", "input", "output"}


def is_media(part: dict[str, Any], is_content: bool) -> bool:
    """`is_content` says that the object is in a place where a message's content parts go."""
    kind = part.get("type") or part.get("kind")
    if not isinstance(kind, str):
        kind = None
    elif _PART_TYPE.fullmatch(kind):
        return any(_is_payload(part.get(key)) for key in (kind, *_PAYLOADS))
    if kind not in _EVERYDAY_TYPES and _CLUES.isdisjoint(part):
        return False  # most records end here
    return _is_unmistakable(part, kind) or (is_content and _is_bare_reference(part))


def _is_payload(value: Any) -> bool:
    """True for any non-empty value except prose: text with inner spaces that doesn't start like a URL or a path."""
    return bool(value) and not (isinstance(value, str) and " " in value.strip() and not _NO_PROSE.match(value.strip()))


def _is_unmistakable(part: dict[str, Any], kind: str | None) -> bool:
    if isinstance(part.get("data"), str) and _is_payload(part["data"]):  # MCP, Vercel, Pydantic AI
        media_type = next((part[key] for key in _MEDIA_TYPE_KEYS if isinstance(part.get(key), str)), None)
        if media_type and (kind in _EVERYDAY_TYPES or _BINARY_MEDIA_TYPE.match(media_type)):
            return True
    match part:
        case {"type": "file", "file": {"file_data": str()} | {"file_id": str()}}:  # OpenAI's chat
            return True
        case {"source": {"type": "base64"} | {"type": "url", "url": _} | {"type": "file", "file_id": _}}:  # Anthropic
            return kind in ("image", "document")
        case {"type": "image", "source": {"url": str()} | {"data": str()}} if part.keys() - _PART_KEYS == {"source"}:
            return True
        case {"type": "image" | "audio" | "video" as name} if _is_payload(part.get(name)):  # Vercel, transformers
            return part.keys() - _PART_KEYS - _QWEN_KEYS == {name}
        case {"base64": str()}:  # LangChain
            return kind in _EVERYDAY_TYPES
        case {"uri": str(), "blob": str()}:  # MCP
            return True
        case {"inline_data": {"data": str()}} | {"inlineData": {"data": str()}}:  # Gemini
            return True
        case {"file_data": {"file_uri": str()}} | {"fileData": {"fileUri": str()}}:  # Gemini
            return True
        case {"source": {"bytes": str()} | {"s3Location": dict()} as source}:  # Bedrock
            return len(source) == 1 and ("format" in part or "name" in part)
        case {"role": "user" | "assistant" | "system" | "tool", "images": [_, *_]}:  # Ollama
            return "content" in part or len(part) == 2
    inner = (value for value in part.values() if isinstance(value, dict))
    return part.keys() <= {*_UNTYPED, "uuid"} and any(not _REFERENCES.isdisjoint(each) for each in inner)


def _is_bare_reference(part: dict[str, Any]) -> bool:
    """Matches `{"type": "image", "url": ...}`. An object that adds a name, size or caption only describes a file."""
    if part.get("type") not in _EVERYDAY_TYPES:
        return False
    references = [part[key] for key in _REFERENCES if _is_payload(part.get(key))]
    # Such a part may have a file name too, and Vercel's data may be an object.
    if "mediaType" in part or isinstance(part.get("data"), str):
        return part.keys() - _PART_KEYS <= {"filename"} and bool(references)
    refers = part.get("source_type") == "id" or any(isinstance(each, str) for each in references)
    return refers and part.keys() <= _PART_KEYS
