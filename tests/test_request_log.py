"""Callers' ids, Server-Timing, and the log as text and as JSON."""

import json
import logging
import os
import re
import subprocess
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm import logs
from fev4b_vllm.http.context import RequestContext
from tests.support.server import REAL, noul_request, post_bytes, read_response, wait_for

TRACE, PARENT = "0123456789abcdef" * 2, "00000000000000a1"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def line_of(server, response):
    return wait_for(lambda: re.search(rf"id={response.headers['x-typesafe-request-id']} .*\n", server.log))[0]


def taken(name, value):
    return RequestContext.of({"path": "/", "headers": [(name, value)]})


def test_a_callers_ids_are_logged_and_the_first_is_echoed(app):
    ids = {"X-Request-Id": "order-17", "traceparent": TRACEPARENT}
    broken_chunks = b"POST /v1/systemone HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
    broken_chunks += "".join(f"{name}: {value} \r\n" for name, value in ids.items()).encode() + b"\r\nzz\r\n"
    cut_off = read_response(app.connect(broken_chunks))
    for response in (app.post(noul_request(), headers=ids), app.http.get("/nothing", headers=ids), cut_off):
        assert response.headers["x-request-id"] == "order-17"
        assert line_of(app, response).endswith(f" request_id=order-17 traceparent={TRACEPARENT}\n")


@pytest.mark.parametrize("value", ["", "two words", 'a"b', "x" * 201, "<b>"])
def test_a_malformed_id_gives_way_to_ours(app, value):
    response = app.post(noul_request(), headers={"x-request-id": value, "traceparent": value})
    assert response.status_code == 200
    assert response.headers["x-request-id"] == response.headers["x-typesafe-request-id"]
    assert not re.search("request_id|traceparent", line_of(app, response))


@pytest.mark.parametrize(
    ("value", "logged"),
    [
        (TRACEPARENT, TRACEPARENT),
        (f"01-{TRACE}-{PARENT}-01-more text", f"01-{TRACE}-{PARENT}-01"),
        (f"{TRACEPARENT}-more", None),
        (f"ff-{TRACE}-{PARENT}-01", None),
        (f"00-{'0' * 32}-{PARENT}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        (TRACEPARENT.upper(), None),
        (TRACEPARENT[:-1], None),
    ],
)
def test_traceparent(value, logged):
    assert taken(b"traceparent", value.encode()).traceparent == logged


@given(st.binary(max_size=3), st.binary(max_size=3))
def test_no_id_can_break_a_line_or_a_header(before, after):
    callers_id = taken(b"x-request-id", before + b"id" + after).callers_id or ""
    assert callers_id.isascii() and callers_id.isprintable() and not {" ", '"', "\\"} & {*callers_id}
    assert taken(b"traceparent", before + TRACEPARENT.encode() + after).traceparent in (None, TRACEPARENT)


def test_a_refusals_line_has_its_type(app):
    refusals = {
        "max_tokens_exceeded": app.post(noul_request("~" * 20_000)),
        "unknown_model": app.http.post("/v1/decisions", json=noul_request() | {"model": "other"}),
        "not_found": app.http.get("/nothing"),
        "request_too_large": read_response(app.connect(post_bytes(b"", length=2 << 20))),
        "bad_request": read_response(app.connect(b"no HTTP\r\n\r\n")),
    }
    for kind, response in refusals.items():
        assert line_of(app, response).endswith(f" error={kind}\n")
    assert "error" not in line_of(app, app.post(noul_request()))


def test_server_timing_has_the_stages_of_the_log_line(start_app):
    server = start_app(env={"FAKE_SPEED": "1000"})
    response = server.post(noul_request())
    timings = dict(entry.split(";dur=") for entry in response.headers["server-timing"].split(", "))
    assert list(timings) == ["tokenize", "queue", "inference", "total"]
    assert float(timings["total"]) >= float(timings["inference"]) > 0.9 * response.json()["usage"]["input_tokens"]
    assert "tokenize_ms={tokenize} queue_ms={queue} inference_ms={inference}".format(**timings) in line_of(
        server, response
    )
    assert "server-timing" not in server.post({}).headers


def test_every_line_is_json_from_the_start_to_a_crash(start_fake, engine):
    server = start_fake("--log-format", "json", env={"FEV_API_KEY": "key"})
    response = server.post(noul_request(), headers={"x-request-id": "17", "traceparent": TRACEPARENT})
    for fault in ("raise", "crash"):
        engine.fault(fault)
        server.post(noul_request())
    assert server.process.wait(10) == 3

    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    answered, failed, _ = (line for line in lines if line["message"] == "request")
    expected = {"id": response.headers["x-typesafe-request-id"], "route": "/v1/systemone", "status": 200}
    expected |= {"key_name": "default", "request_id": "17", "traceparent": TRACEPARENT}
    assert answered.items() >= expected.items() and answered["tokens"] == response.json()["usage"]["input_tokens"]
    assert failed["error"] == "inference_error"
    errors = [line["message"] for line in lines if line["level"] == "ERROR"]
    assert "RuntimeError (message withheld)" in errors, "the engine's process wrote that"
    assert any(message.startswith("The engine died") for message in errors)


def test_a_failed_start_is_json_too():
    result = subprocess.run(REAL, env=os.environ | {"FEV_LOG_FORMAT": "json"}, capture_output=True, text=True)
    *_, last = map(json.loads, result.stderr.splitlines())
    assert (result.returncode, last["level"]) == (2, "ERROR") and "--model-dir" in last["message"]


def test_a_ray_workers_line_keeps_its_level(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fev4b_vllm"), "propagate", True)
    ours, theirs = os.pipe()
    os.write(theirs, b"(RayWorkerProc pid=7, ip=127.0.0.3) 2026-01-01 10:00:00,000 ERROR out of memory\n")
    os.close(theirs)
    logs._log_lines(ours)
    assert [(record.levelname, record.message) for record in caplog.records] == [("ERROR", "out of memory")]
