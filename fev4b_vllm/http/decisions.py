"""The routes that take questions. Each only translates: bytes to a typed request, and the response back."""

from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from fev4b_vllm.api import openai_dialect, strict_json
from fev4b_vllm.api.identity import IDENTITY_HEADER
from fev4b_vllm.api.openai_schema import OpenAIRequest
from fev4b_vllm.api.schema import DecisionRequest, validate_request
from fev4b_vllm.http.body import read_body
from fev4b_vllm.http.context import RequestContext
from fev4b_vllm.http.responses import HAS_SYSTEM_ONE_BODY, json_response
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving.offload import ByteBudget, Offloader

T = TypeVar("T")

_UPLOAD_BYTES = 32 << 20


class DecisionRoutes:
    def __init__(self, state: AppState) -> None:
        self._state = state
        self._uploads = ByteBudget(_UPLOAD_BYTES)
        self._parsers = Offloader()

    async def system_one(self, http: Request) -> Response:
        request = await self._read(http, self._validate)
        response = await self._state.decider.decide(request, RequestContext.of(http.scope).trace, self._state.limits)
        return self._signed(response, response["model"])

    async def tokenize(self, http: Request) -> Response:
        request = await self._read(http, self._validate)
        return json_response(await self._state.decider.tokenize(request, self._state.limits))

    async def openai(self, http: Request) -> Response:
        def validate(document: Any) -> tuple[DecisionRequest, OpenAIRequest | None]:
            http.scope[HAS_SYSTEM_ONE_BODY] = openai_dialect.is_system_one(document)
            if http.scope[HAS_SYSTEM_ONE_BODY]:
                return self._validate(document), None
            self._count_questions(document)
            original = openai_dialect.validate(document)
            return openai_dialect.to_system_one(original), original

        request, original = await self._read(http, validate)
        response = await self._state.decider.decide(request, RequestContext.of(http.scope).trace, self._state.limits)
        answers = openai_dialect.from_system_one(original, response) if original else response
        return self._signed(answers, response["model"])

    def _signed(self, answers: object, model: str) -> Response:
        identity = self._state.decider.registry.find(model).identity
        return json_response(answers, headers={IDENTITY_HEADER: identity.digest})

    async def _read(self, http: Request, validate: Callable[[Any], T]) -> T:
        self._state.decider.require_ready()
        body = await read_body(http, self._uploads)
        return await self._parsers.run(len(body), lambda: validate(strict_json.loads(body)), may_refuse=True)

    def _validate(self, document: Any) -> DecisionRequest:
        self._count_questions(document)
        return validate_request(document)

    def _count_questions(self, document: Any) -> None:
        """Before they are validated, which for 1 MiB of them would hold up other requests."""
        questions = document.get("questions") if isinstance(document, dict) else None
        if isinstance(questions, dict | list):
            self._state.decider.check_question_count(len(questions))
