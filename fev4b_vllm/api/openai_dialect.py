"""Translates OpenAI's Decisions API to System One, and back. No number is computed here."""

import json
from typing import Any

from pydantic import ValidationError

from fev4b_vllm.api import openai_schema as openai
from fev4b_vllm.api.content import Value, show
from fev4b_vllm.api.schema import (
    MAX_PROBLEMS,
    Answer,
    Choice,
    DecisionRequest,
    DecisionResponse,
    Noul,
    Question,
    Score,
    problem_at,
)
from fev4b_vllm.errors import InvalidRequest

UNKNOWN_MODEL = "model_not_found"


def is_system_one(document: Any) -> bool:
    """Perplexity's callers post System One's body to OpenAI's path."""
    if not isinstance(document, dict) or "input" in document:
        return False
    return "state" in document or isinstance(document.get("questions"), dict)


def validate(document: Any) -> openai.OpenAIRequest:
    try:
        return openai.OpenAIRequest.model_validate(document)
    except ValidationError as error:
        problems = []
        for details in error.errors()[:MAX_PROBLEMS]:
            keys = [key for key in details["loc"] if not str(key).startswith("<")]
            problems.append(problem_at(keys, details))
        raise InvalidRequest(problems) from None


def to_system_one(request: openai.OpenAIRequest) -> DecisionRequest:
    # Don't validate again: joining texts, and a transcript's two extra levels of JSON, could fail a valid request.
    questions = {str(position): _question(question) for position, question in enumerate(request.questions)}
    return DecisionRequest.model_construct(
        model=request.model, state=_state(request.input), questions=questions, priority=request.priority
    )


def from_system_one(request: openai.OpenAIRequest, response: DecisionResponse) -> openai.OpenAIResponse:
    tokens = response["usage"]["input_tokens"]
    return {
        "model": response["model"],
        "answers": [_result(*pair) for pair in zip(request.questions, response["answers"].values(), strict=True)],
        "usage": {
            "input_tokens": tokens,
            "output_tokens": 0,
            "total_tokens": tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def as_error(invalid: InvalidRequest) -> openai.OpenAIError:
    first = invalid.problems[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"][1:])
    return {
        "message": str(invalid),
        "type": "invalid_request_error",
        "param": path.removeprefix(".") or None,
        "code": UNKNOWN_MODEL if first["type"] == "unknown_model" else first["type"],
    }


def _state(items: list[openai.Item]) -> Value:
    from_user = [item for item in items if isinstance(item, openai.Message) and item.role == "user"]
    if len(from_user) == len(items):
        return _joined([part for message in from_user for part in message.content])
    # A transcript stays JSON, so that no text can pose as another speaker's turn.
    return [_transcript_entry(item) for item in items]


def _transcript_entry(item: openai.Item) -> dict[str, Any]:
    entry = {} if isinstance(item, openai.Message) else {"type": item.type}
    given = {name: value for name, value in item if name != "type" and value is not None}
    return entry | {name: _joined(value) if isinstance(value, list) else value for name, value in given.items()}


def _joined(parts: list[openai.Part]) -> Value:
    values = [_value(part) for part in parts]
    return values[0] if len(values) == 1 else "\n\n".join(map(show, values))


def _value(part: openai.Part) -> Value:
    if isinstance(part, openai.InputJson):
        return part.data
    return part.refusal if isinstance(part, openai.Refusal) else part.text


def _question(question: openai.Question) -> Question:
    instructions = _joined(question.instructions)
    if isinstance(question, openai.ChoiceQuestion):
        descriptions = [option.description for option in question.choices]
        criteria: dict[str, Value | None] = dict(zip(_option_names(question), descriptions, strict=True))
        return Choice.model_construct(type="choice", instructions=instructions, criteria=criteria)
    if isinstance(question, openai.ScoreQuestion):
        levels: list[Value] = [
            f"{level.label}: {level.description}" if level.description else level.label for level in question.levels
        ]
        return Score.model_construct(type="score", instructions=instructions, criteria=levels)
    return Noul.model_construct(type="noul", instructions=instructions)


def _option_names(question: openai.ChoiceQuestion) -> list[str]:
    names = [show(option.value) for option in question.choices]
    if all(names) and len(set(names)) == len(names):
        return names
    # JSON quoting distinguishes "true" from true, and gives the empty string a name.
    return [json.dumps(option.value, ensure_ascii=False) for option in question.choices]


def _result(question: openai.Question, answer: Answer) -> openai.Result:
    if answer["type"] == "noul":
        return {"type": "predicate", "name": question.name, "probability": answer["noul"]}
    if answer["type"] == "choice":
        assert isinstance(question, openai.ChoiceQuestion)
        values = dict(zip(answer["probabilities"], (option.value for option in question.choices), strict=True))
        return {
            "type": "choice",
            "name": question.name,
            "choice": values[answer["choice"]],
            "confidence": answer["confidence"],
            "probabilities": [{"value": values[name], "probability": p} for name, p in answer["probabilities"].items()],
        }
    assert isinstance(question, openai.ScoreQuestion)
    return {
        "type": "score",
        "name": question.name,
        "score": answer["score"],
        "confidence": answer["confidence"],
        "probabilities": [
            {"value": value, "label": level.label, "probability": answer["probabilities"][str(value)]}
            for value, level in enumerate(question.levels)
        ],
    }
