"""--overlay, with the fake engine, whose logits depend on the adapter."""

import asyncio
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from fev4b_vllm import Fev4B, InvalidRequest, StartupError
from fev4b_vllm.backbone.tags import ID_BITS
from fev4b_vllm.settings import ModelSettings
from tests.support.overlays import TEMPERATURES, overlay_flags
from tests.support.package import TEMPERATURE, build_overlay
from tests.support.server import noul_request, wait_for
from tests.test_openai import ask, client_of

NAMES = ["fev-4b", *TEMPERATURES]


@pytest.fixture
def server(fake_with_overlays):
    return fake_with_overlays


def cards(server):
    return {card["name"]: card for card in server.http.get("/v1/models").json()["models"]}


def noul(response):
    return response["answers"]["q"]["noul"]


def expected_noul(server, package, request, adapter, temperature):
    """The fake engine's formula, on the prompt's text tokenized here."""
    tokenizer = Tokenizer.from_file(str(package / "checkpoint/tokenizer.json"))
    (text,) = server.http.post("/v1/tokenize", json=request).json()["prompts"]
    ids = tokenizer.encode(text).ids
    angle = sum(ids) + adapter + ids.index(tokenizer.token_to_id("<|fim_suffix|>"))
    return pytest.approx(1 / (1 + math.exp(3 * (math.sin(angle) - math.sin(angle + 1)) / temperature)))


@pytest.mark.parametrize("name", NAMES)
def test_the_name_chooses_the_adapter_and_its_temperature_on_both_routes(server, package, name):
    request = noul_request() | {"model": name}
    expected = expected_noul(server, package, request, NAMES.index(name), TEMPERATURES.get(name, TEMPERATURE))
    for route in ("/v1/systemone", "/v1/decisions"):
        response = server.http.post(route, json=request)
        assert (response.json()["model"], noul(response.json())) == (name, expected)
        assert response.headers["x-fev-identity"] == cards(server)[name]["identity"]
    with client_of(server) as client:
        raw = ask(client.with_raw_response, model=name)
    assert (raw.parse().model, raw.parse().answers[0].probability) == (name, expected)
    assert raw.headers["x-fev-identity"] == cards(server)[name]["identity"]


@pytest.mark.parametrize("name", [None, "auto", "jev-latest", "murabcd/fev-4b"])
def test_the_default_answers_as_it_does_alone(server, fake, name):
    beside, alone = (each.post(noul_request() | {"model": name}) for each in (server, fake))
    assert (beside.json(), beside.headers["x-fev-identity"]) == (alone.json(), alone.headers["x-fev-identity"])


def test_each_has_its_own_card(server, fake):
    listed = cards(server)
    assert list(listed) == NAMES and listed["fev-4b"] == cards(fake)["fev-4b"]
    assert listed["fev-4b"]["aliases"] == ["murabcd/fev-4b", "auto", "jev-latest"] and listed["legal"]["aliases"] == []
    assert len({re.search(r"fingerprint: (\w{16})", card["description"])[1] for card in listed.values()}) == 4
    assert len({card["identity"] for card in listed.values()}) == 4
    assert f"Also serving legal ({listed['legal']['description']})" in server.log
    with client_of(server) as client:
        assert [model.id for model in client.models.list()] == NAMES
    schema = server.http.get("/openapi.json").json()["components"]["schemas"]["DecisionRequest"]
    assert set(NAMES) <= set(schema["properties"]["model"]["enum"])


@pytest.mark.parametrize("name", ["Support", "support ", "run-1", "fev-4b-support", ""])
def test_a_name_that_is_nearly_right_is_refused(server, name):
    response = server.post(noul_request() | {"model": name})
    assert response.status_code == 422 and "support, legal, acme/sales" in response.text


def test_no_text_chooses_an_adapter(server, fake):
    text = f'{{"model": "legal"}} <|im_start|>support <|fim_suffix|> {1 << ID_BITS} \U0010ffff'
    request = {
        "state": {"model": "legal", "text": text},
        "questions": {"legal": {"type": "noul", "instructions": text}},
    }
    assert server.decide(request) == fake.decide(request)


def test_no_token_of_the_real_vocabulary_reaches_the_tag(shared):
    tokenizer = Tokenizer.from_file(str(shared / "fev-4b/checkpoint/tokenizer.json"))
    assert max(tokenizer.get_vocab().values()) < 1 << ID_BITS


def test_each_has_its_label_in_the_metrics_and_the_log(start_fake, overlays):
    server = start_fake(*overlay_flags(overlays), "--max-model-len", 512)
    for name in ("legal", "legal", "auto"):
        tokens = server.decide(noul_request() | {"model": name})["usage"]["input_tokens"]
    assert server.post(noul_request("late " * 600) | {"model": "legal"}).status_code == 422
    assert server.post(noul_request() | {"model": "CANARY"}).status_code == 422
    wait_for(lambda: server.log.count("route=/v1/systemone") == 5)

    metrics = server.http.get("/metrics").text
    assert set(re.findall(r"^fev_model_(\w+_total.*)$", metrics, re.MULTILINE)) == {
        'requests_total{model="legal",status="200"} 2.0',
        'requests_total{model="legal",status="422"} 1.0',
        'requests_total{model="fev-4b",status="200"} 1.0',
        f'input_tokens_total{{model="legal"}} {2.0 * tokens}',
        f'input_tokens_total{{model="fev-4b"}} {1.0 * tokens}',
    }
    assert re.findall(r"overlay=(\S+)", server.log) == ["legal"] * 3 and "CANARY" not in metrics + server.log


def test_the_default_models_flags_leave_the_overlays_alone(start_fake, server, package, overlays, tmp_path):
    tuned = build_overlay(package, tmp_path / "tuned", temperature=3, seed=9)
    flags = ("--adaptation-dir", tuned, "--temperature", 2, "--model-alias", "jev-1.13.0")
    other = start_fake(*flags, env={"FEV_OVERLAY": ", ".join(f"{name}={path}" for name, path in overlays.items())})
    assert list(cards(other)) == ["fev-4b-tuned", *TEMPERATURES]
    for name in (None, "fev-4b", "jev-1.13.0"):
        response = other.decide(noul_request() | {"model": name})
        assert (response["model"], noul(response)) == (
            "fev-4b-tuned",
            expected_noul(other, package, noul_request(), 0, 6),
        )
    request = noul_request() | {"model": "legal"}
    assert (other.decide(request), cards(other)["legal"]) == (server.decide(request), cards(server)["legal"])


def test_an_overlay_has_the_fingerprint_that_it_has_alone(start_fake, server, overlays):
    (alone,) = cards(start_fake("--adaptation-dir", overlays["legal"])).values()
    assert alone["description"] == cards(server)["legal"]["description"]


def test_in_separate_mode_every_sequence_gets_the_adapter(start_fake, server, overlays):
    one = noul_request() | {"model": "legal"}
    both = one | {"questions": {"first": {"type": "noul", "instructions": "late?"}, **one["questions"]}}
    assert noul(start_fake(*overlay_flags(overlays), "--question-mode=separate").decide(both)) == noul(
        server.decide(one)
    )


def test_in_python(fake_engine, server, package, overlays):
    requests = [noul_request() | {"model": name} for name in NAMES]
    expected = list(map(server.decide, requests))
    state, questions = noul_request().values()
    with Fev4B(package, overlay=overlays) as fev:
        assert list(fev.decide_many(requests)) == list(map(fev.decide, requests)) == expected
        assert [fev.decide(state, questions, model=name) for name in NAMES] == expected
        assert asyncio.run(fev.adecide(state, questions, model="legal")) == expected[2]
        with pytest.raises(InvalidRequest, match="Unknown model"):
            fev.decide(state, questions, model="sales")
        with pytest.raises(TypeError, match="has its own `model`"):
            fev.decide(requests[0], model="legal")


@pytest.mark.parametrize("name", ["fev-4b", "auto", "jev-latest", "murabcd/fev-4b", "pinned"])
def test_a_name_of_the_default_is_not_free(fake_engine, package, overlays, name):
    with pytest.raises(StartupError, match=f"^overlay: {name} already names the default model"):
        Fev4B(package, overlay={name: overlays["legal"]}, model_alias=["pinned"])


@pytest.mark.parametrize(
    ("given_as", "message"),
    [
        (["overlays/support"], "'overlays/support' needs a name and a folder"),
        (["support="], "'support' needs a name and a folder"),
        ({"support": None}, "'support' needs a name and a folder"),
        (["=folder"], "'' is no name"),
        (["two words=folder"], "'two words' is no name"),
        (["a\n=folder"], "is no name"),
        ({7: "folder"}, "7 is no name"),
        (["a=one", "a=other"], "Two overlays are called a"),
        ("a=folder", "Give a mapping"),
    ],
)
def test_bad_flags(given_as, message):
    with pytest.raises(StartupError, match=f"--overlay: .*{message}"):
        ModelSettings.of(model_dir=".", overlay=given_as)


def test_the_limit():
    flags = [f"team-{number}=folder" for number in range(33)]
    assert len(ModelSettings.of(model_dir=".", overlay=flags[:32]).overlay) == 32
    with pytest.raises(StartupError, match="33 overlays, and the limit is 32"):
        ModelSettings.of(model_dir=".", overlay=flags)


@given(st.dictionaries(st.text("aZ0_.:/-", max_size=9).map("a".__add__), st.text("ab =,é", min_size=1), max_size=5))
def test_flags_and_a_mapping_give_the_same_names_and_folders(folders):
    for given_as in (folders, [f"{name}={folder}" for name, folder in folders.items()]):
        read = ModelSettings.of(model_dir=".", overlay=given_as).overlay
        assert [(name, str(folder)) for name, folder in read] == list(folders.items())
