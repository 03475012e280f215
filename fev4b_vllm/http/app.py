"""The routes."""

from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.http.access import Access
from fev4b_vllm.http.decisions import DecisionRoutes
from fev4b_vllm.http.gate import Gate, Guard, Origins
from fev4b_vllm.http.listing import list_models
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.openapi import describe_api
from fev4b_vllm.http.responses import HttpError, json_response
from fev4b_vllm.serving.decider import Decider

_OFF_BY_V1 = {f"{prefix}/{name}" for prefix in ("", "/v1/v1") for name in ("systemone", "decisions", "models")}


def create_app(decider: Decider, access: Access, origins: Sequence[str]) -> ASGIApp:
    metrics = Metrics(decider)
    decisions = DecisionRoutes(decider)

    async def models(_: Request) -> Response:
        return json_response(list_models(decider))

    async def health(_: Request) -> Response:
        if decider.status in ("stalled", "stopped"):
            raise Unavailable(f"The engine has {decider.status}.")
        return json_response({"status": decider.status})

    async def ready(_: Request) -> Response:
        decider.require_ready()
        return json_response({"status": decider.status})

    async def prometheus(_: Request) -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def openapi(_: Request) -> Response:
        return json_response(describe_api(decider.model_names, decider.max_questions))

    posts = {"/v1/systemone": decisions.system_one, "/v1/decisions": decisions.openai}
    gets = {"/v1/models": models, "/health": health, "/ready": ready, "/metrics": prometheus, "/openapi.json": openapi}
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint, methods=["GET"]) for path, endpoint in gets.items()]
    # A bare router: a framework's own layers for errors would only cost time, beside `Guard`.
    router = Router(routes, redirect_slashes=False)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = router  # so that it raises, and doesn't answer in plain text
        try:
            await router(scope, receive, send)
        except HTTPException as error:
            raise _no_route(scope["path"], error) from None

    guarded = Guard(route, access)
    return Gate(Origins(guarded, origins) if origins else guarded, metrics, {*posts, *gets})


def _no_route(path: str, error: HTTPException) -> HttpError:
    message = "Wrong method for this path." if error.status_code == 405 else "Unknown path. Try POST /v1/systemone."
    if path in _OFF_BY_V1:
        message = (
            "The base URL is off: the path must begin with one /v1. The TypeSafe SDKs add it themselves; "
            "for openai and the Vercel AI SDK, the base URL ends in /v1."
        )
    return HttpError(error.status_code, message, error.headers)
