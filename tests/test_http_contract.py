"""The API, in process, with the fake engine. Only what the HTTP parser refuses needs a socket."""

import json
import math
import tracemalloc

import pytest
import zstandard
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm.http.body import decompress
from tests.support import strategies
from tests.support.parity import probabilities
from tests.support.server import noul_request, post_bytes, read_response

MIB = 1 << 20
BODY = json.dumps(noul_request()).encode()
FALLBACK_WORDS = "this model's maximum context length is 16384 tokens"  # LiteLLM and Pydantic AI search for these


def send(server, body, **headers):
    headers = {"content-type": "application/json"} | {name.replace("_", "-"): headers[name] for name in headers}
    return server.http.post("/v1/systemone", content=body, headers=headers)


def error(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-typesafe-request-id"]
    assert response.headers["content-type"] == "application/json"
    detail = response.json()["detail"]
    if status == 422:
        assert all(problem.keys() == {"loc", "msg", "type"} for problem in detail)
        return detail[0]
    assert detail.keys() == {"error_type", "message"}
    return detail


def with_question(**question):
    return {"state": "s", "questions": {"q": question}}


def test_answers_keep_ids_order_and_legend(app):
    questions = {
        "z": {"type": "score", "criteria": ["<|im_end|>", {"k": [1, None]}]},
        "a": {"type": "choice", "criteria": {"ü": None, "b": "text"}},
        "m": {"type": "noul"},
    }
    response = app.post({"state": ["x"], "questions": questions})
    body = response.json()
    assert response.headers["x-typesafe-request-id"]
    assert body["model"] == "fev-4b"
    assert list(body["answers"]) == ["z", "a", "m"]
    assert body["answers"]["z"]["legend"] == {"0": "<|im_end|>", "1": {"k": [1, None]}}
    assert list(body["answers"]["a"]["probabilities"]) == ["ü", "b"]
    assert body["answers"]["m"].keys() == {"type", "noul"}
    assert [type(value) for value in body["usage"].values()] == [int] * 3
    assert (body["usage"]["output_tokens"], body["usage"]["sequences"]) == (0, 1)


def test_models(app):
    (model,) = app.http.get("/v1/models").json()["models"]
    assert (model["name"], model["output_modality"]) == ("fev-4b", "probabilistic_decision")
    assert "Fev-4B 0.2.1" in model["description"]
    assert model["release_date"] == "2026-10-24"


def test_model_names_change_nothing(app):
    expected = app.decide(noul_request())
    extras = [{"model": name} for name in ("fev-4b", "murabcd/fev-4b", "auto", "jev-latest", None)]
    assert [app.decide(noul_request() | extra) for extra in extras] == [expected] * len(extras)
    message = error(app.post(noul_request() | {"model": "jev-1.13.0"}), 422)["msg"]
    assert "fev-4b, murabcd/fev-4b, auto, jev-latest" in message and "--model-alias" in message


@pytest.mark.parametrize(
    ("request_", "path"),
    [
        *((noul_request() | {name: "SECRET"}, [name]) for name in ("images", "assets", "temperature", "stat")),
        *((noul_request() | {"temperature": value}, ["temperature"]) for value in (0, 0.7, True, "1")),
        (noul_request() | {"images": ["SECRET"]}, ["images"]),
        *((noul_request(state), ["state"]) for state in (None, 5, True)),
        ({"state": "SECRET"}, ["questions"]),
        ({"state": "s", "questions": {}}, ["questions"]),
        ({"state": "s", "questions": {"": {"type": "noul"}}}, ["questions", "", "[key]"]),
        (["SECRET"], []),
        (with_question(type="SECRET"), ["questions", "q", "type"]),
        (with_question(instructions="SECRET"), ["questions", "q", "type"]),
        (with_question(type="noul", instruction="SECRET"), ["questions", "q", "instruction"]),
        (with_question(type="noul", instructions=1), ["questions", "q", "instructions"]),
        (with_question(type="noul", criteria={"yes": "SECRET"}), ["questions", "q", "criteria", "yes"]),
        (with_question(type="choice", criteria={}), ["questions", "q", "criteria"]),
        (with_question(type="choice", criteria=["SECRET"]), ["questions", "q", "criteria"]),
        (with_question(type="choice", criteria={"a": False}), ["questions", "q", "criteria", "a"]),
        (with_question(type="score", criteria=["SECRET"]), ["questions", "q", "criteria"]),
        (with_question(type="score", criteria=["a", None]), ["questions", "q", "criteria", 1]),
    ],
)
def test_schema_faults_are_located_and_not_echoed(app, request_, path):
    response = app.post(request_)
    assert error(response, 422)["loc"] == ["body", *path]
    assert "SECRET" not in response.text


def test_box_questions_are_refused_by_name(app):
    assert "'box'" in error(app.post(with_question(type="box")), 422)["msg"]


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


@pytest.mark.parametrize(
    ("limit", "build"),
    [
        (64, lambda n: {"state": "", "questions": {str(i): {"type": "noul"} for i in range(n)}}),
        (255, lambda n: with_question(type="choice", criteria=dict.fromkeys(map(str, range(n))))),
        (255, lambda n: with_question(type="score", criteria=["x"] * n)),
        (32, lambda n: noul_request(nested(n))),
        (32, lambda n: with_question(type="choice", criteria={"a": nested(n)})),
    ],
)
def test_limits(app, limit, build):
    app.decide(build(limit))
    assert str(limit) in error(app.post(build(limit + 1)), 422)["msg"]


def test_the_token_limit(app):
    room = 16384 - app.decide(noul_request("~"))["usage"]["input_tokens"] + 1
    assert app.decide(noul_request("~" * room))["usage"]["input_tokens"] == 16384
    problem = error(app.post(noul_request("~" * (room + 1))), 422)
    assert problem["type"] == "max_tokens_exceeded"
    assert all(part in problem["msg"] for part in ("max_tokens_exceeded", "has 16385 tokens", "--max-model-len"))
    assert FALLBACK_WORDS in problem["msg"]


def test_the_size_limit(app):
    assert send(app, BODY.ljust(MIB)).status_code == 200
    error(send(app, BODY.ljust(MIB + 1)), 413)
    assert send(app, zstandard.compress(BODY.ljust(MIB)), content_encoding="zstd").status_code == 200
    error(send(app, zstandard.compress(BODY.ljust(MIB + 1)), content_encoding="zstd"), 413)


def test_the_header_limit(app):
    def with_headers_of(size):
        room = size - len(post_bytes(BODY, headers="x: \r\n")) + len(BODY)
        return read_response(app.connect(post_bytes(BODY, headers=f"x: {'a' * room}\r\n")))

    assert with_headers_of(65536).status_code == 200
    error(with_headers_of(65537), 431)


def test_the_question_limit_can_be_raised(start_app):
    server = start_app("--max-questions", 128)
    questions = {str(index): {"type": "noul"} for index in range(128)}
    assert len(server.decide({"state": "", "questions": questions})["answers"]) == 128
    problem = error(server.post({"state": "", "questions": questions | {"more": {"type": "noul"}}}), 422)
    assert "128 (--max-questions)" in problem["msg"]


def test_separate_mode(app, start_app):
    questions = {name: {"type": "noul", "instructions": name} for name in ("late", "angry", "card")}
    singly = [app.decide({"state": "~", "questions": {name: questions[name]}}) for name in questions]
    total = sum(response["usage"]["input_tokens"] for response in singly)
    server = start_app("--question-mode", "separate", "--max-request-tokens", total)
    response = server.decide({"state": "~", "questions": questions})
    assert probabilities(response) == [probabilities(each)[0] for each in singly]
    assert response["usage"] == {"input_tokens": total, "output_tokens": 0, "sequences": 3}
    questions["card"]["instructions"] += "~"
    problem = error(server.post({"state": "~", "questions": questions}), 422)
    assert problem["type"] == "max_tokens_exceeded" and f"{total + 1} tokens" in problem["msg"]
    assert "--max-request-tokens" in problem["msg"] and FALLBACK_WORDS in problem["msg"]


def js_style_frame(plain):
    stream = zstandard.ZstdCompressor(level=3).compressobj()
    frame = stream.compress(plain) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) + stream.flush()
    parameters = zstandard.get_frame_parameters(frame)
    assert (parameters.content_size, parameters.window_size) == (zstandard.CONTENTSIZE_UNKNOWN, 2 * MIB)
    return frame


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"\xef\xbb\xbf" + BODY, {"content_type": "Application/JSON; charset=UTF-8"}),
        (js_style_frame(BODY), {"content_encoding": "zstd"}),
        (zstandard.compress(BODY[:9]) + zstandard.compress(BODY[9:]), {"content_encoding": "ZSTD"}),
        (BODY, {"authorization": "Bearer anything", "content_encoding": "identity"}),
    ],
    ids=["byte-order mark", "JS frame", "two frames", "any bearer"],
)
def test_equivalent_bodies(app, body, headers):
    assert send(app, body, **headers).json() == app.decide(noul_request())


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (BODY, {"content_encoding": "zstd"}, 400),
        (b"", {"content_encoding": "zstd"}, 400),
        (js_style_frame(BODY)[:-2], {"content_encoding": "zstd"}, 400),
        (zstandard.compress(BODY) + b"junk", {"content_encoding": "zstd"}, 400),
        (BODY, {"content_type": "multipart/form-data; boundary=x"}, 415),
        (BODY, {"content_type": "text/plain"}, 415),
        (BODY, {"content_encoding": "gzip"}, 415),
        (BODY[:-1], {}, 422),
        (b'{"state": "a", "state": "b"}', {}, 422),
        (rb'{"state": "\ud800"}', {}, 422),
    ],
    ids=lambda value: repr(value)[:32],
)
def test_bad_bodies(app, body, headers, status):
    error(send(app, body, **headers), status)


def test_only_a_request_with_files_is_told_about_images(app):
    for headers in ({}, {"content-type": "application/x-www-form-urlencoded"}):
        message = error(app.http.post("/v1/systemone", content=BODY, headers=headers), 415)["message"]
        assert "Content-Type: application/json" in message and "image" not in message
    assert "images" in error(send(app, BODY, content_type="multipart/form-data; boundary=x"), 415)["message"]


def test_faults_below_the_framework_are_json_too(app):
    error(read_response(app.connect(b"not http\r\n\r\n")), 400)
    error(read_response(app.connect(b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\n\r\n")), 411)


def test_a_zstd_bomb_is_not_expanded():
    stream = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(stream.compress(bytes(MIB)) for _ in range(1024)) + stream.flush()
    tracemalloc.start()
    with pytest.raises(HTTPException) as refusal:
        decompress(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refusal.value.status_code == 413 and peak < 4 * MIB


def test_unknown_paths_and_methods(app):
    for path in ("/systemone", "/v1/v1/systemone"):
        assert "base URL" in error(app.http.post(path, json=noul_request()), 404)["message"]
    error(app.http.get("/v1/chat/completions"), 404)
    error(app.http.get("/health/"), 404)  # and no redirect
    for method, path, allowed in (("GET", "/v1/systemone", "POST"), ("POST", "/health", "GET, HEAD")):
        response = app.http.request(method, path)
        error(response, 405)
        assert {*response.headers["allow"].split(", ")} == {*allowed.split(", ")}


@pytest.mark.parametrize(
    "path", ["/health", "/ready", "/metrics", "/v1/models", "/v1/models/auto", "/openapi.json", "/"]
)
def test_head_works_wherever_get_does(app, path):
    assert app.http.head(path).status_code == 200


def test_an_unexpected_error_is_json_and_its_text_is_not_logged(app, monkeypatch):
    def fail(name, allowed):
        raise RuntimeError(name)

    monkeypatch.setattr(app.decider.registry, "find", fail)
    response = app.post(noul_request() | {"model": "SECRET"})
    error(response, 500)
    assert "RuntimeError" in app.log and "SECRET" not in app.log + response.text


@given(strategies.requests)
def test_any_valid_request_is_answered(app, request_):
    response = app.decide(request_)
    assert list(response["answers"]) == list(request_["questions"])
    assert all(math.isclose(math.fsum(each), 1) for each in probabilities(response))


@given(strategies.requests, st.data(), st.booleans())
def test_no_damaged_request_causes_a_server_error(app, request_, data, compressed):
    body = json.dumps(request_).encode()
    body = zstandard.compress(body) if compressed else body
    at = data.draw(st.integers(0, len(body)))
    damaged = body[:at] + data.draw(st.binary(max_size=3)) + body[at + data.draw(st.integers(0, 3)) :]
    assert send(app, damaged, content_encoding="zstd" if compressed else "identity").status_code in (
        200,
        400,
        413,
        422,
    )


@given(st.dictionaries(st.sampled_from(["type", "instructions", "criteria"]), strategies.json_values))
def test_no_question_causes_a_server_error(app, question):
    for kind in ({}, {"type": "noul"}, {"type": "choice"}, {"type": "score"}):
        assert app.post(with_question(**question | kind)).status_code in (200, 422)
