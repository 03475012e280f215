"""The System One request and response."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError
from typing_extensions import TypedDict

from fev4b_vllm.errors import InvalidRequest, Problem

MAX_OPTIONS = 255
_MAX_PROBLEMS = 20

_Content = str | dict[str, Any] | list[Any]


def _content(value: object) -> _Content:
    # One error for the union, where pydantic would give one for each member.
    if not isinstance(value, str | dict | list):
        raise PydanticCustomError("content_type", "Input should be a string, an object or an array")
    return value


Content = Annotated[_Content, PlainValidator(_content, json_schema_input_type=_Content)]
Name = Annotated[str, Field(min_length=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Ignored = Annotated[Any, Field(description="Added by gateways. Ignored.")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class NoulCriteria(_Strict):
    true: Content | None = None
    false: Content | None = None


class Noul(_Strict):
    """A yes-or-no question."""

    type: Literal["noul"]
    instructions: Content | None = None
    criteria: NoulCriteria | None = None


class Choice(_Strict):
    """One of several named options."""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[Name, Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)


class Score(_Strict):
    """A place on a scale of ordered levels."""

    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content] = Field(min_length=2, max_length=MAX_OPTIONS)


Question = Noul | Choice | Score


class DecisionRequest(_Strict):
    model: str | None = None
    state: Content
    questions: dict[Name, Annotated[Question, Field(discriminator="type")]] = Field(min_length=1)
    user: Ignored = None
    session_id: Ignored = None
    trace: Ignored = None
    provider: Ignored = None
    metadata: Ignored = None


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: Probability


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, Probability]
    confidence: Probability


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float
    legend: dict[str, _Content]
    probabilities: dict[str, Probability]
    confidence: Probability


Answer = NoulAnswer | ChoiceAnswer | ScoreAnswer


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int
    sequences: int


class DecisionResponse(TypedDict):
    model: str
    answers: dict[str, Answer]
    usage: Usage


def validate_request(document: Any) -> DecisionRequest:
    try:
        return DecisionRequest.model_validate(document)
    except ValidationError as error:
        raise InvalidRequest([_problem(details) for details in error.errors()[:_MAX_PROBLEMS]]) from None


def _problem(details: ErrorDetails) -> Problem:
    path, message = list(details["loc"]), details["msg"]
    if path[:1] == ["questions"] and path[2:3] in (["noul"], ["choice"], ["score"]):
        del path[2]  # pydantic's name for the union's branch isn't a key of the request
    if details["type"] in ("union_tag_invalid", "union_tag_not_found"):
        path.append("type")
        message = "Input should be 'noul', 'choice' or 'score'"  # pydantic's own text echoes the input
        if details.get("ctx", {}).get("tag") == "box":
            message = f"This model reads no images, so it answers no 'box' questions. {message}"
    elif details["type"] == "extra_forbidden":
        message = "Unknown field"
    elif details["type"] == "model_type":
        message = "Input should be an object"
    return {"loc": ["body", *path], "msg": message, "type": details["type"]}
