"""Builds the FastAPI app from the routers and the middleware."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.routing import Route

from fev4b_vllm.http import decisions, listing, monitoring, playground
from fev4b_vllm.http.access import Access
from fev4b_vllm.http.metrics import Metrics
from fev4b_vllm.http.middleware import AuthMiddleware, CorsMiddleware, LoggingMiddleware, http_error
from fev4b_vllm.http.openapi import describe_api, error_responses, send_description
from fev4b_vllm.http.state import AppState


def build_app(state: AppState, access: Access, origins: Sequence[str] = ()) -> FastAPI:
    app = FastAPI(
        title="fev4b-vllm",
        version=version("fev4b-vllm"),
        openapi_url=None,  # which also drops /docs and /redoc, whose pages load scripts from other hosts
        redirect_slashes=False,
        responses=error_responses(400, 401, 403, 408, 431),
        exception_handlers={HTTPException: http_error},
    )
    app.state.fev = state
    app.state.metrics = Metrics(state, access.keys)
    app.openapi = lambda: describe_api(app, state.decider)  # type: ignore[method-assign]

    for router in (decisions.router, listing.router, monitoring.router):
        app.include_router(router)
    app.add_route("/openapi.json", send_description)
    for path in access.pages:
        app.add_route(path, playground.send_file)
    routes = [route for route in app.routes if isinstance(route, Route)]
    for route in routes:
        route.path_regex = re.compile(route.path_regex.pattern, re.DOTALL)  # a wrong model name may hold a line break
        if route.methods == {"GET"}:
            route.methods = {"GET", "HEAD"}  # load balancers probe with HEAD, which FastAPI doesn't add

    # A request passes these from last to first.
    app.add_middleware(AuthMiddleware, access)
    if origins:
        app.add_middleware(CorsMiddleware, origins)
    app.add_middleware(LoggingMiddleware, app.state.metrics, {route.path for route in routes})
    return app
