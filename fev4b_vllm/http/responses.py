"""JSON responses, and the one table from error to status."""

import logging
import math
import secrets
from collections.abc import Mapping

from pydantic_core import to_json
from starlette.responses import Response

from fev4b_vllm.errors import InferenceError, InvalidRequest, Overloaded, TryLater
from fev4b_vllm.logs import log_failure

logger = logging.getLogger(__name__)

REQUEST_ID_HEADER = b"x-typesafe-request-id"

ERRORS = {
    400: ("bad_request", "Malformed HTTP, broken zstd, or a body shorter than its Content-Length"),
    401: ("authentication_error", "The bearer key is missing or wrong"),
    403: ("permission_error", "A keyless loopback server got a foreign Host header"),
    404: ("not_found", "Unknown path"),
    405: ("method_not_allowed", "Wrong method for this path"),
    408: ("request_timeout", "The headers didn't arrive in time"),
    411: ("length_required", "No Content-Length, or a chunked body"),
    413: ("request_too_large", "Over 1 MiB, before or after decompression"),
    415: ("unsupported_media_type", "Not application/json, or an encoding other than zstd"),
    429: ("rate_limit_error", "Full: see Retry-After and retry-after-ms"),
    431: ("headers_too_large", "Over 64 KiB of headers"),
    500: ("inference_error", "Inference failed"),
    503: ("unavailable", "Starting, stalled or draining: see Retry-After and retry-after-ms"),
}


class HttpError(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


def new_request_id() -> str:
    return secrets.token_hex(12)


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    if isinstance(error, InvalidRequest):
        return json_response({"detail": error.problems}, 422)
    status, message, headers = 500, str(error), None
    if isinstance(error, HttpError):
        status, headers = error.status, error.headers
    elif isinstance(error, TryLater):
        status = 429 if isinstance(error, Overloaded) else 503
        seconds = error.retry_after
        headers = {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(math.ceil(seconds * 1000))}
    elif isinstance(error, InferenceError):
        logger.error("%s", error)
    else:
        log_failure(logger, error)
        message = "Internal error. The server's log has its stack."
    return json_response({"detail": {"error_type": ERRORS[status][0], "message": message}}, status, headers)
