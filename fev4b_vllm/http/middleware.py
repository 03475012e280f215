"""What every request passes, whatever its path. From the outside in: the logging, CORS and auth middleware."""

import asyncio
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fev4b_vllm.api.identity import IDENTITY_HEADER
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.http.access import PROBES, Access
from fev4b_vllm.http.context import CALLERS_ID_HEADER, REQUEST_ID_HEADER, TIMING_HEADER, RequestContext
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.responses import CALLER_LEFT, HttpError, error_response

_EXPOSED = (REQUEST_ID_HEADER, CALLERS_ID_HEADER, TIMING_HEADER, IDENTITY_HEADER, "retry-after", "retry-after-ms")


class LoggingMiddleware:
    """Ids, timings, metrics and a log line."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: set[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = CALLER_LEFT
        context = RequestContext.of(scope)
        if scope["path"] in self._routes:
            context.route = scope["path"]
        scope["handler"] = asyncio.current_task()  # for the connection to cancel

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *context.response_headers()]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = scope.get("cut_off_with", CALLER_LEFT)
        except asyncio.CancelledError:
            if "cut_off_with" not in scope:
                raise
            status = scope["cut_off_with"]
        finally:
            del scope["handler"]
            self._metrics.record(context, status)
            if status != 200 or not self._is_routine(context.route):
                context.log(status)

    @staticmethod
    def _is_routine(route: str) -> bool:
        return route in (*PROBES, "/metrics") or route.startswith("/playground/")


class CorsMiddleware(CORSMiddleware):
    """Lets the pages of some sites call. A browser sends its preflight without the key."""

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
        return error_response(HttpError(403, "This site may not call. Start the server with --allowed-origin."), {})


class AuthMiddleware:
    """The access check, and JSON for every error."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            RequestContext.of(scope).key_name = self._access.check(scope)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            raise
        except Exception as error:
            if isinstance(error, InvalidRequest):
                # its `loc` and `msg` may quote the caller
                RequestContext.of(scope).problem_type = error.problems[0]["type"]
            await error_response(error, scope)(scope, receive, send)
