"""A row's labels as option names, however they were spelled."""

from pathlib import Path
from typing import Any

from fev4b_vllm.api.schema import DecisionRequest, Noul, Question, Score
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.distributions import option_names
from fev4b_vllm.tools.reader import Row, find_key

_TRUTH = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}


def labels_of(path: Path, row: Row, request: DecisionRequest) -> dict[str, str]:
    """By question id. A question with no label, or a null or empty one, is left out."""
    given = row.fields.get("labels")
    if not isinstance(given, dict):
        raise InputError(f"{path} line {row.line}: `labels` must be an object with a label for each question id.")
    labels = {}
    for key, value in given.items():
        if (name := find_key(request.questions, key)) is None:
            raise InputError(f"{path} line {row.line}: the label {key!r} belongs to no question.")
        if value is None or value == "":
            continue
        options = _options_meant(request.questions[name], value)
        if len(options) != 1:
            fault = "fits two levels; write the level's own text, in quotes" if options else "is none of its options"
            names = ", ".join(option_names(request.questions[name])[:20])
            raise InputError(f"{path} line {row.line}: the label {value!r} of {name!r} {fault} ({names}).")
        labels[name] = options.pop()
    return labels


def _options_meant(question: Question, value: Any) -> set[str]:
    text = str(value).strip()
    if isinstance(question, Noul):
        return set(filter(None, [_TRUTH.get(text.casefold().removesuffix(".0"))]))
    names = option_names(question)
    named = set(filter(None, [find_key(names, str(value)) or find_key(names, text.removesuffix(".0"))]))
    if not isinstance(question, Score):
        return named
    levels = [level if isinstance(level, str) else "" for level in question.criteria]
    meant = find_key(levels, text.removesuffix(".0") if isinstance(value, float) else text)
    described = {name for name, level in zip(names, levels, strict=True) if level == meant}
    # On a scale written "1" to "5", the number 3 may be either of two levels. The text "3" is one.
    return (described or named) if isinstance(value, str) else described | named
