"""The routes."""

import asyncio

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.http.access import Access
from fev4b_vllm.http.body import read_body
from fev4b_vllm.http.gate import Gate
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.openapi import ModelList, describe_api
from fev4b_vllm.http.responses import HttpError, error_response, json_response
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.serving.offload import ByteBudget

_UPLOAD_BYTES = 32 << 20


def create_app(decider: Decider, access: Access) -> FastAPI:
    # No /docs page: it would load scripts from another site.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    metrics = Metrics(decider)
    uploads = ByteBudget(_UPLOAD_BYTES)

    async def system_one(request: Request) -> Response:
        decider.require_ready()
        body = await read_body(request, uploads)
        # The server doesn't cancel a handler whose caller has left, and an SDK that times out sends the work again.
        deciding = asyncio.create_task(decider.decide(body, request.scope["trace"]))
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: deciding.cancel())
        try:
            return json_response(await deciding)
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            raise
        finally:
            leaving.cancel()

    async def models(_: Request) -> Response:
        listing: ModelList = {
            "models": [
                {
                    "name": decider.model.name,
                    "description": decider.description,
                    "release_date": decider.model.release_date,
                    "output_modality": "probabilistic_decision",
                }
            ]
        }
        return json_response(listing)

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
    app.add_route("/v1/systemone", system_one, ["POST"])
    readers = {
        "/v1/models": models,
        "/health": health,
        "/ready": ready,
        "/metrics": prometheus,
        "/openapi.json": openapi,
    }
    for path, endpoint in readers.items():
        app.add_route(path, endpoint, ["GET"])
    app.add_middleware(Gate, access, metrics, {"/v1/systemone", *readers})
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = "Wrong method for this path." if error.status_code == 405 else "Unknown path. Try POST /v1/systemone."
    if request.scope["path"] in ("/systemone", "/models", "/v1/v1/systemone", "/v1/v1/models"):
        message = "The base URL is off: the full path must be /v1/systemone, and the SDKs add the /v1 themselves."
    return error_response(HttpError(error.status_code, message, error.headers))
