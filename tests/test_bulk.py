"""What makes a request bulk, and the waits that come before the engine's queue."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fev4b_vllm.errors import Overloaded
from fev4b_vllm.http import state
from fev4b_vllm.serving.caller import Caller
from fev4b_vllm.serving.offload import ByteBudget, Offloader
from fev4b_vllm.settings import QueueSettings
from tests.support.server import noul_request, post_bytes, read_response, wait_for
from tests.test_load import SLOW, assert_full
from tests.test_neutral_fields import BODIES

BULK = {"x-fev-class": "bulk"}
KEYS = {"web": "w" * 16, "jobs": "j" * 16}
LARGE = noul_request("order " * 2000)  # too large to tokenize on the event loop


def bearer(name):
    return {"authorization": f"Bearer {KEYS[name]}"}


def begin(server, request, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return server.connect(post_bytes(request, headers=lines))


@pytest.fixture
def start_keyed(start_app, tmp_path):
    (tmp_path / "keys").write_text(f"web {KEYS['web']}\njobs {KEYS['jobs']} bulk\n")
    flags = "--api-key-file", tmp_path / "keys"
    return lambda *more, **env: start_app(*flags, *more, env={"FEV_API_KEY": "admin", **env})


@pytest.mark.parametrize("path", BODIES)
def test_the_header_a_positive_priority_or_the_key_makes_a_request_bulk(start_keyed, path):
    server = start_keyed()
    interactive = [({}, {"priority": value}) for value in (None, 0, -1, True, "high", [1])]
    interactive += [(bearer("web") | {"x-fev-class": "interactive"}, {})]
    bulk = [(BULK, {}), ({}, {"priority": 1}), (BULK, {"priority": -1}), (bearer("jobs"), {})]
    bulk += [(bearer("jobs") | {"x-fev-class": "interactive"}, {"priority": -1})]
    expected = server.http.post(path, json=BODIES[path]).json()
    for cases, named in ((interactive, None), (bulk, "bulk")):
        for headers, fields in cases:
            response = server.http.post(path, json=BODIES[path] | fields, headers=headers)
            assert (response.json(), response.headers.get("x-fev-class")) == (expected, named), (headers, fields)
    assert server.log.count("class=bulk") == server.metric('fev_bulk_requests_total{status="200"}') == len(bulk)
    assert server.metric("fev_interactive_request_seconds_count") == 1 + len(interactive)

    misspelt = server.http.post(path, json=BODIES[path], headers={"x-fev-class": "SECRET"})
    assert misspelt.status_code == 400 and "interactive or bulk" in misspelt.text and "SECRET" not in misspelt.text
    (parameter,) = server.http.get("/openapi.json").json()["paths"][path]["post"]["parameters"]
    assert (parameter["name"], parameter["schema"]["enum"]) == ("x-fev-class", ["interactive", "bulk"])


def test_a_page_may_send_the_header_and_read_it(start_app):
    server, origin = start_app("--allowed-origin", "http://localhost:3000"), {"origin": "http://localhost:3000"}
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-fev-class"}
    preflight = server.http.options("/v1/systemone", headers=origin | asked)
    assert "x-fev-class" in preflight.headers["access-control-allow-headers"]
    assert "x-fev-class" in server.post(noul_request(), headers=origin).headers["access-control-expose-headers"]


def test_a_live_call_overtakes_bulk_rows_and_keys_take_turns(start_keyed, engine):
    server = start_keyed("--queue-timeout", 600, "--bulk-queue-timeout", 600, **SLOW)
    engine.hold()
    senders = [*[bearer("jobs")] * 3, bearer("web") | BULK, bearer("web")]
    connections = []
    for number, headers in enumerate(senders):
        connections.append(begin(server, noul_request("~" * (1 + number)), headers))
        server.wait_accepted(len(connections))
    assert server.metric("fev_queue_bulk_requests") == 3
    engine.set_speed(1e6)
    engine.release()
    tokens = [read_response(each).json()["usage"]["input_tokens"] for each in connections]
    assert [tokens.index(each) for each in engine.started] == [0, 4, 3, 1, 2]


def test_bulk_requests_have_their_own_timeout_and_count(start_app, engine):
    server = start_app("--bulk-queue-timeout", 0.2, "--max-queued-requests", 2, "--queue-timeout", 600, env=SLOW)
    engine.hold()
    accepted = [begin(server, noul_request(), BULK)]
    server.wait_accepted(1)
    accepted += [server.begin(noul_request()) for _ in range(2)]
    server.wait_accepted(3)
    refused = server.post(noul_request(), headers=BULK)
    assert_full(refused, "--bulk-queue-timeout")
    assert (refused.headers["x-fev-class"], refused.headers["retry-after"]) == ("bulk", "1")
    engine.set_speed(1e6)
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200] * 3


def test_the_memory_of_waiting_bulk_requests_is_bounded(start_keyed, engine, monkeypatch):
    monkeypatch.setattr(state, "_BULK_BYTES", 40_000)
    server = start_keyed()
    engine.hold()
    accepted = [begin(server, noul_request(), bearer("jobs")) for _ in range(3)]
    server.wait_accepted(3)
    assert_full(server.post(noul_request(), headers=bearer("jobs")), "Too many bulk requests")
    accepted += [begin(server, noul_request(), bearer("web") | BULK), server.begin(noul_request())]
    server.wait_accepted(5)
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200] * 5
    assert server.post(noul_request(), headers=bearer("jobs")).status_code == 200


@pytest.mark.parametrize(("flag", "value"), [("--queue-timeout", 1), ("--max-queued-requests", 1)])
def test_the_wait_for_the_tokenizer_counts_toward_the_limits(start_app, monkeypatch, flag, value):
    server, started, released = start_app(flag, value), threading.Event(), threading.Event()
    encode = server.decider._encoder.encode

    def encode_when_released(*arguments):
        started.set()
        released.wait(20)
        return encode(*arguments)

    monkeypatch.setattr(server.decider._encoder, "encode", encode_when_released)
    first = server.begin(LARGE)
    wait_for(started.is_set)
    refused = server.post(LARGE)
    released.set()
    assert_full(refused, flag)
    assert read_response(first).status_code == 200


def test_callers_of_tokenize_get_no_decision_refused(start_app, monkeypatch):
    server, released, order = start_app("--queue-timeout", 600), threading.Event(), []
    encoder = server.decider._encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "tokenize", lambda *_: order.append(released.wait(20) and "count"))
    monkeypatch.setattr(encoder, "encode", lambda *arguments: order.append("decide") or encode(*arguments))
    body = json.dumps(noul_request("a b " * 30_000)).encode()
    flood = [server.connect(post_bytes(body).replace(b"systemone", b"tokenize", 1)) for _ in range(75)]
    wait_for(lambda: server.metric('fev_requests_total{route="/v1/tokenize",status="429"}'))
    with ThreadPoolExecutor() as threads:
        decision = threads.submit(server.post, LARGE)
        wait_for(lambda: server.decider.unanswered or decision.done())
        released.set()
    assert decision.result().status_code == 200 and order.index("decide") == 1
    assert {read_response(each).status_code for each in flood} == {200, 429}


def test_a_full_budget_still_gives_each_flow_its_share():
    budget, held = ByteBudget(120), {}
    with ExitStack() as holding:
        for name in "abc":
            held[name] = 0
            with pytest.raises(Overloaded):
                for _ in range(100):
                    holding.enter_context(budget.hold(Caller(name=name, limits=QueueSettings()), 10))
                    held[name] += 10
    assert held == {"a": 120, "b": 60, "c": 40}


def test_work_whose_caller_left_is_not_done():
    async def scenario():
        offloader, released, done = Offloader(), threading.Event(), []
        works = [released.wait, lambda: done.append("left"), lambda: done.append("stayed")]
        first, leaving, staying = (asyncio.create_task(offloader.run(Caller(), 10_000, work)) for work in works)
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        released.set()
        await asyncio.gather(first, staying)
        offloader.close()
        return done

    assert asyncio.run(scenario()) == ["stayed"]


@pytest.fixture
def start_correcting(start_app, engine):
    """A server that corrects the prior bias, as it does for a chat model. Its engine is held."""

    def start(*flags):
        server = start_app(*flags, env=SLOW)
        server.decider._biases.enabled = True
        engine.hold()
        return server

    return start


@pytest.mark.parametrize(("flag", "value"), [("--queue-timeout", 0.3), ("--max-queued-requests", 1)])
def test_the_wait_for_a_first_requests_correction_counts_toward_the_limits(start_correcting, engine, flag, value):
    server = start_correcting(flag, value)
    first = server.begin(noul_request())
    server.wait_accepted(1)
    second = server.begin(noul_request())
    second.settimeout(20)
    assert_full(read_response(second), flag)
    engine.set_speed(1e6)
    engine.release()
    assert read_response(first).status_code == 200


def test_a_live_call_does_not_wait_for_a_bulk_rows_correction(start_correcting, engine):
    server = start_correcting("--queue-timeout", 600)
    row = begin(server, noul_request(), BULK)
    server.wait_accepted(1)
    live = server.begin(noul_request())
    server.wait_accepted(2)
    engine.set_speed(1e6)
    engine.release()
    assert read_response(row).json() == read_response(live).json()
