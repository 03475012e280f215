"""JSON responses, and the one table from error to status."""

import logging
import math
from collections.abc import Mapping

from fastapi import Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from fev4b_vllm.api import openai_dialect
from fev4b_vllm.api.openai_schema import OpenAIError
from fev4b_vllm.errors import InferenceError, InvalidRequest, Overloaded, Problem, TryLater
from fev4b_vllm.logs import log_failure

logger = logging.getLogger(__name__)

CALLER_LEFT = 499  # nginx's status for a caller that disconnected; it appears only in logs and metrics

ERRORS = {
    400: ("bad_request", "Malformed HTTP, an unknown x-fev-class, broken zstd, or a body that is cut short"),
    401: ("authentication_error", "The bearer key is missing or wrong"),
    403: ("permission_error", "A foreign Host header on a keyless loopback server, or a foreign site's preflight"),
    404: ("not_found", "Unknown path"),
    405: ("method_not_allowed", "Wrong method for this path"),
    408: ("request_timeout", "The headers or the body didn't arrive in time"),
    411: ("length_required", "Neither a Content-Length nor chunks"),
    413: ("request_too_large", "Over 1 MiB, before or after decompression"),
    415: ("unsupported_media_type", "Not application/json, or an encoding other than zstd"),
    429: ("rate_limit_error", "Too busy to answer in time: see Retry-After and retry-after-ms"),
    431: ("headers_too_large", "Over 64 KiB of headers or trailers"),
    500: ("inference_error", "Inference failed"),
    503: ("unavailable", "Starting, stalled or draining: see Retry-After and retry-after-ms"),
}


class ErrorDetail(TypedDict):
    error_type: str
    message: str


class Error(TypedDict):
    detail: ErrorDetail


class ErrorForOpenAI(Error):
    error: OpenAIError


class ValidationErrors(TypedDict):
    detail: list[Problem]


def error_type(status: int) -> str | None:
    if status == CALLER_LEFT:
        return "caller_left"
    return ERRORS[status][0] if status in ERRORS else None


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: Exception, speaks_openai: bool = False) -> Response:
    if isinstance(error, InvalidRequest):
        return _invalid_for_openai(error) if speaks_openai else json_response({"detail": error.problems}, 422)
    refusal = _as_http_error(error)
    status, message = refusal.status_code, refusal.detail
    body = _error_body(status, message)
    if speaks_openai:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        body["error"] = OpenAIError(message=message, type=kind, param=None, code=error_type(status) or kind)
    return json_response(body, status, refusal.headers)


def _as_http_error(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, TryLater):
        seconds = error.retry_after
        headers = {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(math.ceil(seconds * 1000))}
        return HTTPException(429 if isinstance(error, Overloaded) else 503, str(error), headers)
    if isinstance(error, InferenceError):
        logger.error("%s", error)
        return HTTPException(500, str(error))
    log_failure(logger, error)
    return HTTPException(500, "Internal error. The server's log has its stack.")


def _invalid_for_openai(invalid: InvalidRequest) -> Response:
    error = openai_dialect.as_error(invalid)
    status = 404 if error["code"] == openai_dialect.UNKNOWN_MODEL else 400
    return json_response(_error_body(status, error["message"]) | {"error": error}, status)


def _error_body(status: int, message: str) -> dict[str, object]:
    return {"detail": {"error_type": error_type(status), "message": message}}
