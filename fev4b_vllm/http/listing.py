"""The routes that list models. Each body serves both System One's clients and OpenAI's."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import APIRouter, Request
from typing_extensions import TypedDict

from fev4b_vllm.http.context import RequestContext
from fev4b_vllm.http.openapi import error_responses
from fev4b_vllm.http.responses import ErrorForOpenAI
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving.registry import ServedModel

router = APIRouter(responses=error_responses(503))


class ModelCard(TypedDict):
    name: str
    description: str
    release_date: str
    output_modality: Literal["probabilistic_decision"]
    aliases: list[str]
    temperature: float | None
    prompt: str | None
    numerics: str | None  # this and `identity` are null until the engine has started
    identity: str | None


class OpenAIModel(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class OneModel(OpenAIModel, ModelCard):
    pass


class ModelList(TypedDict):
    models: list[ModelCard]
    takes_overlays: bool  # even if it has none just now, or none for this key
    object: Literal["list"]
    data: list[OpenAIModel]


@router.get("/v1/models", response_model=ModelList)
async def list_models(http: Request) -> dict[str, Any]:
    """The served models that the caller's key may use, the default first."""
    decider, allowed = AppState.of(http).decider, RequestContext.of(http.scope).models
    models = [_describe(entry, decider.model.release_date) for entry in decider.registry.visible(allowed)]
    return {"models": models, "takes_overlays": decider.model.slots > 1, "object": "list", "data": models}


@router.get(
    "/v1/models/{name:path}",  # a Hub id has a slash
    response_model=OneModel,
    responses={404: {"model": ErrorForOpenAI, "description": "Unknown model"}},
    openapi_extra={"parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]},
)
async def describe_model(http: Request) -> dict[str, Any]:
    """The model that answers to a name. An alias gives that model under its own name."""
    decider, allowed = AppState.of(http).decider, RequestContext.of(http.scope).models
    return _describe(decider.registry.find(http.path_params["name"], allowed), decider.model.release_date)


def _describe(entry: ServedModel, release_date: str) -> dict[str, Any]:
    """The fields of both formats. FastAPI keeps those that the response model names."""
    return asdict(entry.identity) | {
        "release_date": release_date,
        "output_modality": "probabilistic_decision",
        "aliases": entry.aliases,
        "identity": entry.identity.digest if entry.identity.numerics else None,
        "id": entry.name,
        "object": "model",
        "created": int(datetime.fromisoformat(release_date).replace(tzinfo=UTC).timestamp()),
        "owned_by": "fev4b-vllm",
    }
