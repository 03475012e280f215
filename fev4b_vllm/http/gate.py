"""What every request passes, whatever its path: an id, the access check, JSON errors, metrics and a log line."""

import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fev4b_vllm.http.access import Access
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.responses import REQUEST_ID_HEADER, error_response, new_request_id
from fev4b_vllm.serving.decider import Trace

_CALLER_LEFT = 499  # nginx's convention; never sent


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, routes: set[str]) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request_id, status = time.perf_counter(), new_request_id(), _CALLER_LEFT
        scope["request_id"] = request_id
        trace = scope["trace"] = Trace()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (REQUEST_ID_HEADER, request_id.encode())]
            await send(message)

        try:
            self._access.check(scope)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = scope.get("cut_off_with", _CALLER_LEFT)
        except Exception as error:
            await error_response(error)(scope, receive, send_with_id)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"  # a path is a caller's text too
            self._metrics.record(request_id, route, status, trace, time.perf_counter() - started)
