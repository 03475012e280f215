"""What FastAPI can't infer for /openapi.json: errors, bodies that we read ourselves, and this server's limits."""

from collections.abc import Set
from copy import copy, deepcopy
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.constants import REF_PREFIX, REF_TEMPLATE
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from fev4b_vllm.api.openai_schema import OpenAIRequest
from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.http.context import CALLERS_ID_HEADER, REQUEST_ID_HEADER, RequestContext
from fev4b_vllm.http.responses import ERRORS, Error, json_response
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving.decider import Decider

_IDS = {name: {"schema": {"type": "string"}, "required": True} for name in (REQUEST_ID_HEADER, CALLERS_ID_HEADER)}
_RETRY = {name: {"schema": {"type": "integer"}, "required": True} for name in ("retry-after", "retry-after-ms")}


def error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": ERRORS[status][1]} for status in statuses}


def json_body(kind: type[BaseModel], example: object) -> dict[str, Any]:
    content = {"schema": {"$ref": REF_PREFIX + kind.__name__}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


async def send_description(http: Request) -> Response:
    """In place of FastAPI's route, because the models change, and each key may see other ones."""
    document = describe_api(http.app, AppState.of(http).decider, RequestContext.of(http.scope).models)
    prefix = http.scope.get("root_path", "").rstrip("/")
    return json_response(document | {"servers": [{"url": prefix}]} if prefix else document)


def describe_api(app: FastAPI, decider: Decider, allowed: Set[str] | None = None) -> dict[str, Any]:
    document = deepcopy(_describe_routes(app))
    names = [name for entry in decider.registry.visible(allowed) for name in entry.names]
    for request, count in (("DecisionRequest", "maxProperties"), ("OpenAIRequest", "maxItems")):
        fields = document["components"]["schemas"][request]["properties"]
        fields["questions"][count], fields["model"]["enum"] = decider.max_questions, [*names, None]
    document["paths"]["/v1/models/{name}"]["get"]["parameters"][0]["schema"]["enum"] = names
    return document


def _describe_routes(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema:
        return app.openapi_schema
    routes = [copy(route) for route in app.routes if isinstance(route, APIRoute)]
    for route in routes:
        route.methods = route.methods - {"HEAD"}  # it would repeat each GET
    document = get_openapi(title=app.title, version=app.version, summary="The System One API", routes=routes)

    _, requests = models_json_schema(
        [(DecisionRequest, "validation"), (OpenAIRequest, "validation")], ref_template=REF_TEMPLATE
    )
    schemas = document["components"]["schemas"] | requests["$defs"]

    for operation in (each for path in document["paths"].values() for each in path.values()):
        for status, response in operation["responses"].items():
            response["headers"] = _IDS | (_RETRY if status in ("429", "503") else {})
    key = {"type": "http", "scheme": "bearer", "description": "If the server has keys"}
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": key}}
    document["security"] = [{"key": []}, {}]
    app.openapi_schema = document
    return document
