"""The routes that take questions.

They read their own bodies. FastAPI's reader has no size limit, accepts duplicate keys and NaN, and its 422 echoes the
input.
"""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response

from fev4b_vllm.api import openai_dialect, strict_json
from fev4b_vllm.api.answers import answer
from fev4b_vllm.api.identity import IDENTITY_HEADER
from fev4b_vllm.api.openai_schema import OpenAIRequest, OpenAIResponse
from fev4b_vllm.api.request_class import CLASS_HEADER, CLASSES
from fev4b_vllm.api.schema import DecisionRequest, DecisionResponse, Tokenized, validate_request
from fev4b_vllm.http.body import read_body
from fev4b_vllm.http.context import RequestContext
from fev4b_vllm.http.openapi import error_responses, json_body
from fev4b_vllm.http.responses import ErrorForOpenAI, ValidationErrors, json_response
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving.caller import Caller, Kind

T = TypeVar("T")

_BYTES_BESIDE_A_BODY = 16 << 10  # so that the number of short requests has a limit too

_REQUEST = {
    "model": "auto",
    "state": "The parcel arrived broken.",
    "questions": {
        "damaged": {"type": "noul", "instructions": "Was something damaged?"},
        "team": {"type": "choice", "criteria": {"returns": "refunds and replacements", "sales": "new orders"}},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high"]},
    },
}
_RESPONSE: DecisionResponse = {
    "model": "fev-4b",
    "answers": {name: answer(each, [0.75, 0.25]) for name, each in validate_request(_REQUEST).questions.items()},
    "usage": {"input_tokens": 120, "output_tokens": 0, "sequences": 1},
}
_OPENAI_REQUEST = {
    "model": "auto",
    "input": "The parcel arrived broken.",
    "questions": [{"type": "predicate", "name": "damaged", "instructions": "Was something damaged?"}],
}
_INVALID = (
    "Broken JSON, duplicate keys, non-finite numbers, lone surrogates, nesting past 32, a schema fault, "
    "or too many tokens (type `max_tokens_exceeded`)"
)
_CLASS_PARAMETER = {
    "name": CLASS_HEADER,
    "in": "header",
    "description": "A bulk request waits behind interactive ones, and may wait longer.",
    "schema": {"type": "string", "enum": list(CLASSES), "default": "interactive"},
}


class _Received(NamedTuple, Generic[T]):
    content: T
    caller: Caller
    size: int  # of the body, in bytes


router = APIRouter(
    responses=error_responses(411, 413, 415, 429, 500, 503)
    | {422: {"model": ValidationErrors, "description": _INVALID}}
)


@router.post(
    "/v1/systemone",
    openapi_extra=json_body(DecisionRequest, _REQUEST) | {"parameters": [_CLASS_PARAMETER]},
    response_model=DecisionResponse,
    responses={200: {"content": {"application/json": {"example": _RESPONSE}}}},
)
async def system_one(http: Request) -> Response:
    """Answer questions about a state. The body may have `Content-Encoding: zstd`. The example's numbers are made up."""
    return await _decide(http, lambda document: (validate_request(document), None))


@router.post(
    "/v1/decisions",
    openapi_extra=json_body(OpenAIRequest, _OPENAI_REQUEST) | {"parameters": [_CLASS_PARAMETER]},
    response_model=OpenAIResponse,
    responses={
        400: {"model": ErrorForOpenAI, "description": "What is a 400 or a 422 on /v1/systemone"},
        404: {"model": ErrorForOpenAI, "description": "Unknown model"},
    },
)
async def decisions(http: Request) -> Response:
    """The same in OpenAI's format. A body with `state` in place of `input` is treated as on /v1/systemone."""

    def validate(document: Any) -> tuple[DecisionRequest, OpenAIRequest | None]:
        if openai_dialect.is_system_one(document):
            return validate_request(document), None
        original = openai_dialect.validate(document)
        return openai_dialect.to_system_one(original), original

    return await _decide(http, validate)


@router.post("/v1/tokenize", openapi_extra=json_body(DecisionRequest, _REQUEST), response_model=Tokenized)
async def tokenize(http: Request) -> Response:
    """A request's prompts and token count, with no inference. Too many tokens are no error here."""
    received = await _read(http, validate_request, "tokenize")
    counted = await AppState.of(http).run(http, lambda decider: decider.tokenize(received.content, received.caller))
    return json_response(counted)


def _asked_class(http: Request) -> Kind:
    """By the header and the key. The body may still make an interactive request a bulk one."""
    context, named = RequestContext.of(http.scope), http.headers.get(CLASS_HEADER, "interactive").strip()
    if named not in CLASSES:
        raise HTTPException(400, f"The header {CLASS_HEADER} must be {' or '.join(CLASSES)}.")
    context.is_bulk = named == "bulk" or bool(context.key and context.key.bulk)
    return "bulk" if context.is_bulk else "interactive"


async def _read(http: Request, validate: Callable[[Any], T], kind: Kind) -> _Received[T]:
    state, context = AppState.of(http), RequestContext.of(http.scope)
    state.decider.require_ready()
    caller_at = partial(Caller, kind, context.key.name if context.key else "", context.models, state.limits)
    body = await read_body(http, caller_at(), state.uploads)
    caller = caller_at(asyncio.get_running_loop().time())  # the upload had --read-timeout instead

    def parse() -> T:
        document = strict_json.loads(body)
        if openai_dialect.is_system_one(document):
            context.speaks_openai = False
        # Count the questions first, because validating 1 MiB of them would hold up other requests.
        questions = document.get("questions") if isinstance(document, dict) else None
        if isinstance(questions, dict | list):
            state.decider.check_question_count(len(questions))
        return validate(document)

    return _Received(await state.parsers.run(caller, len(body), parse), caller, len(body))


async def _decide(http: Request, validate: Callable[[Any], tuple[DecisionRequest, OpenAIRequest | None]]) -> Response:
    state, context = AppState.of(http), RequestContext.of(http.scope)
    (request, original), caller, size = await _read(http, validate, _asked_class(http))
    if request.priority:
        caller, context.is_bulk = caller._replace(kind="bulk"), True

    # The engine's speed limits how many interactive requests wait. Bulk ones wait whatever is ahead of them.
    with state.bulk_bodies.hold(caller, size + _BYTES_BESIDE_A_BODY) if caller.is_bulk else nullcontext():
        response = await state.run(http, lambda decider: decider.decide(request, caller, context.trace))
    context.answers = response["answers"].values()
    chosen = context.trace.chosen
    assert chosen  # the version that answered; by now its name may stand for another
    body = openai_dialect.from_system_one(original, response) if original else response
    return json_response(body, headers={IDENTITY_HEADER: chosen.identity.digest})
