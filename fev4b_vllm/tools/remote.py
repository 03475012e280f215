"""A System One server as a target. Identifies its model, and tells a row's failure from the server's."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from fev4b_vllm.api.identity import IDENTITY_HEADER, Identity
from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import RequestFailed, TargetLost
from fev4b_vllm.tools.by_row import models_asked_for, target_for_rows
from fev4b_vllm.tools.client import WAITS, Client, Reply
from fev4b_vllm.tools.target import Response, Target

_DEFAULT_MODEL = "jev-latest"
_REQUESTS_FAULT = (400, 413, 422)
_NO_REQUEST_WOULD_DO = (301, 302, 303, 307, 308, 401, 402, 404, 405, 429)
_FAILURES_IN_A_ROW = 20


class _Card(BaseModel):
    name: str
    description: str
    release_date: str
    # These fields are trusted only if `identity` is set, which shows that the server is ours.
    aliases: Any = ()  # another server's may have any shape
    numerics: str | None = None
    temperature: float | None = None
    prompt: Any = None  # a common word, so another server's may have any shape
    identity: str | None = None

    @property
    def is_starting(self) -> bool:
        return self.identity is None and "identity" in self.model_fields_set


class _Listing(BaseModel):
    models: list[_Card]
    takes_overlays: Any = False


@asynccontextmanager
async def remote(
    url: str, models: Sequence[str | None], key_variable: str, asked: Iterable[str | None]
) -> AsyncIterator[Sequence[Target]]:
    """A target for each of `models`. For None, the server's default model answers, or the one that a row names."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(aclosing(Client(url, key_variable))) for _ in models]
        yield [await _target(client, url, model, asked) for client, model in zip(clients, models, strict=True)]


async def _target(client: Client, url: str, model: str | None, asked: Iterable[str | None]) -> Target:
    target = _Remote(client, url, model)
    cards = await target.started_cards()
    if model is not None or not (target.takes_overlays or _has_overlays(cards)):
        return target.identified_by(cards)
    own_names = models_asked_for(asked, {card.name: card.aliases for card in cards})
    targets = {name: _Remote(client, url, name).identified_by(cards) for name in own_names.values()}
    return target_for_rows(own_names, targets)


def _has_overlays(cards: list[_Card]) -> bool:
    return len(cards) > 1 and all(card.identity for card in cards)


class _Remote:
    identity: Identity

    def __init__(self, client: Client, url: str, model: str | None) -> None:
        self._client = client
        self._url = url
        self._wanted = model
        self.takes_overlays = False  # if so, the one model that it lists just now mustn't answer for another
        self._signature: str | None = None  # the identity digest, which our servers send with each answer
        self._has_unsigned_answers = False
        self._has_changed = False
        self._answers_as: object = None
        self._failures_in_a_row = 0

    def identified_by(self, cards: list[_Card]) -> Self:
        self.identity, self._signature = self._identify(cards)
        return self

    async def decide(self, request: DecisionRequest, failed_before: bool = False) -> Response:
        asked = request.model_dump(include={"state", "questions"}, exclude_unset=True)
        reply = await self._client.send("/v1/systemone", {"model": self.identity.name, **asked})
        if reply.is_success:
            self._check_author(reply)
            self._failures_in_a_row = 0
            return dict(reply.document)
        has_stopped = reply.is_unreachable or (reply.status == 503 and self._signature)  # ours drains, or has stalled
        if has_stopped or reply.status in _NO_REQUEST_WOULD_DO or _blames_the_model_name(reply):
            raise self._lost(reply)
        if reply.status not in _REQUESTS_FAULT:
            # If the server is gone or fails every request, stop the run, and don't mark every row as failed.
            await self._require_same_model()
            self._failures_in_a_row += not failed_before
            if self._failures_in_a_row > _FAILURES_IN_A_ROW:
                raise self._lost(f"{self._failures_in_a_row} requests in a row failed. {reply}")
        raise RequestFailed(str(reply))

    async def confirm(self) -> None:
        if self._has_unsigned_answers:
            await self._require_same_model()

    def _check_author(self, reply: Reply) -> None:
        signature, name = reply.headers.get(IDENTITY_HEADER), reply.document.get("model")
        if self._signature is None or signature is None:
            self._has_unsigned_answers = True
        elif signature != self._signature:
            raise self._changed()
        # An alias such as jev-latest may move to another version.
        self._answers_as = self._answers_as or name
        if name != self._answers_as:
            raise self._changed()

    async def _require_same_model(self) -> None:
        if self._has_changed or self._identify(await self.started_cards()) != (self.identity, self._signature):
            raise self._changed()

    def _identify(self, cards: list[_Card]) -> tuple[Identity, str | None]:
        if _has_overlays(cards):  # as if that model were served alone, so that a run resumes beside other overlays
            cards = [card for card in cards if card.name == self._wanted] or cards[:1]
        name = self._wanted or (cards[0].name if len(cards) == 1 else _DEFAULT_MODEL)
        card = next((card for card in cards if card.name == name), None)
        description = card.description if card else "; ".join([self._url, *(each.description for each in cards)])
        if card is None and len(cards) == 1:
            card = cards[0]  # the name is an alias of that one
        if card and card.identity:
            return Identity(name, description, card.numerics, card.temperature, card.prompt), card.identity
        return Identity(name, description), None

    async def started_cards(self) -> list[_Card]:
        for wait in (0, *WAITS):
            await asyncio.sleep(wait)
            cards = await self._cards()
            if not any(card.is_starting for card in cards):
                return cards
        raise self._lost("It is still loading its model.")

    async def _cards(self) -> list[_Card]:
        reply = await self._client.send("/v1/models")
        if reply.status not in (200, 404, 405):
            raise self._lost(reply)
        try:
            listing = _Listing.model_validate(reply.document)
        except ValidationError:
            return []  # a server needn't have the listing, or may give it another shape
        self.takes_overlays = listing.takes_overlays is True
        return listing.models

    def _changed(self) -> TargetLost:
        self._has_changed = True
        return self._lost(f"Its model changed during the run. It was {self.identity}.")

    def _lost(self, cause: Reply | str) -> TargetLost:
        needs_key = isinstance(cause, Reply) and cause.status == 401
        hint = f" Set {self._client.key_variable}." if needs_key else ""
        return TargetLost(f"Can't use {self._url}: {str(cause).removesuffix('.')}.{hint}")


def _blames_the_model_name(reply: Reply) -> bool:
    problems = reply.detail if isinstance(reply.detail, list) else []
    return any(isinstance(problem, dict) and problem.get("loc") == ["body", "model"] for problem in problems)
