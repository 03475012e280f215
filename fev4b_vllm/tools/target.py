"""Where requests go: a System One server, or a model loaded here."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol

from typesafe_sdk import AsyncTypeSafeClient, Noul, RetryPolicy, TypeSafeAPIError, TypeSafeError
from typesafe_sdk.constants import DEFAULT_MODEL

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import FevError, InputError, InvalidRequest, TargetLost
from fev4b_vllm.settings import EngineSettings, ModelSettings

if TYPE_CHECKING:
    from fev4b_vllm.serving.decider import Decider

_TIMEOUT_SECONDS = 300  # a job can outwait an interactive caller, and a timeout only repeats the work
_RETRIES = RetryPolicy(max_retries=4, timeout=None)
_TRIVIAL = {"ping": Noul(instructions="Is it a test?")}


class RequestFailed(Exception):
    """This request failed, and others may still succeed."""


class Target(Protocol):
    identity: str  # tells this model from another

    async def decide(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """Raises RequestFailed for one request's fault, and TargetLost where no request would do better."""


@asynccontextmanager
async def remote(url: str, model: str | None, *key_variables: str) -> AsyncIterator[Target]:
    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url!r} is not a URL. Write it like http://127.0.0.1:8000.")
    key = next(filter(None, map(os.environ.get, key_variables)), "none")  # the SDK insists on one
    try:
        # Uncompressed, since not every System One server takes zstd.
        client = AsyncTypeSafeClient(
            api_key=key, base_url=url, retry=_RETRIES, timeout=_TIMEOUT_SECONDS, compression=False
        )
    except TypeSafeError as error:
        raise InputError(str(error)) from None
    async with client:
        target = _Remote(client, url, key_variables[0])
        await target.choose_model(model)
        yield target


@asynccontextmanager
async def local(model: ModelSettings, engine: EngineSettings) -> AsyncIterator[Target]:
    from fev4b_vllm.serving.decider import Decider

    decider = Decider.load(model, engine)
    await decider.start()
    try:
        yield _Local(decider)
    finally:
        await decider.close()


class _Remote:
    def __init__(self, client: AsyncTypeSafeClient, url: str, key_variable: str) -> None:
        self._client = client
        self._url = url
        self._key_variable = key_variable
        self._answered = 0
        self._model = self.identity = DEFAULT_MODEL

    async def choose_model(self, wanted: str | None) -> None:
        try:
            listed = {model.name: model.description for model in (await self._client.models.list()).models}
        except TypeSafeError as error:
            if not isinstance(error, TypeSafeAPIError) or error.status not in (200, 404, 405):
                raise self._lost(error) from None
            listed = {}  # a server needn't have the listing, or may give it another shape
        self._model = wanted or (next(iter(listed)) if len(listed) == 1 else DEFAULT_MODEL)
        descriptions = [listed[self._model]] if self._model in listed else [self._url, *listed.values()]
        self.identity = f"{self._model} ({'; '.join(descriptions)})"

    async def decide(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            validate_request(request)
        except InvalidRequest as error:
            raise RequestFailed(str(error)) from None
        failures: list[TypeSafeError] = []
        while len(failures) < 2:
            answered = self._answered
            try:
                return await self._send(request)
            except TypeSafeError as error:
                status = error.status if isinstance(error, TypeSafeAPIError) else None
                if status in (400, 413, 422) and not _blames_the_model_name(error):
                    raise RequestFailed(str(error)) from None
                if status != 429:
                    failures.append(error)
                elif self._answered > answered:
                    continue  # our own other requests are what fills it
            # A trivial request tells this row's fault from the server's, which must not be pinned on every row.
            try:
                await self._send({})
            except TypeSafeError as error:
                raise self._lost(error) from None
        raise RequestFailed(str(failures[-1]))

    async def _send(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        # The SDK refuses a noul without instructions, which servers take. `extra_body` gets past that check.
        response = await self._client.system_one("ping", _TRIVIAL, model=self._model, extra_body=request)
        self._answered += 1
        return dict(response.raw_http_response.json())

    def _lost(self, error: TypeSafeError) -> TargetLost:
        hint = f" Set {self._key_variable}." if isinstance(error, TypeSafeAPIError) and error.status == 401 else ""
        return TargetLost(f"Can't use {self._url}: {error}{hint}")


def _blames_the_model_name(error: TypeSafeError) -> bool:
    body = getattr(error, "body", None)
    detail = body.get("detail") if isinstance(body, dict) else None
    return isinstance(detail, list) and any(
        isinstance(problem, dict) and problem.get("loc") == ["body", "model"] for problem in detail
    )


class _Local:
    def __init__(self, decider: "Decider") -> None:
        self._decider = decider
        self.identity = f"{decider.model.name} ({decider.description})"

    async def decide(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return await self._decider.decide(validate_request(request))
        except FevError as error:
            if not isinstance(error, InvalidRequest):
                await asyncio.sleep(0.1)  # if the engine has died, its supervisor notices first
            if self._decider.status != "ready":
                raise TargetLost(f"The engine has {self._decider.status}.") from None
            raise RequestFailed(str(error)) from None
