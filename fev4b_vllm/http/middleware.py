"""What every request passes, whatever its path. From the outside in: the logging, CORS and auth middleware."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.datastructures import Headers
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fev4b_vllm.api.identity import IDENTITY_HEADER
from fev4b_vllm.api.request_class import CLASS_HEADER
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.http.access import PROBES, Access
from fev4b_vllm.http.context import CALLERS_ID_HEADER, REQUEST_ID_HEADER, TIMING_HEADER, RequestContext
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.responses import CALLER_LEFT, error_response

_EXPOSED = (
    REQUEST_ID_HEADER,
    CALLERS_ID_HEADER,
    TIMING_HEADER,
    IDENTITY_HEADER,
    CLASS_HEADER,
    "retry-after",
    "retry-after-ms",
)
_ROUTINE = (*PROBES, "/metrics", "/playground/")  # logged only when they fail
_OFF_BY_V1 = re.compile(r"(/v1/v1)?/(systemone|decisions|tokenize|models)")
_NO_ROUTE = {404: "Unknown path. Try POST /v1/systemone.", 405: "Wrong method for this path."}
_WRONG_BASE_URL = (
    "The base URL is off: the path must begin with one /v1. The TypeSafe SDKs add it themselves; "
    "for openai and the Vercel AI SDK, the base URL ends in /v1."
)


@dataclass
class LoggingMiddleware:
    """Adds ids and timings to the response, counts it in the metrics, and logs one line."""

    app: ASGIApp
    metrics: Metrics
    routes: set[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        status = CALLER_LEFT
        context = RequestContext.of(scope)
        if context.path in self.routes:
            context.route = context.path
        context.task = asyncio.current_task()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *context.response_headers()]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except asyncio.CancelledError:
            if context.cut_off_with is None:  # something other than our connection cancelled the request
                raise
            status = context.cut_off_with
        finally:
            context.task = None
            self.metrics.record(context, status)
            if status != 200 or not context.route.startswith(_ROUTINE):
                context.log(status)


class CorsMiddleware(CORSMiddleware):
    """Lets pages from some sites call. It comes before auth, because a browser's preflight has no key."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],  # the SDKs add their own
            allow_private_network=True,
            expose_headers=_EXPOSED,
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code == 200:
            return response
        return error_response(HTTPException(403, "This site may not call. Start the server with --allowed-origin."))


@dataclass
class AuthMiddleware:
    """Checks the caller, and turns every error into JSON.

    A FastAPI handler for `Exception` would re-raise the error. uvicorn would log its text, which may quote the caller.
    """

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        context = RequestContext.of(scope)
        try:
            context.key = self.access.check(scope["method"], context.path, Headers(scope=scope))
            await self.app(scope, receive, send)
        except ClientDisconnect:
            # No one receives this, but the middleware around us needs a status.
            await Response(status_code=context.cut_off_with or CALLER_LEFT)(scope, receive, send)
        except Exception as error:
            if isinstance(error, InvalidRequest):
                context.problem_type = error.problems[0]["type"]  # not `loc` or `msg`, which may quote the caller
            await error_response(error, context.speaks_openai)(scope, receive, send)


async def http_error(http: Request, error: HTTPException) -> Response:
    """Replaces FastAPI's handler, for our error body and for hints where no route matched."""
    context = RequestContext.of(http.scope)
    if error.status_code in _NO_ROUTE and error.detail == HTTPStatus(error.status_code).phrase:  # the router's own
        error.detail = _WRONG_BASE_URL if _OFF_BY_V1.fullmatch(context.path) else _NO_ROUTE[error.status_code]
    return error_response(error, context.speaks_openai)
