"""The request and response of OpenAI's Decisions API."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, PlainValidator, Tag, field_validator
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from fev4b_vllm.api.content import NO_MEDIA, Content, Text
from fev4b_vllm.api.schema import MAX_OPTIONS, Ignored, NeutralFields, Probability, Strict


def _by_type(refusal: str, default: str | None = None) -> Discriminator:
    """Chooses a union's member by `type`, with our own error message, because pydantic's would echo the input."""

    def tag(value: object) -> str | None:
        # The brackets distinguish a tag from a key in an error's path.
        return f"<{value.get('type', default)}>" if isinstance(value, dict) else None

    return Discriminator(tag, custom_error_type="unknown_type", custom_error_message=refusal)


class InputText(Strict):
    type: Literal["input_text"]
    text: Text
    prompt_cache_breakpoint: Ignored = None


class OutputText(Strict):
    type: Literal["output_text"]
    text: Text


class Refusal(Strict):
    type: Literal["refusal"]
    refusal: str


class InputJson(Strict):
    type: Literal["input_json"]
    data: Content


Part = Annotated[
    Annotated[InputText, Tag("<input_text>")]
    | Annotated[OutputText, Tag("<output_text>")]
    | Annotated[Refusal, Tag("<refusal>")]
    | Annotated[InputJson, Tag("<input_json>")],
    _by_type(f"A part should be text or JSON. {NO_MEDIA}"),
]


def _as_list(value: object, for_a_string: object) -> object:
    if not isinstance(value, str | list):
        raise PydanticCustomError("content_type", "Input should be a string or an array")
    return [for_a_string] if isinstance(value, str) else value


def _as_parts(value: object) -> object:
    return _as_list(value, {"type": "input_text", "text": value})


# Validation stops at a list's first error, because describing 300,000 of them would block the server for a second.
Parts = Annotated[
    list[Part], Field(fail_fast=True), BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])
]


class Message(Strict):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts
    phase: str | None = None


class _ToolItem(Strict):
    call_id: str
    id: Ignored = None
    status: str | None = None


class FunctionCall(_ToolItem):
    type: Literal["function_call"]
    namespace: str | None = None
    name: str
    arguments: Text


class FunctionOutput(_ToolItem):
    type: Literal["function_call_output"]
    output: Parts


class CustomCall(_ToolItem):
    type: Literal["custom_tool_call"]
    namespace: str | None = None
    name: str
    input: Text


class CustomOutput(_ToolItem):
    type: Literal["custom_tool_call_output"]
    output: Parts


Item = Annotated[
    Annotated[Message, Tag("<message>")]
    | Annotated[FunctionCall, Tag("<function_call>")]
    | Annotated[FunctionOutput, Tag("<function_call_output>")]
    | Annotated[CustomCall, Tag("<custom_tool_call>")]
    | Annotated[CustomOutput, Tag("<custom_tool_call_output>")],
    _by_type(f"An item should be a message, a tool's call or its output. {NO_MEDIA}", "message"),
]


def _as_items(value: object) -> object:
    return _as_list(value, {"role": "user", "content": value})


def _string_or_boolean(value: object) -> str | bool:
    if not isinstance(value, str | bool):
        raise PydanticCustomError("value_type", "Input should be a string or a boolean")
    return value


class Option(Strict):
    value: Annotated[str | bool, PlainValidator(_string_or_boolean, json_schema_input_type=str | bool)]
    description: Text | None = None


class Level(Strict):
    label: Text
    description: Text | None = None


class _Question(Strict):
    instructions: Parts
    name: str | None = None


class PredicateQuestion(_Question):
    type: Literal["predicate"]


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=1, max_length=MAX_OPTIONS, description="No value may repeat.")

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: list[Option]) -> list[Option]:
        if len({option.value for option in choices}) < len(choices):
            raise PydanticCustomError("duplicate_value", "Two choices have the same value")
        return choices


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=MAX_OPTIONS)


Question = Annotated[
    Annotated[PredicateQuestion, Tag("<predicate>")]
    | Annotated[ChoiceQuestion, Tag("<choice>")]
    | Annotated[ScoreQuestion, Tag("<score>")],
    _by_type("A question's type should be 'predicate', 'choice' or 'score'"),
]
_Items = Annotated[list[Item], Field(min_length=1, fail_fast=True)]


class OpenAIRequest(NeutralFields):
    model: str | None = None
    input: Annotated[_Items, BeforeValidator(_as_items, json_schema_input_type=str | _Items)]
    questions: list[Question] = Field(min_length=1)
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None


class PredicateResult(TypedDict):
    type: Literal["predicate"]
    name: str | None
    probability: Probability


class OptionProbability(TypedDict):
    value: str | bool
    probability: Probability


class ChoiceResult(TypedDict):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: Probability
    probabilities: list[OptionProbability]


class LevelProbability(TypedDict):
    value: int
    label: str
    probability: Probability


class ScoreResult(TypedDict):
    type: Literal["score"]
    name: str | None
    score: float
    confidence: Probability
    probabilities: list[LevelProbability]


Result = PredicateResult | ChoiceResult | ScoreResult


class OpenAIUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class OpenAIResponse(TypedDict):
    model: str
    answers: list[Result]
    usage: OpenAIUsage


class OpenAIError(TypedDict):
    message: str
    type: str
    param: str | None
    code: str
