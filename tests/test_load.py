"""Admission and cancellation, with the fake engine."""

import json
import select

from tests.support.server import noul_request, post_bytes, read_response, wait_for

SLOW = {"FAKE_SPEED": "50"}  # so slow that only one request is in the engine at a time


def assert_full(response, flag):
    assert response.status_code == 429 and flag in response.text, response.text
    assert 1 <= int(response.headers["retry-after"]) <= 10
    assert 0 < int(response.headers["retry-after-ms"]) <= 1000 * int(response.headers["retry-after"])


def queue_up(server, *requests):
    connections = []
    for request in requests:
        connections.append(server.begin(request))
        server.wait_accepted(len(connections))
    return connections


def test_the_request_bound(start_app, engine):
    server = start_app("--max-queued-requests", 3)
    engine.hold()
    accepted = queue_up(server, *[noul_request()] * 3)
    assert_full(server.post(noul_request()), "--max-queued-requests")
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200] * 3
    server.decide(noul_request())


def test_a_burst_is_judged_by_the_present_speed(start_app, engine):
    server = start_app("--queue-timeout", 3, env={"FAKE_SPEED": "13"})
    assert server.metric("fev_queue_token_limit") == 3 * 13

    def burst():
        return [read_response(each) for each in [server.begin(noul_request()) for _ in range(16)]]

    def speed_after_more_work():
        """A burst may run as one step. That is one sample, and a slower speed counts from the second."""
        server.decide(noul_request())
        return server.metric("fev_tokens_per_second")

    engine.set_speed(2000)  # the burst needs under 1 s
    assert [response.status_code for response in burst()] == [200] * 16
    wait_for(lambda: speed_after_more_work() > 500)

    engine.set_speed(200)  # and now over 7 s
    responses = burst()
    assert responses[0].status_code == 200
    assert_full(responses[-1], "--queue-timeout")
    wait_for(lambda: speed_after_more_work() < 300)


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


def test_the_deadline_drops_waiting_work_only(start_app, engine):
    server = start_app("--queue-timeout", 0.2, env=SLOW)
    engine.hold()
    (running,) = queue_up(server, noul_request())
    assert_full(server.post(noul_request()), "--queue-timeout")
    assert server.metric("fev_queue_requests") == 0
    engine.release()
    assert read_response(running).status_code == 200
    assert len(engine.started) == 1


def test_a_flood_of_huge_bodies_is_bounded_and_holds_no_one_up(start_fake):
    server = start_fake()
    huge = json.dumps(noul_request("a b " * 260_000)).encode()
    flood = [server.connect(post_bytes(huge)) for _ in range(24)]
    server.decide(noul_request())
    server.decide(noul_request("order " * 5000))
    answered = select.select(flood, [], [], 0)[0]
    assert len(answered) < len(flood), "the small requests waited for all the huge ones"
    assert {read_response(each).status_code for each in flood} == {422, 429}
