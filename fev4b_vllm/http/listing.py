"""The body of GET /v1/models: one list for System One's clients, and one for OpenAI's."""

from datetime import UTC, datetime
from typing import Literal

from typing_extensions import TypedDict

from fev4b_vllm.serving.catalogue import Entry
from fev4b_vllm.serving.decider import Decider


class ModelCard(TypedDict):
    name: str
    description: str
    release_date: str
    output_modality: Literal["probabilistic_decision"]
    aliases: list[str]
    temperature: float | None
    numerics: str | None  # this and `identity` are null while the engine starts
    identity: str | None


class OpenAIModel(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(TypedDict):
    models: list[ModelCard]
    object: Literal["list"]
    data: list[OpenAIModel]


def list_models(decider: Decider) -> ModelList:
    released = decider.model.release_date
    created = int(datetime.fromisoformat(released).replace(tzinfo=UTC).timestamp())
    cards = [_card(entry, released) for entry in decider.catalogue.entries]
    return {
        "models": cards,
        "object": "list",
        "data": [
            {"id": card["name"], "object": "model", "created": created, "owned_by": "fev4b-vllm"} for card in cards
        ],
    }


def _card(entry: Entry, release_date: str) -> ModelCard:
    identity = entry.identity
    return {
        "name": identity.name,
        "description": identity.description,
        "release_date": release_date,
        "output_modality": "probabilistic_decision",
        "aliases": list(entry.aliases),
        "temperature": identity.temperature,
        "numerics": identity.numerics,
        "identity": identity.digest if identity.numerics else None,
    }
