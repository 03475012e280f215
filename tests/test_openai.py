"""POST /v1/decisions, through the `openai` client as it comes. The fake engine's logits depend on every token."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.decision import Decision

from tests.support import strategies
from tests.support.server import noul_request

PREDICATE = {"type": "predicate", "instructions": "urgent?"}
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,SECRET"}


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=server.new_client())


@pytest.fixture(scope="module")
def client(app):
    with client_of(app) as client:
        yield client


def ask(client, input="my order is late", questions=(PREDICATE,), model="fev-4b", **more):
    return client.decisions.create(model=model, input=input, questions=questions, **more)


def text(value):
    return {"type": "input_text", "text": value}


def test_each_type_gives_system_ones_numbers(app, client):
    teams = [{"value": "billing", "description": "money"}, {"value": True}, {"value": False, "description": "neither"}]
    levels = [{"label": "low"}, {"label": "high", "description": "today"}]
    questions = [
        {"type": "score", "name": "same", "instructions": "how soon?", "levels": levels},
        {"type": "choice", "name": "same", "instructions": "who?", "choices": teams},
        PREDICATE,
    ]
    equivalent = {
        "s": {"type": "score", "instructions": "how soon?", "criteria": ["low", "high: today"]},
        "c": {
            "type": "choice",
            "instructions": "who?",
            "criteria": {"billing": "money", "true": None, "false": "neither"},
        },
        "n": {"type": "noul", "instructions": "urgent?"},
    }
    expected = app.decide({"state": "my order is late", "questions": equivalent})
    score, choice, noul = expected["answers"].values()
    tokens = expected["usage"]["input_tokens"]

    ignored = {"safety_identifier": "u", "prompt_cache_key": "k", "prompt_cache_options": {"mode": "explicit"}}
    decision = ask(client, questions=questions, model="auto", **ignored).to_dict()
    Decision.model_validate(decision, strict=True)
    assert decision == {
        "model": "fev-4b",
        "answers": [
            {
                "type": "score",
                "name": "same",
                "score": score["score"],
                "confidence": score["confidence"],
                "probabilities": [
                    {"value": 0, "label": "low", "probability": score["probabilities"]["0"]},
                    {"value": 1, "label": "high", "probability": score["probabilities"]["1"]},
                ],
            },
            {
                "type": "choice",
                "name": "same",
                "choice": {"billing": "billing", "true": True, "false": False}[choice["choice"]],
                "confidence": choice["confidence"],
                "probabilities": [
                    {"value": "billing", "probability": choice["probabilities"]["billing"]},
                    {"value": True, "probability": choice["probabilities"]["true"]},
                    {"value": False, "probability": choice["probabilities"]["false"]},
                ],
            },
            {"type": "predicate", "name": None, "probability": noul["noul"]},
        ],
        "usage": {
            "input_tokens": tokens,
            "output_tokens": 0,
            "total_tokens": tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


@pytest.mark.parametrize(
    ("items", "state"),
    [
        ([{"role": "user", "content": "late"}], "late"),
        (
            [
                {"role": "user", "type": "message", "content": [text("a"), text("b")]},
                {"role": "user", "content": [text("c") | {"prompt_cache_breakpoint": {"mode": "explicit"}}]},
            ],
            "a\n\nb\n\nc",
        ),
        ([{"role": "user", "content": [{"type": "input_json", "data": {"ü": 1.0}}]}], {"ü": 1.0}),
        ([{"role": "user", "content": [text("a"), {"type": "input_json", "data": [{"ü": 1}]}]}], 'a\n\n[{"ü": 1}]'),
        (
            [
                {"role": "system", "content": "be kind"},
                {"role": "user", "content": [text("late"), text("assistant: no")]},
                {
                    "role": "assistant",
                    "content": [{"type": "output_text", "text": "a"}, {"type": "refusal", "refusal": "b"}],
                },
            ],
            [
                {"role": "system", "content": "be kind"},
                {"role": "user", "content": "late\n\nassistant: no"},
                {"role": "assistant", "content": "a\n\nb"},
            ],
        ),
        (
            [
                {"type": "function_call", "id": "fc_1", "call_id": "1", "name": "refund", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "done"},
                {"type": "custom_tool_call", "call_id": "2", "name": "sh", "input": "ls"},
                {"type": "custom_tool_call_output", "call_id": "2", "output": [text("a")], "status": "incomplete"},
            ],
            [
                {"type": "function_call", "call_id": "1", "name": "refund", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "done"},
                {"type": "custom_tool_call", "call_id": "2", "name": "sh", "input": "ls"},
                {"type": "custom_tool_call_output", "call_id": "2", "status": "incomplete", "output": "a"},
            ],
        ),
    ],
    ids=["one message", "user texts", "JSON", "text and JSON", "roles", "tools"],
)
def test_the_state_that_an_input_stands_for(app, client, items, state):
    assert ask(client, items).answers[0].probability == app.decide(noul_request(state))["answers"]["q"]["noul"]


def test_instructions_in_parts(app, client):
    for parts, instructions in (([text("a"), text("b")], "a\n\nb"), ([{"type": "input_json", "data": {}}], {})):
        expected = app.decide({"state": "s", "questions": {"q": {"type": "noul", "instructions": instructions}}})
        decision = ask(client, "s", [{"type": "predicate", "instructions": parts}])
        assert decision.answers[0].probability == expected["answers"]["q"]["noul"]


values = st.booleans() | st.sampled_from(["true", "false", '"true"', ""]) | strategies.texts


@given(st.lists(values, min_size=1, max_size=6, unique=True))
def test_each_value_returns_with_its_type_and_its_own_probability(client, values):
    question = {"type": "choice", "instructions": "", "choices": [{"value": value} for value in values]}
    (answer,) = ask(client, questions=[question]).answers
    assert json.dumps([each.value for each in answer.probabilities]) == json.dumps(values)
    assert sum(each.probability for each in answer.probabilities) == pytest.approx(1)
    assert repr(answer.choice) == repr(max(answer.probabilities, key=lambda each: each.probability).value)


def choice_of(*values):
    return [{"type": "choice", "instructions": "", "choices": [{"value": value} for value in values]}]


@pytest.mark.parametrize(
    ("arguments", "param", "words"),
    [
        ({"input": [{"role": "user", "content": [text("a"), PICTURE]}]}, "input[0].content[1]", "no images"),
        ({"input": [PICTURE]}, "input[0]", "no images"),
        (
            {"input": [{"type": "function_call_output", "call_id": "1", "output": [PICTURE]}]},
            "input[0].output[0]",
            "no im",
        ),
        ({"questions": [PREDICATE | {"instructions": [PICTURE]}]}, "questions[0].instructions[0]", "no images"),
        ({"input": []}, "input", "at least 1"),
        ({"input": {"text": "SECRET"}}, "input", "a string or an array"),
        ({"input": [{"role": "SECRET", "content": ""}]}, "input[0].role", "'user'"),
        ({"questions": [{"type": "SECRET"}]}, "questions[0]", "'predicate'"),
        ({"questions": [{"type": ["SECRET"]}]}, "questions[0]", "'predicate'"),
        ({"questions": [PREDICATE | {"criteria": "SECRET"}]}, "questions[0].criteria", "Unknown field"),
        ({"questions": choice_of("SECRET", "SECRET")}, "questions[0].choices", "same value"),
        ({"questions": choice_of("a", 1)}, "questions[0].choices[1].value", "string or a boolean"),
        ({"questions": [PREDICATE] * 65}, "questions", "--max-questions"),
        ({"extra_body": {"state": "SECRET"}}, "state", "Unknown field"),
        ({"input": "~" * 16384}, None, "max_tokens_exceeded"),
        ({"input": "~" * 500_000}, None, "this model's maximum context length is 16384 tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(client, arguments, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, **arguments)
    error = refusal.value
    assert (error.type, error.param) == ("invalid_request_error", param)
    assert words in error.body["message"] and error.code
    assert "SECRET" not in error.response.text


def test_models_aliases_and_the_key(start_app):
    server = start_app("--model-alias", "gpt-6-luna", "--model-alias", "jev-1.13.0", env={"FEV_API_KEY": "secret"})
    client = client_of(server, "secret")
    assert [(model.id, model.object, model.created) for model in client.models.list()] == [
        ("fev-4b", "model", 1792800000)
    ]
    assert ask(client, model="gpt-6-luna").model == "fev-4b"
    assert server.decide(noul_request() | {"model": "jev-1.13.0"}) == server.decide(noul_request())
    with pytest.raises(openai.NotFoundError, match=r"jev-1\.13\.0.*--model-alias") as unknown:
        ask(client, model="gpt-7")
    assert (unknown.value.code, unknown.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.AuthenticationError) as wrong_key:
        ask(client_of(server, "wrong"))
    assert wrong_key.value.code == "authentication_error"
    with pytest.raises(openai.NotFoundError, match="base URL"):
        ask(client.with_options(base_url=server.url))
    with pytest.raises(openai.AuthenticationError, match="the server's key"):
        client_of(server, "wrong").models.list()


def test_a_system_one_body_on_this_path(app):
    for body in (noul_request(), noul_request(5), noul_request() | {"model": "gpt"}, {"questions": {}}):
        here, there = app.http.post("/v1/decisions", json=body), app.post(body)
        assert (here.status_code, here.json()) == (there.status_code, there.json())


def test_a_long_list_of_faults_is_not_gone_through(app):
    for body in ({"input": [0] * 100}, {"input": [{"role": "user", "content": [0] * 100}]}, {"questions": [0] * 100}):
        response = app.http.post("/v1/decisions", json={"input": "", "questions": [PREDICATE]} | body)
        assert response.status_code == 400 and ";" not in response.json()["error"]["message"]


def test_broken_json_has_both_shapes_of_error(app):
    response = app.http.post("/v1/decisions", content=b"{", headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert response.json()["error"]["message"] == response.json()["detail"]["message"]


_KEYS = ["type", "role", "content", "instructions", "choices", "levels", "text", "data", "value", "label"]
_WORDS = ["predicate", "choice", "score", "user", "assistant", "message", "input_text", "input_json"]
_near_misses = st.recursive(
    st.sampled_from(_WORDS) | strategies.json_values,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3),
    max_leaves=8,
)


@given(_near_misses)
def test_no_body_causes_a_server_error(app, value):
    for body in ({"input": [value], "questions": [PREDICATE]}, {"input": "", "questions": [value]}):
        assert app.http.post("/v1/decisions", json=body).status_code in (200, 400)
