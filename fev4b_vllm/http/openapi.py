"""What FastAPI can't infer for /openapi.json: errors, bodies that we read ourselves, and this server's limits."""

from copy import copy
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.constants import REF_PREFIX, REF_TEMPLATE
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from fev4b_vllm.api.openai_schema import OpenAIRequest
from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.http.context import CALLERS_ID_HEADER, REQUEST_ID_HEADER
from fev4b_vllm.http.responses import ERRORS, Error
from fev4b_vllm.serving.decider import Decider

_IDS = {name: {"schema": {"type": "string"}, "required": True} for name in (REQUEST_ID_HEADER, CALLERS_ID_HEADER)}
_RETRY = {name: {"schema": {"type": "integer"}, "required": True} for name in ("retry-after", "retry-after-ms")}


def error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": ERRORS[status][1]} for status in statuses}


def json_body(kind: type[BaseModel], example: object) -> dict[str, Any]:
    content = {"schema": {"$ref": REF_PREFIX + kind.__name__}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def describe_api(app: FastAPI, decider: Decider) -> dict[str, Any]:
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
    for name, count in (("DecisionRequest", "maxProperties"), ("OpenAIRequest", "maxItems")):
        schemas[name]["properties"]["questions"][count] = decider.max_questions
        schemas[name]["properties"]["model"]["enum"] = [*decider.registry.names, None]
    document["paths"]["/v1/models/{name}"]["get"]["parameters"][0]["schema"]["enum"] = decider.registry.names

    for operation in (each for path in document["paths"].values() for each in path.values()):
        for status, response in operation["responses"].items():
            response["headers"] = _IDS | (_RETRY if status in ("429", "503") else {})
    key = {"type": "http", "scheme": "bearer", "description": "If the server has keys"}
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": key}}
    document["security"] = [{"key": []}, {}]
    app.openapi_schema = document
    return document
