"""`create_app` under a stock uvicorn, alone and mounted in a user's app, with the fake engine."""

import asyncio
import contextlib
import json
import logging
import os
import runpy
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.testclient import TestClient
from typesafe_sdk import Noul, TypeSafeClient

from fev4b_vllm import Fev4B, create_app
from fev4b_vllm.serving import decider
from tests.support.fake_engine import LocalFakeEngine
from tests.support.server import ROOT, Client, noul_request, read_response, wait_for
from tests.test_connections import RECORDED
from tests.test_load import assert_full

JSON = {"content-type": "application/json"}


@pytest.fixture
def fev(package, fake_engine, monkeypatch):
    monkeypatch.setattr(decider, "EngineProcess", LocalFakeEngine)
    monkeypatch.setenv("FAKE_SPEED", "50")  # so slow that only one request is in the engine at a time
    with Fev4B(package) as fev:
        yield fev


@pytest.fixture(autouse=True)
def quick_work(engine):
    engine.set_speed(1e9)


class StockServer(Client):
    def __init__(self, app, prefix, listener, options):
        self.prefix, self.port = prefix, listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}{prefix}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.uvicorn = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2, **options))


@pytest.fixture
def serve(caplog, engine):
    logging.getLogger("fev4b_vllm").propagate = True
    caplog.set_level(logging.INFO, "fev4b_vllm")
    with contextlib.ExitStack() as stack:

        def start(app, prefix="/fev", **options):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = StockServer(app, prefix, listener, options)
            thread = threading.Thread(target=server.uvicorn.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server.uvicorn, "should_exit", True)
            stack.callback(server.http.close)
            return server

        yield start
        engine.release()
    assert [record.message for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


def mounted(app, middleware=None):
    own = FastAPI()
    own.mount("/fev", app)
    if middleware:
        own.middleware("http")(middleware)
    return own


async def pass_on(request, call_next):
    return await call_next(request)


@pytest.mark.parametrize("prefix", ["", "/fev"], ids=["alone", "mounted"])
def test_it_answers_as_our_server_does(fev, serve, app, prefix, caplog):
    server = serve(mounted(create_app(fev)) if prefix else create_app(fev), prefix)
    openai_body = {"input": "late", "questions": [{"type": "predicate", "instructions": "urgent?"}]}
    bodies = [
        *map(json.dumps, (noul_request(), noul_request("~" * 9000), noul_request(5), openai_body)),
        '{"a":1,"a":2}',
    ]
    calls = [("POST", f"/v1/{name}", body) for name in ("systemone", "decisions", "tokenize") for body in bodies]
    paths = ["/v1/models", "/v1/models/murabcd/fev-4b", "/v1/models/x", "/models", "/health", "/ready", "/v1/systemone"]
    calls += [(method, path, None) for method in ("GET", "HEAD") for path in (*paths, "/docs", "/redoc")]
    for method, path, body in calls:
        ours, theirs = (each.http.request(method, path, content=body, headers=JSON) for each in (app, server))
        assert (theirs.status_code, theirs.content) == (ours.status_code, ours.content), (method, path)
        assert theirs.headers.keys() - {"date", "server"} == ours.headers.keys()

    assert server.metric('fev_requests_total{route="/v1/systemone",status="200"}') == 2
    assert "route=/v1/models status=404" in caplog.text
    assert server.http.get("/").status_code == 404  # no playground
    description = server.http.get("/openapi.json").json()
    assert description.pop("servers", None) == ([{"url": prefix}] if prefix else None)
    assert description == app.http.get("/openapi.json").json()
    with TypeSafeClient(base_url=server.url, api_key="any") as client:
        answer = client.system_one("my order is late", {"q": Noul(instructions="urgent?")}).answers["q"]
    assert answer.noul == fev.decide(noul_request())["answers"]["q"]["noul"]


@pytest.mark.parametrize("middleware", [None, pass_on], ids=["bare", "behind middleware"])
def test_a_disconnect_cancels_the_work(fev, serve, engine, middleware):
    server = serve(mounted(create_app(fev), middleware))
    engine.hold()
    running = server.begin(noul_request())
    wait_for(lambda: engine.started)
    waiting = server.begin(noul_request("~" * 100))
    server.wait_accepted(2)
    for connection, left in ((waiting, 1), (running, 0)):
        connection.close()
        server.wait_accepted(left)
    with server.connect(b"POST /fev/v1/systemone HTTP/1.1\r\nHost: localhost\r\n") as unfinished:
        unfinished.sendall(b"Content-Type: application/json\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        assert unfinished.recv(100).startswith(b"HTTP/1.1 100")
    wait_for(lambda: server.metric('fev_requests_total{route="/v1/systemone",status="499"}') == 3)
    engine.release()
    tokens = server.decide(noul_request())["usage"]["input_tokens"]
    assert engine.started == [tokens, tokens]


@pytest.mark.parametrize(
    ("limits", "flag"), [({"queue_timeout": 0.2}, "--queue-timeout"), ({"max_queued_requests": 2}, "--max-queued")]
)
def test_overload_gets_429_while_python_callers_wait(fev, serve, engine, limits, flag):
    server = serve(mounted(create_app(fev, **limits)))
    expected = fev.decide(noul_request())
    engine.hold()
    with ThreadPoolExecutor() as threads:
        try:
            accepted = server.begin(noul_request())
            server.wait_accepted(1)
            one = threads.submit(fev.decide, noul_request())
            many = threads.submit(list, fev.decide_many([noul_request()] * 20))
            server.wait_accepted(22)
            assert_full(server.post(noul_request()), flag)
            server.wait_accepted(22)
        finally:
            engine.release()
        assert [one.result(), *many.result(), read_response(accepted).json()] == [expected] * 22
    assert server.decide(noul_request()) == expected


def test_a_flood_of_huge_requests_from_python_waits_and_gets_no_http_caller_refused(fev, serve, monkeypatch):
    server = serve(mounted(create_app(fev)))
    encoder, tokenizing = fev._decider._encoder, threading.Event()
    encode = encoder.encode

    def encode_when_released(request, *rest):
        tokenizing.wait()
        return encode(request.model_copy(update={"state": ""}), *rest)

    monkeypatch.setattr(encoder, "encode", encode_when_released)
    huge = noul_request("a b " * 260_000)
    with ThreadPoolExecutor() as threads:
        try:
            many = threads.submit(list, fev.decide_many([huge] * 12))
            wait_for(lambda: fev._decider.unanswered == 12)
            accepted = server.begin(huge)
            wait_for(lambda: fev._decider.unanswered == 13)
        finally:
            tokenizing.set()
        assert read_response(accepted).status_code == 200
        assert [[*response["answers"]] for response in many.result()] == [["q"]] * 12


def test_other_calls_go_ahead_of_decide_many(fev, serve, engine):
    server, long = serve(mounted(create_app(fev, queue_timeout=600))), noul_request("~" * 16_000)
    engine.hold()
    with ThreadPoolExecutor() as threads:
        try:
            many = threads.submit(list, fev.decide_many([long] * 25))  # more than the engine takes at once
            server.wait_accepted(25)
            live, one = server.begin(noul_request()), threads.submit(fev.decide, noul_request())
            server.wait_accepted(27)
        finally:
            engine.release()
        assert read_response(live).json() == one.result() and len(many.result()) == 25
    assert engine.started[-1] > 16_000


def test_closing_the_model_refuses_accepted_and_later_requests(fev, serve, engine):
    server = serve(mounted(create_app(fev)))
    engine.hold()
    accepted = [server.begin(noul_request()) for _ in range(2)]
    server.wait_accepted(2)
    fev.close()
    responses = [*map(read_response, accepted), server.post(noul_request()), server.http.get("/health")]
    assert [(each.status_code, each.headers["retry-after"]) for each in responses] == [(503, "1")] * 4


def test_a_key_in_the_environment_is_asked_for(fev, monkeypatch):
    monkeypatch.setenv("FEV_API_KEY", "secret")
    http = TestClient(mounted(create_app(fev)))
    assert [http.get(f"/fev/{path}").status_code for path in ("v1/models", "metrics", "health")] == [401, 401, 200]
    assert http.get("/fev/v1/models", headers={"authorization": "Bearer secret"}).status_code == 200


def test_a_forked_worker_is_not_ready(fev, monkeypatch):
    http = TestClient(create_app(fev))
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        for response in (http.get("/ready"), http.post("/v1/systemone", json=noul_request())):
            assert response.status_code == 503 and "forked" in response.text
        assert http.get("/health").status_code == 503 and "fev_ready 0.0" in http.get("/metrics").text


@pytest.mark.parametrize(("path", "status"), [("/tickets", 404), ("/tickets/models", 409)])
def test_a_users_own_route_keeps_its_error(fev, path, status):
    app = create_app(fev)

    @app.get(path)
    def own():
        raise HTTPException(status, "no such ticket")

    response = TestClient(app).get(path)
    assert response.status_code == status and response.json()["detail"]["message"] == "no such ticket"


def test_http_2_without_a_length_behind_middleware_that_replays_the_body(fev):
    scope = {"type": "http", "http_version": "2", "method": "POST", "path": "/v1/systemone", "query_string": b""}
    sent = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(noul_request()).encode()}

    async def send(message):
        sent.append(message)

    asyncio.run(create_app(fev)(scope | {"headers": [(b"content-type", b"application/json")]}, receive, send))
    assert json.loads(sent[1]["body"]) == fev.decide(noul_request())


def test_a_bad_limit_is_refused_by_name(fev):
    with pytest.raises(ValueError, match="queue_timeout"):
        create_app(fev, queue_timeout=0)


def test_the_example(package, fake_engine, monkeypatch, app, serve):
    options = {}
    monkeypatch.setattr(uvicorn, "run", lambda own, port, **given: options.update(given))
    monkeypatch.setattr(sys, "argv", ["mounted.py", str(package)])
    server = serve(runpy.run_path(ROOT / "examples/mounted.py")["app"], **options)

    with server.connect(b"".join(RECORDED["java"]).replace(b" /v1", b" /fev/v1")) as java:
        assert read_response(java).json() == app.decide(noul_request())
    expected = app.decide({"state": "late", "questions": {"q": {"type": "noul", "instructions": "Is it urgent?"}}})
    urgency = server.http.get(f"http://127.0.0.1:{server.port}/urgency", params={"ticket": "late"})
    assert urgency.json() == expected["answers"]["q"]["noul"]
    assert server.http.get("/v1/models", headers={"host": "other.example"}).status_code == 400
