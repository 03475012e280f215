"""The System One request and response."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, PlainValidator, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema
from typing_extensions import TypedDict

from fev4b_vllm.api.content import NO_MEDIA, Content, Value
from fev4b_vllm.errors import InvalidRequest, Problem

MAX_OPTIONS = 255
MAX_PROBLEMS = 20

_MESSAGES = {"extra_forbidden": "Unknown field", "model_type": "Input should be an object"}


def _only(neutral: list[Any], kind: str, refusal: str) -> GetPydanticSchema:
    """A field that accepts and ignores the `neutral` values, which change nothing, and refuses all others."""

    def check(value: object) -> None:
        # Python takes True for 1, and 0 for False.
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
            raise PydanticCustomError(kind, refusal)

    return GetPydanticSchema(
        lambda *_: core_schema.no_info_plain_validator_function(check), lambda *_: {"enum": neutral}
    )


def _one_if_positive(value: object) -> int:
    return int(isinstance(value, int | float) and not isinstance(value, bool) and value > 0)


Name = Annotated[str, Field(min_length=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Ignored = Annotated[None, PlainValidator(lambda _: None), Field(description="Can't change an answer. Ignored.")]
# In vLLM, the default is 0 and a higher number is served later.
Priority = Annotated[
    int,
    PlainValidator(_one_if_positive),
    Field(description="A positive number means bulk. Any other value is ignored."),
]
NoMedia = Annotated[None, _only([None, [], {}], "image_unsupported", NO_MEDIA)]
NoTemperature = Annotated[
    None, _only([None, 1], "temperature_unsupported", "A request can't set a temperature. Leave it out")
]
NoInstructions = Annotated[
    None, _only([None, "", [], {}], "unsupported", "Put instructions into each question, or into the state")
]
NoTemplateOptions = Annotated[
    None, _only([None, {}, {"enable_thinking": False}], "unsupported", "A request can't change the prompt's template")
]
NoReadOptions = Annotated[None, _only([None, {}], "unsupported", "This model takes no such options")]
NoQuestionMode = Annotated[
    None, _only([None, False], "unsupported", "A request can't choose this. The server's --question-mode does")
]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class NoulCriteria(Strict):
    true: Content | None = None
    false: Content | None = None


class Noul(Strict):
    """A yes-or-no question."""

    type: Literal["noul"]
    instructions: Content | None = None
    criteria: NoulCriteria | None = None


class Choice(Strict):
    """One of several named options."""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[Name, Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)


class Score(Strict):
    """A place on a scale of ordered levels."""

    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content] = Field(min_length=2, max_length=MAX_OPTIONS)


Question = Noul | Choice | Score


class NeutralFields(Strict):
    """What gateways and the callers of other servers add to a request. None of it can change an answer."""

    user: Ignored = None
    session_id: Ignored = None
    trace: Ignored = None
    provider: Ignored = None
    metadata: Ignored = None
    request_id: Ignored = None
    keep_alive: Ignored = None
    cache_salt: Ignored = None
    priority: Priority = 0
    images: NoMedia = None
    assets: NoMedia = None
    audio: NoMedia = None
    videos: NoMedia = None
    temperature: NoTemperature = None
    instructions: NoInstructions = None
    chat_template_kwargs: NoTemplateOptions = None
    read_kwargs: NoReadOptions = None
    joint: NoQuestionMode = None


class DecisionRequest(NeutralFields):
    model: str | None = None
    state: Content
    questions: dict[Name, Annotated[Question, Field(discriminator="type")]] = Field(min_length=1)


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
    legend: dict[str, Value]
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


class Tokenized(TypedDict):
    """The request is short enough if `input_tokens` is at most `limit`."""

    input_tokens: int
    limit: int
    prompts: list[str]


def validate_request(document: Any) -> DecisionRequest:
    try:
        return DecisionRequest.model_validate(document)
    except ValidationError as error:
        raise InvalidRequest([_problem(details) for details in error.errors()[:MAX_PROBLEMS]]) from None


def problem_at(path: list[str | int], details: ErrorDetails) -> Problem:
    """Converts a pydantic error, leaving out the input and the names of our classes."""
    message = _MESSAGES.get(details["type"], details["msg"])
    return {"loc": ["body", *path], "msg": message, "type": details["type"]}


def _problem(details: ErrorDetails) -> Problem:
    path = list(details["loc"])
    if path[:1] == ["questions"] and path[2:3] in (["noul"], ["choice"], ["score"]):
        del path[2]  # pydantic's name for the union's branch isn't a key of the request
    if details["type"] not in ("union_tag_invalid", "union_tag_not_found"):
        return problem_at(path, details)
    message = "Input should be 'noul', 'choice' or 'score'"  # pydantic's own text echoes the input
    if details.get("ctx", {}).get("tag") == "box":
        message = f"This model reads no images, so it answers no 'box' questions. {message}"
    return problem_at([*path, "type"], details | {"msg": message})
