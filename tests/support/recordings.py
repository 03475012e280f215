"""Recorded answers in a package, laid out as Fev's author has them."""

import json

from tests.support.package import write_manifest

EXAMPLE = "examples/typed-request.json"
PREDICTIONS = "evaluation/benchmarks/fev/predictions.jsonl"


def _response_of(request, probabilities, tokens):
    """`probabilities` has a list for each question."""
    answers = {}
    for (name, question), each in zip(request["questions"].items(), probabilities, strict=True):
        if question["type"] == "noul":
            answers[name] = {"type": "noul", "noul": each[1]}
        else:
            options = question["criteria"] if question["type"] == "choice" else map(str, range(len(each)))
            answers[name] = {"type": question["type"], "probabilities": dict(zip(options, each, strict=True))}
    return {"model": "fev-4b", "answers": answers, "usage": {"input_tokens": tokens}}


def add_recordings(package, requests, responses):
    """The first is the example. The others are benchmark rows with labels, whose answers lie among others'."""
    (example, *rows), (example_response, *others) = requests, responses
    labelled = [
        row
        | {"id": f"row-{n}", "domain": "test", "questions": {k: q | {"label": 0} for k, q in row["questions"].items()}}
        for n, row in enumerate(rows)
    ]
    predictions = [{"id": f"row-{n}", "response": each, "wallMs": 90.5} for n, each in enumerate(others)]
    predictions += [{"id": "private", "response": example_response}, {"id": "failed", "error": "TimeoutError"}]
    contents = {
        EXAMPLE: json.dumps({"model": "fev-4b", **example}, indent=2, ensure_ascii=False),
        "evaluation/api-verification.json": json.dumps({"typedAnswers": example_response["answers"]}),
        "evaluation/benchmarks/russian-typed.jsonl": _lines(labelled),
        PREDICTIONS: _lines(reversed(predictions)),
    }
    for name, content in contents.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(content, encoding="utf-8")
    write_manifest(package)
    return package


def add_oracles_recordings(package, requests, **fault):
    """The answers of transformers and PEFT, in the author's place."""
    from tests.support.reference import Reference

    oracle = Reference(package, package / "adapter")
    responses = [_response_of(each, oracle.probabilities(each, **fault), len(oracle.encode(each))) for each in requests]
    return add_recordings(package, requests, responses)


def _lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
