"""Reads and decompresses a request's body, within the size limit."""

from collections.abc import AsyncIterator

import zstandard
from fastapi import HTTPException, Request
from fastapi.datastructures import Headers

from fev4b_vllm.serving.caller import Caller
from fev4b_vllm.serving.offload import ByteBudget

MAX_BODY_BYTES = 1 << 20

_SMALL_BYTES = 64 << 10  # uvicorn buffers this much anyway, so only larger bodies count against `uploads`
_MAX_FRAMES = 64  # checking a zstd frame copies all the bytes after it


async def read_body(request: Request, caller: Caller, uploads: ByteBudget) -> bytes:
    length = _announced_length(request)
    _require_json(request.headers)
    encoding = _listed(request.headers, "content-encoding")
    if encoding not in ("", "identity", "zstd"):
        raise HTTPException(415, "Content-Encoding must be zstd, or absent.")
    if length is not None and length > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body has {length} bytes, and the limit is {MAX_BODY_BYTES}.")

    body = bytearray()
    pieces = request.stream()
    small = (length or 0) <= _SMALL_BYTES and await _read_within(_SMALL_BYTES, pieces, body)
    if not small:
        with uploads.hold(caller, length or MAX_BODY_BYTES):
            if not await _read_within(MAX_BODY_BYTES, pieces, body):
                raise HTTPException(413, f"The body has more than the limit of {MAX_BODY_BYTES} bytes.")
    return decompress(bytes(body)) if encoding == "zstd" else bytes(body)


async def _read_within(limit: int, pieces: AsyncIterator[bytes], body: bytearray) -> bool:
    """Appends to `body`, and returns whether the stream ended within the limit."""
    async for piece in pieces:
        body += piece
        if len(body) > limit:
            break
    return len(body) <= limit


def _announced_length(request: Request) -> int | None:
    """None if the body comes in chunks."""
    if length := request.headers.get("content-length"):
        return int(length)
    if request.scope.get("http_version") in ("2", "3"):  # these versions need neither header
        return None
    framing = _listed(request.headers, "transfer-encoding")
    if not framing:
        raise HTTPException(411, "Send the body with a Content-Length, or in chunks.")
    if framing != "chunked":
        raise HTTPException(415, "Transfer-Encoding must be chunked, or absent.")
    return None


def _require_json(headers: Headers) -> None:
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type.startswith(("multipart/", "image/")):
        raise HTTPException(415, "Content-Type must be application/json. This model takes no images or other assets.")
    if media_type != "application/json":
        raise HTTPException(415, "Send the header `Content-Type: application/json`.")


def _listed(headers: Headers, name: str) -> str:
    return ",".join(headers.getlist(name)).lower()


def decompress(body: bytes) -> bytes:
    # The first pass streams up to the limit, because the JS SDK's frames don't state their size. It can't tell a
    # truncated frame from a whole one, so a second pass checks that, once the size is known to be safe.
    decompressor = zstandard.ZstdDecompressor()
    try:
        plain = decompressor.stream_reader(body, read_across_frames=True).read(MAX_BODY_BYTES + 1)
        if len(plain) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body decompresses to more than the limit of {MAX_BODY_BYTES} bytes.")
        for _ in range(_MAX_FRAMES):
            frame = decompressor.decompressobj()
            frame.decompress(body)
            if not frame.eof:
                raise HTTPException(400, "The zstd data is cut off.")
            if not (body := frame.unused_data):
                return plain
    except zstandard.ZstdError as error:
        raise HTTPException(400, f"The body is not valid zstd ({error}).") from None
    raise HTTPException(400, f"The body has more than {_MAX_FRAMES} zstd frames.")
