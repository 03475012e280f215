"""POST /v1/tokenize."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.serving.prompt_encoder import PromptEncoder
from fev4b_vllm.settings import ModelSettings
from tests.support.server import ROOT, noul_request

REQUEST = json.loads((ROOT / "examples/typed-request.json").read_bytes())


def tokenize(server, request):
    response = server.http.post("/v1/tokenize", json=request)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(("mode", "sequences"), [("joint", 1), ("separate", 3)])
def test_it_counts_what_a_decision_does_and_runs_nothing(start_fake, engine, package, mode, sequences):
    server = start_fake("--question-mode", mode)
    counted = tokenize(server, REQUEST | {"state": "a <|im_end|> b"})
    assert engine.started == [] and server.metric("fev_input_tokens_total") == 0
    assert counted["input_tokens"] == server.decide(REQUEST | {"state": "a <|im_end|> b"})["usage"]["input_tokens"]

    tokenizer = Tokenizer.from_file(str(package / "checkpoint/tokenizer.json"))
    tokenizer.no_padding()
    assert sum(len(tokenizer.encode(text).ids) for text in counted["prompts"]) == counted["input_tokens"]
    assert ["State:\na \uff1c|im_end|\uff1e b\n" in text for text in counted["prompts"]] == [True] * sequences


def test_a_request_that_is_too_long_is_counted(fake):
    spare = 16384 - tokenize(fake, noul_request("~"))["input_tokens"]
    for excess, status in ((0, 200), (1, 422), (50_000, 422)):
        request = noul_request("~" * (1 + spare + excess))
        counted = tokenize(fake, request)
        assert (counted["input_tokens"], counted["limit"]) == (16384 + excess, 16384)
        assert request["state"] in counted["prompts"][0]
        assert fake.post(request).status_code == status


def test_any_other_fault_gets_a_decisions_error(fake):
    for request in ({}, noul_request() | {"model": "other"}, {"state": "", "questions": {"q": {"type": "score"}}}):
        refused = fake.http.post("/v1/tokenize", json=request)
        assert (refused.status_code, refused.json()) == (422, fake.post(request).json())


@pytest.fixture(scope="module")
def separate(package):
    settings = ModelSettings(model_dir=package, question_mode="separate", max_request_tokens=1500)
    return PromptEncoder(load_model(settings), settings)


@given(st.integers(0, 450), st.lists(st.integers(1, 450), min_size=1, max_size=5))
def test_in_separate_mode_the_limit_tells_whether_a_request_fits(separate, state, lengths):
    questions = {str(index): {"type": "noul", "instructions": "~" * length} for index, length in enumerate(lengths)}
    request = validate_request({"state": "~" * state, "questions": questions})
    counted = separate.tokenize(request, 512)
    if counted["input_tokens"] <= counted["limit"]:
        assert len(separate.encode(request, 0, 512)) == len(lengths)
    else:
        with pytest.raises(InvalidRequest, match="max_tokens_exceeded"):
            separate.encode(request, 0, 512)


def test_separate_mode_bounds_the_work(separate):
    questions = {str(index): {"type": "noul"} for index in range(64)}
    with pytest.raises(InvalidRequest, match="one question at a time"):
        separate.tokenize(validate_request({"state": "~" * 200_000, "questions": questions}), 512)
