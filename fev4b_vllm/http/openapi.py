"""The OpenAPI description, built from the types that validate requests and from this server's own limits."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from fev4b_vllm.api.answers import answer
from fev4b_vllm.api.openai_schema import OpenAIError, OpenAIRequest, OpenAIResponse
from fev4b_vllm.api.schema import DecisionRequest, DecisionResponse, Tokenized, validate_request
from fev4b_vllm.errors import Problem
from fev4b_vllm.http.context import CALLERS_ID_HEADER, REQUEST_ID_HEADER
from fev4b_vllm.http.listing import ModelList, OneModel
from fev4b_vllm.http.responses import ERRORS


class Status(TypedDict):
    status: Literal["starting", "ready", "draining"]


class ErrorDetail(TypedDict):
    error_type: str
    message: str


class Error(TypedDict):
    detail: ErrorDetail


class ErrorForOpenAI(Error):
    error: OpenAIError


class ValidationErrors(TypedDict):
    detail: list[Problem]


_REQUEST = {
    "model": "auto",
    "state": "The parcel arrived broken.",
    "questions": {
        "damaged": {"type": "noul", "instructions": "Was something damaged?"},
        "team": {"type": "choice", "criteria": {"returns": "refunds and replacements", "sales": None}},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high"]},
    },
}
_OPENAI_REQUEST = {
    "model": "auto",
    "input": "The parcel arrived broken.",
    "questions": [{"type": "predicate", "name": "damaged", "instructions": "Was something damaged?"}],
}
_DECISION_ERRORS = (411, 413, 415, 429, 500, 503)
_TEXT = {"schema": {"type": "string"}}
_INTEGER = {"schema": {"type": "integer"}, "required": True}


def describe_api(model_names: Sequence[str], max_questions: int) -> dict[str, Any]:
    kinds = (DecisionRequest, DecisionResponse, Tokenized, OpenAIRequest, OpenAIResponse, ModelList, OneModel, Status)
    errors = (Error, ErrorForOpenAI, ValidationErrors)
    _, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in (*kinds, *errors)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = definitions["$defs"]
    for name, count in (("DecisionRequest", "maxProperties"), ("OpenAIRequest", "maxItems")):
        schemas[name]["properties"]["questions"][count] = max_questions
        schemas[name]["properties"]["model"]["enum"] = [*model_names, None]
    keyless: dict[str, Any] = {"security": []}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fev4b-vllm", "version": version("fev4b-vllm"), "summary": "The System One API"},
        "paths": {
            "/v1/systemone": {"post": _system_one(model_names[0])},
            "/v1/decisions": {"post": _openai()},
            "/v1/tokenize": {"post": _tokenize()},
            "/v1/models": {"get": _operation("The served models, the default first", _json(ModelList), 503)},
            "/v1/models/{name}": {"get": _one_model(model_names)},
            "/health": {"get": _operation("Whether the server is alive", _json(Status), 503) | keyless},
            "/ready": {"get": _operation("Whether the server takes requests", _json(Status), 503) | keyless},
            "/metrics": {"get": _operation("Prometheus metrics", {"text/plain": _TEXT})},
        },
        "security": [{"key": []}, {}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "If the server has keys"}},
        },
    }


def _system_one(model_name: str) -> dict[str, Any]:
    questions = validate_request(_REQUEST).questions
    example: DecisionResponse = {
        "model": model_name,
        "answers": {name: answer(question, [0.75, 0.25]) for name, question in questions.items()},
        "usage": {"input_tokens": 120, "output_tokens": 0, "sequences": 1},
    }
    post = _operation("Answer questions about a state", _json(DecisionResponse, example), *_DECISION_ERRORS)
    post["description"] = "The body may be sent with `Content-Encoding: zstd`. The example's numbers are made up."
    post["requestBody"] = {"required": True, "content": _json(DecisionRequest, _REQUEST)}
    post["responses"]["422"] = _response(
        "Broken JSON, duplicate keys, non-finite numbers, lone surrogates, nesting past 32, a schema fault, "
        "or too many tokens (type `max_tokens_exceeded`)",
        _json(ValidationErrors),
    )
    return post


def _tokenize() -> dict[str, Any]:
    post = _operation("A request's prompts and token count, with no inference", _json(Tokenized), *_DECISION_ERRORS)
    post["requestBody"] = {"required": True, "content": _json(DecisionRequest, _REQUEST)}
    post["responses"]["422"] = _response("As on /v1/systemone, but not for too many tokens", _json(ValidationErrors))
    return post


def _openai() -> dict[str, Any]:
    post = _operation("The same, as OpenAI spells it", _json(OpenAIResponse), *_DECISION_ERRORS)
    post["description"] = "A body with `state` in place of `input` is treated as POST /v1/systemone treats it."
    post["requestBody"] = {"required": True, "content": _json(OpenAIRequest, _OPENAI_REQUEST)}
    post["responses"]["400"] = _response("What is a 400 or a 422 on /v1/systemone", _json(ErrorForOpenAI))
    post["responses"]["404"] = _response("Unknown model", _json(ErrorForOpenAI))
    post["responses"]["422"] = _response("An invalid System One body", _json(ValidationErrors))
    return post


def _one_model(model_names: Sequence[str]) -> dict[str, Any]:
    get = _operation("The model that answers to a name", _json(OneModel), 503)
    get["parameters"] = [
        {"name": "name", "in": "path", "required": True, "schema": {"type": "string", "enum": list(model_names)}}
    ]
    get["responses"]["404"] = _response("Unknown model", _json(ErrorForOpenAI))
    return get


def _operation(summary: str, content: dict[str, Any], *statuses: int) -> dict[str, Any]:
    responses = {"200": _response("Success", content)}
    for status in sorted((400, 401, 403, 408, 431, *statuses)):
        responses[str(status)] = _response(ERRORS[status][1], _json(Error))
        if status in (429, 503):
            responses[str(status)]["headers"] |= {"retry-after": _INTEGER, "retry-after-ms": _INTEGER}
    return {"summary": summary, "responses": responses}


def _response(description: str, content: dict[str, Any]) -> dict[str, Any]:
    headers = {name: {**_TEXT, "required": True} for name in (REQUEST_ID_HEADER, CALLERS_ID_HEADER)}
    return {"description": description, "content": content, "headers": headers}


def _json(kind: type, example: object = None) -> dict[str, Any]:
    schema = {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}
    return {"application/json": {**schema, "example": example} if example else schema}
