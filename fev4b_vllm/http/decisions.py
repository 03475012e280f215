"""The routes that take questions.

They read their own bodies. FastAPI's reader has no size limit, accepts duplicate keys and NaN, and its 422 echoes the
input.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from fev4b_vllm.api import openai_dialect, strict_json
from fev4b_vllm.api.answers import answer
from fev4b_vllm.api.identity import IDENTITY_HEADER
from fev4b_vllm.api.openai_schema import OpenAIRequest, OpenAIResponse
from fev4b_vllm.api.schema import DecisionRequest, DecisionResponse, Tokenized, validate_request
from fev4b_vllm.http.body import read_body
from fev4b_vllm.http.context import RequestContext
from fev4b_vllm.http.openapi import error_responses, json_body
from fev4b_vllm.http.responses import ErrorForOpenAI, ValidationErrors, json_response
from fev4b_vllm.http.state import AppState

T = TypeVar("T")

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

router = APIRouter(
    responses=error_responses(411, 413, 415, 429, 500, 503)
    | {422: {"model": ValidationErrors, "description": _INVALID}}
)


@router.post(
    "/v1/systemone",
    openapi_extra=json_body(DecisionRequest, _REQUEST),
    response_model=DecisionResponse,
    responses={200: {"content": {"application/json": {"example": _RESPONSE}}}},
)
async def system_one(http: Request) -> Response:
    """Answer questions about a state. The body may have `Content-Encoding: zstd`. The example's numbers are made up."""
    return await _decide(http, await _read(http, validate_request))


@router.post(
    "/v1/decisions",
    openapi_extra=json_body(OpenAIRequest, _OPENAI_REQUEST),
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

    return await _decide(http, *await _read(http, validate))


@router.post("/v1/tokenize", openapi_extra=json_body(DecisionRequest, _REQUEST), response_model=Tokenized)
async def tokenize(http: Request) -> Response:
    """A request's prompts and token count, with no inference. Too many tokens are no error here."""
    state, request = AppState.of(http), await _read(http, validate_request)
    models = RequestContext.of(http.scope).models
    return json_response(await state.run(http, lambda decider: decider.tokenize(request, state.limits, models)))


async def _read(http: Request, validate: Callable[[Any], T]) -> T:
    state = AppState.of(http)
    state.decider.require_ready()
    body = await read_body(http, state.uploads)

    def parse() -> T:
        document = strict_json.loads(body)
        if openai_dialect.is_system_one(document):
            RequestContext.of(http.scope).speaks_openai = False
        # Count the questions first, because validating 1 MiB of them would hold up other requests.
        questions = document.get("questions") if isinstance(document, dict) else None
        if isinstance(questions, dict | list):
            state.decider.check_question_count(len(questions))
        return validate(document)

    return await state.parsers.run(len(body), parse, may_refuse=True)


async def _decide(http: Request, request: DecisionRequest, original: OpenAIRequest | None = None) -> Response:
    state, context = AppState.of(http), RequestContext.of(http.scope)
    trace = context.trace
    response = await state.run(http, lambda decider: decider.decide(request, trace, state.limits, context.models))
    assert trace.chosen  # the version that answered; by now its name may stand for another
    body = openai_dialect.from_system_one(original, response) if original else response
    return json_response(body, headers={IDENTITY_HEADER: trace.chosen.identity.digest})
