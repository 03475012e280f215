"""The routes."""

import re
from collections.abc import Awaitable, Callable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.http.access import Access
from fev4b_vllm.http.decisions import DecisionRoutes
from fev4b_vllm.http.listing import describe_model, list_models
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.middleware import AuthMiddleware, CorsMiddleware, LoggingMiddleware
from fev4b_vllm.http.openapi import describe_api
from fev4b_vllm.http.playground import Playground
from fev4b_vllm.http.responses import HttpError, json_response
from fev4b_vllm.http.state import AppState

_UNDER_V1 = ("systemone", "decisions", "tokenize", "models")
_OFF_BY_V1 = {f"{prefix}/{name}" for prefix in ("", "/v1/v1") for name in _UNDER_V1}
_ONE_MODEL = re.compile(r"((?:/v1)*/models)/(.*)", re.DOTALL)  # a Hub id has a slash


def create_app(state: AppState, access: Access, origins: Sequence[str], playground: Playground | None) -> ASGIApp:
    metrics = Metrics(state, access.keys)
    decisions = DecisionRoutes(state)

    async def models(http: Request) -> Response:
        name = http.scope.get("model_name")
        return json_response(list_models(state.decider) if name is None else describe_model(state.decider, name))

    async def health(_: Request) -> Response:
        if state.status in ("stalled", "stopped"):
            raise Unavailable(f"The engine has {state.status}.")
        return json_response({"status": state.status})

    async def ready(_: Request) -> Response:
        state.decider.require_ready()
        return json_response({"status": state.status})

    async def prometheus(_: Request) -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def openapi(_: Request) -> Response:
        return json_response(describe_api(state.decider.registry.names, state.decider.max_questions))

    posts = {
        "/v1/systemone": decisions.system_one,
        "/v1/decisions": decisions.openai,
        "/v1/tokenize": decisions.tokenize,
    }
    gets: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/v1/models": models,
        "/health": health,
        "/ready": ready,
        "/metrics": prometheus,
        "/openapi.json": openapi,
    }
    if playground:
        gets |= dict.fromkeys(playground.paths, playground.send_file)
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint, methods=["GET"]) for path, endpoint in gets.items()]
    # A bare router: a framework's own layers for errors would only cost time, beside `AuthMiddleware`.
    router = Router(routes, redirect_slashes=False)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = router  # so that it raises, and doesn't answer in plain text
        try:
            await router(scope, receive, send)
        except HTTPException as error:
            raise _no_route(scope["path"], error) from None

    authorized = AuthMiddleware(route, access)
    logged = LoggingMiddleware(CorsMiddleware(authorized, origins) if origins else authorized, metrics, {*posts, *gets})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Without the caller's text in its path, /v1/models/NAME is logged, counted and refused as /v1/models is.
        if named := _ONE_MODEL.fullmatch(scope["path"]):
            scope["path"], scope["model_name"] = named.groups()
        await logged(scope, receive, send)

    return app


def _no_route(path: str, error: HTTPException) -> HttpError:
    message = "Wrong method for this path." if error.status_code == 405 else "Unknown path. Try POST /v1/systemone."
    if path in _OFF_BY_V1:
        message = (
            "The base URL is off: the path must begin with one /v1. The TypeSafe SDKs add it themselves; "
            "for openai and the Vercel AI SDK, the base URL ends in /v1."
        )
    return HttpError(error.status_code, message, error.headers)
