"""The routes for probes and Prometheus."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from typing_extensions import TypedDict

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.http.openapi import error_responses
from fev4b_vllm.http.state import AppState

router = APIRouter()


class Status(TypedDict):
    status: Literal["starting", "ready", "draining"]


@router.get("/health", responses=error_responses(503), openapi_extra={"security": []})
async def health(http: Request) -> Status:
    """Whether the server is alive."""
    status = AppState.of(http).status
    if status == "stalled" or status == "stopped":
        raise Unavailable(f"The engine has {status}.")
    return {"status": status}


@router.get("/ready", responses=error_responses(503), openapi_extra={"security": []})
async def ready(http: Request) -> Status:
    """Whether the server takes requests."""
    AppState.of(http).decider.require_ready()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(http: Request) -> Response:
    """Prometheus metrics."""
    return Response(http.app.state.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)
