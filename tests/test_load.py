"""Admission, cancellation and slow clients, over a real socket, with the fake engine."""

import asyncio
import json
import random
import select
import time

import pytest

from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.errors import Overloaded
from fev4b_vllm.serving.admission import Admission
from fev4b_vllm.settings import QueueSettings
from tests.support.server import noul_request, post_bytes, read_response, wait_for

SLOW = {"FAKE_SPEED": "50"}  # so slow that only one request is in the engine at a time


def assert_full(response):
    assert response.status_code == 429, response.text
    assert 1 <= int(response.headers["retry-after"]) <= 10
    assert 0 < int(response.headers["retry-after-ms"]) <= 1000 * int(response.headers["retry-after"])


def queue_up(server, *requests):
    connections = []
    for request in requests:
        connections.append(server.begin(request))
        server.wait_accepted(len(connections))
    return connections


def test_the_request_bound(start_fake, engine):
    server = start_fake("--max-queued-requests", 3)
    engine.hold()
    accepted = queue_up(server, *[noul_request()] * 3)
    assert_full(server.post(noul_request()))
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200] * 3
    server.decide(noul_request())


@pytest.mark.parametrize(("spare", "room"), [(0, 2), (1, 3)])
def test_the_token_bound(fake, start_fake, engine, spare, room):
    tokens = fake.decide(noul_request())["usage"]["input_tokens"]
    server = start_fake("--max-queued-tokens", 2 * tokens + spare)
    engine.hold()
    accepted = queue_up(server, *[noul_request()] * room)
    assert_full(server.post(noul_request()))
    assert server.metric("fev_queue_tokens") == len(accepted) * tokens
    engine.release()


def test_the_default_bound_is_three_seconds_of_work(start_fake):
    assert start_fake(env={"FAKE_SPEED": "5000"}).metric("fev_queue_token_limit") == 15_000


@pytest.mark.parametrize("long_first", [True, False])
def test_neither_size_shuts_the_other_out(start_fake, engine, long_first):
    server = start_fake("--max-queued-tokens", 10)
    first, second = noul_request("~" * 15000), noul_request()
    if not long_first:
        first, second = second, first
    engine.hold()
    accepted = queue_up(server, first, second)
    assert_full(server.post(first))
    assert_full(server.post(second))
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200, 200]
    assert (engine.started[0] > engine.started[1]) == long_first


def test_a_disconnect_frees_its_place_and_cancels_its_work(start_fake, engine):
    server = start_fake("--max-queued-requests", 3)
    engine.hold()
    first, *leaving = queue_up(server, noul_request(), noul_request("~" * 100), noul_request("~" * 200))
    for connection in leaving:
        connection.close()
    server.wait_accepted(1)
    second = server.begin(noul_request())
    server.wait_accepted(2)
    engine.release()
    tokens = [read_response(each).json()["usage"]["input_tokens"] for each in (first, second)]
    assert engine.started == tokens
    assert server.log.count("status=499") == 2


def test_the_deadline_drops_waiting_work_only(start_fake, engine):
    server = start_fake("--queue-timeout", 0.2, "--max-queued-tokens", 10_000, env=SLOW)
    engine.hold()
    (running,) = queue_up(server, noul_request())
    assert_full(server.post(noul_request()))
    assert server.metric("fev_queue_requests") == 0
    engine.release()
    assert read_response(running).status_code == 200
    assert len(engine.started) == 1


def test_the_books_balance_under_random_arrivals_and_cancellations():
    async def churn():
        rng = random.Random(0)
        limits = QueueSettings(max_queued_requests=20, max_queued_tokens=9000, queue_timeout=0.004)
        admission = Admission(EngineInfo("none", 1000, 1000, 1000), limits)
        served = []

        async def call(number):
            async with admission.turn(rng.choice([10, 300, 5000])):
                served.append(number)
                await asyncio.sleep(rng.random() / 500)

        tasks = []
        for number in range(2000):
            tasks.append(asyncio.create_task(call(number)))
            rng.choice(tasks[-30:]).cancel()
            await asyncio.sleep(rng.choice([0, 0, 0.001]))
            assert admission.waiting + admission.running <= 20
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {type(None), Overloaded, asyncio.CancelledError}
        assert (admission.waiting, admission.running, admission.tokens) == (0, 0, 0)

    asyncio.run(churn())


def test_a_flood_of_huge_bodies_is_bounded_and_holds_no_one_up(start_fake):
    server = start_fake()
    huge = json.dumps(noul_request("a b " * 260_000)).encode()
    flood = [server.connect(post_bytes(huge)) for _ in range(24)]
    server.decide(noul_request())
    server.decide(noul_request("order " * 5000))
    answered = select.select(flood, [], [], 0)[0]
    assert len(answered) < len(flood), "the small requests waited for all the huge ones"
    assert {read_response(each).status_code for each in flood} == {422, 429}


def test_unfinished_uploads_are_bounded(start_fake):
    server = start_fake()
    uploads = [server.connect(post_bytes(b"{", length=1 << 20)) for _ in range(32)]
    server.decide(noul_request())
    assert_full(read_response(server.connect(post_bytes(b"{", length=1 << 20))))
    for upload in uploads:
        upload.close()
    wait_for(lambda: server.post(noul_request("~" * 70_000)).status_code == 422)


def trickle(connection, data):
    for byte in data:
        if select.select([connection], [], [], 0.1)[0]:
            return
        connection.sendall(bytes([byte]))
    pytest.fail("the connection was never cut off")


def test_tricklers_are_cut_off(start_fake):
    server = start_fake("--read-timeout", 0.45)
    request = post_bytes(noul_request())
    head = request.index(b"{")

    for sent, status in ((0, 408), (head, 400)):
        connection = server.connect(request[:sent])
        trickle(connection, request[sent:-1])
        assert read_response(connection).status_code == status

    assert server.connect().recv(1) == b""

    for opening, status, rest in ((request, 200, b"\r\n" * 50), (post_bytes(b"", length=1 << 30), 413, b" " * 100)):
        connection = server.connect(opening)
        assert read_response(connection).status_code == status
        trickle(connection, rest)


def test_an_idle_connection_outlives_the_read_timeout_and_uvicorns_default(start_fake):
    connection = start_fake("--read-timeout", 0.5).begin(noul_request())
    assert read_response(connection).status_code == 200
    time.sleep(5.5)
    connection.sendall(post_bytes(noul_request()))
    assert read_response(connection).status_code == 200
