"""A request's bytes: checked, read and decompressed within the size limit."""

import zstandard
from starlette.requests import Request

from fev4b_vllm.http.responses import HttpError
from fev4b_vllm.serving.offload import ByteBudget

MAX_BODY_BYTES = 1 << 20

_SMALL_BYTES = 64 << 10  # uvicorn buffers this much for any connection
_MAX_FRAMES = 64  # each costs a copy of what follows it


async def read_body(request: Request, uploads: ByteBudget) -> bytes:
    headers = request.headers
    if "content-length" not in headers or "transfer-encoding" in headers:
        raise HttpError(411, "Send the body with a Content-Length, not chunked.")
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HttpError(415, "Content-Type must be application/json. This model takes no images or other assets.")
    encoding = ",".join(headers.getlist("content-encoding")).lower()
    if encoding not in ("", "identity", "zstd"):
        raise HttpError(415, "Content-Encoding must be zstd, or absent.")
    length = int(headers["content-length"])
    if length > MAX_BODY_BYTES:
        raise HttpError(413, f"The body has {length} bytes, and the limit is {MAX_BODY_BYTES}.")

    if length <= _SMALL_BYTES:
        body = await request.body()
    else:
        with uploads.hold(length):
            body = await request.body()
    return decompress(body) if encoding == "zstd" else body


def decompress(body: bytes) -> bytes:
    # Streaming, because the JS SDK's frames state no size. The reader stops at the cap, but takes a cut-off frame
    # for a whole one; the second pass, safe by then, notices.
    decompressor = zstandard.ZstdDecompressor()
    try:
        plain = decompressor.stream_reader(body, read_across_frames=True).read(MAX_BODY_BYTES + 1)
        if len(plain) > MAX_BODY_BYTES:
            raise HttpError(413, f"The body decompresses to more than the limit of {MAX_BODY_BYTES} bytes.")
        for _ in range(_MAX_FRAMES):
            frame = decompressor.decompressobj()
            frame.decompress(body)
            if not frame.eof:
                raise HttpError(400, "The zstd data is cut off.")
            if not (body := frame.unused_data):
                return plain
    except zstandard.ZstdError as error:
        raise HttpError(400, f"The body is not valid zstd ({error}).") from None
    raise HttpError(400, f"The body has more than {_MAX_FRAMES} zstd frames.")
