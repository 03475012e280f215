"""The routes."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.http.access import Access
from fev4b_vllm.http.decisions import DecisionRoutes
from fev4b_vllm.http.gate import Gate, Guard, Origins
from fev4b_vllm.http.listing import list_models
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.openapi import describe_api
from fev4b_vllm.http.responses import HttpError, error_response, json_response
from fev4b_vllm.serving.decider import Decider

_OFF_BY_V1 = {f"{prefix}/{name}" for prefix in ("", "/v1/v1") for name in ("systemone", "decisions", "models")}


def create_app(decider: Decider, access: Access, origins: Sequence[str]) -> FastAPI:
    # No /docs page: it would load scripts from another site.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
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

    # Plain routes: the body needs stricter parsing than FastAPI's own, so its injection would only cost time.
    posts = {"/v1/systemone": decisions.system_one, "/v1/decisions": decisions.openai}
    gets = {"/v1/models": models, "/health": health, "/ready": ready, "/metrics": prometheus, "/openapi.json": openapi}
    for path, post in posts.items():
        app.add_route(path, post, ["POST"])
    for path, get in gets.items():
        app.add_route(path, get, ["GET"])

    app.add_middleware(Guard, access)
    if origins:
        app.add_middleware(Origins, origins)
    app.add_middleware(Gate, metrics, {*posts, *gets})
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = "Wrong method for this path." if error.status_code == 405 else "Unknown path. Try POST /v1/systemone."
    if request.scope["path"] in _OFF_BY_V1:
        message = (
            "The base URL is off: the path must begin with one /v1. The TypeSafe SDKs add it themselves; "
            "for openai and the Vercel AI SDK, the base URL ends in /v1."
        )
    return error_response(HttpError(error.status_code, message, error.headers), request.scope)
