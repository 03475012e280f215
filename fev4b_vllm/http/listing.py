"""The bodies of GET /v1/models and /v1/models/NAME. Each serves both System One's clients and OpenAI's."""

from datetime import UTC, datetime
from typing import Literal

from typing_extensions import TypedDict

from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.serving.registry import ServedModel


class ModelCard(TypedDict):
    name: str
    description: str
    release_date: str
    output_modality: Literal["probabilistic_decision"]
    aliases: list[str]
    temperature: float | None
    prompt: str | None
    numerics: str | None  # this and `identity` are null while the engine starts
    identity: str | None


class OpenAIModel(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class OneModel(ModelCard, OpenAIModel):
    pass


class ModelList(TypedDict):
    models: list[ModelCard]
    object: Literal["list"]
    data: list[OpenAIModel]


def list_models(decider: Decider) -> ModelList:
    cards = [_card(entry, decider.model.release_date) for entry in decider.registry.entries]
    return {"models": cards, "object": "list", "data": list(map(_for_openai, cards))}


def describe_model(decider: Decider, name: str) -> OneModel:
    """An alias gives the model that would answer, under its own name."""
    card = _card(decider.registry.find(name), decider.model.release_date)
    return {**_for_openai(card), **card}


def _for_openai(card: ModelCard) -> OpenAIModel:
    created = int(datetime.fromisoformat(card["release_date"]).replace(tzinfo=UTC).timestamp())
    return {"id": card["name"], "object": "model", "created": created, "owned_by": "fev4b-vllm"}


def _card(entry: ServedModel, release_date: str) -> ModelCard:
    identity = entry.identity
    return {
        "name": identity.name,
        "description": identity.description,
        "release_date": release_date,
        "output_modality": "probabilistic_decision",
        "aliases": list(entry.aliases),
        "temperature": identity.temperature,
        "prompt": identity.prompt,
        "numerics": identity.numerics,
        "identity": identity.digest if identity.numerics else None,
    }
