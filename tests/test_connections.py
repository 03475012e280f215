"""How requests arrive: upgrade offers, chunks, half-closed and slow connections, and too many of them."""

import json
import resource
import select
import socket
import time
from http.client import IncompleteRead

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import FAKE, Server, noul_request, post_bytes, read_response, wait_for

MIB = 1 << 20
BODY = json.dumps(noul_request()).encode()

# Each client's writes, as recorded: OpenJDK 17.0.15's HttpClient, .NET 10's PostAsJsonAsync, and curl 7.88.1 --http2.
RECORDED = {
    "java": [
        b"POST /v1/systemone HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nContent-Length: 94\r\n"
        b"Host: 127.0.0.1:40257\r\nHTTP2-Settings: AAEAAEAAAAIAAAAAAAMAAAAAAAQBAAAAAAUAAEAAAAYABgAA\r\nUpgrade: h2c\r\n"
        b"User-Agent: Java-http-client/17.0.15\r\nContent-Type: application/json\r\n\r\n",
        b'{"state": "my order is late", "questions": {"q": {"type": "noul", "instructions": "urgent?"}}}',
    ],
    "java, from a stream": [
        b"POST /v1/systemone HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nHost: 127.0.0.1:40257\r\n"
        b"HTTP2-Settings: AAEAAEAAAAIAAAAAAAMAAAAAAAQBAAAAAAUAAEAAAAYABgAA\r\nTransfer-encoding: chunked\r\n"
        b"Upgrade: h2c\r\nUser-Agent: Java-http-client/17.0.15\r\nContent-Type: application/json\r\n\r\n",
        b'5e\r\n{"state": "my order is late", "questions": {"q": {"type": "noul", "instructions": "urgent?"}}}\r\n',
        b"0\r\n\r\n",
    ],
    ".net": [
        b"POST /v1/systemone HTTP/1.1\r\nHost: 127.0.0.1:40257\r\nTransfer-Encoding: chunked\r\n"
        b"Content-Type: application/json; charset=utf-8\r\n\r\n"
        b'57\r\n{"state":"my order is late","questions":{"q":{"type":"noul","instructions":"urgent?"}}}\r\n0\r\n\r\n'
    ],
    "curl": [
        b"POST /v1/systemone HTTP/1.1\r\nHost: 127.0.0.1:40257\r\nUser-Agent: curl/7.88.1\r\nAccept: */*\r\n"
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
        b"Content-Type: application/json\r\nContent-Length: 94\r\n\r\n"
        b'{"state": "my order is late", "questions": {"q": {"type": "noul", "instructions": "urgent?"}}}'
    ],
}
OFFER = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
offers = pytest.mark.parametrize("offer", ["", OFFER], ids=["plain", "h2c"])


def chunked_bytes(body, headers="", size=50_000, ending=b"0\r\n\r\n"):
    head = (
        "POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Transfer-Encoding: chunked\r\n{headers}\r\n"
    )
    chunks = (body[start : start + size] for start in range(0, len(body), size))
    return head.encode() + b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks) + ending


def status(server, message):
    with server.connect(message) as connection:
        return read_response(connection).status_code


def outlast_the_read_timeout(server):
    """It ends a connection that sends nothing."""
    with server.connect() as silent:
        assert silent.recv(1) == b""


def bodies_until_closed(connection):
    _, *responses = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK\r\n")
    return [json.loads(response.partition(b"\r\n\r\n")[2]) for response in responses]


@pytest.mark.parametrize("client", RECORDED)
def test_what_real_clients_send(app, client):
    expected = app.decide(noul_request())
    with app.connect() as connection:
        for _ in range(2):
            for write in RECORDED[client]:
                connection.sendall(write)
                app.catch_up()
            assert read_response(connection).json() == expected


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["", OFFER]), st.integers(0, 40)), min_size=1, max_size=3), st.data())
def test_any_framing_cut_anywhere_then_half_closed(app, framings, data):
    requests = [noul_request(f"order {number}") for number in range(len(framings))]
    stream = b"".join(
        chunked_bytes(json.dumps(request).encode(), offer, size) if size else post_bytes(request, headers=offer)
        for request, (offer, size) in zip(requests, framings, strict=True)
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=4)))
    with app.connect() as connection:
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            app.catch_up()
            connection.sendall(stream[start:end])
        connection.shutdown(socket.SHUT_WR)
        assert bodies_until_closed(connection) == [app.decide(request) for request in requests]


@offers
def test_size_limits_hold_for_any_framing(app, offer):
    for frame in (lambda body, headers: post_bytes(body, headers=headers), chunked_bytes):
        zstd = f"{offer}Content-Encoding: zstd\r\n"
        assert status(app, frame(BODY.ljust(MIB), offer)) == 200
        assert status(app, frame(BODY.ljust(MIB + 1), offer)) == 413
        assert status(app, frame(zstandard.compress(BODY.ljust(MIB)), zstd)) == 200
        assert status(app, frame(zstandard.compress(BODY.ljust(MIB + 1)), zstd)) == 413
        assert status(app, frame(BODY, f"{offer}x: {'a' * 65536}\r\n")) == 431
    assert status(app, chunked_bytes(BODY.ljust(MIB + 1), offer, ending=b"")) == 413  # without waiting for the end


@offers
def test_what_surrounds_chunks(app, offer):
    assert status(app, chunked_bytes(BODY, offer, ending=b"0;note=1\r\nContent-Encoding: gzip\r\n\r\n")) == 200
    assert status(app, chunked_bytes(BODY, offer, ending=b"zz\r\n")) == 400
    assert status(app, chunked_bytes(BODY, f"{offer}Content-Length: 5\r\n")) == 400
    assert status(app, chunked_bytes(BODY, offer).replace(b": chunked", b": gzip, chunked")) == 415
    for opening in (b"0\r\ntrailer: ", b"1;extension="):
        with app.connect(chunked_bytes(BODY, offer, ending=opening)) as connection:
            app.catch_up()
            connection.sendall(b"a" * 65537)
            assert read_response(connection).status_code == 431


@offers
def test_a_client_that_waits_for_100_continue(app, offer):
    head = post_bytes(b"", length=len(BODY), headers=f"{offer}Expect: 100-continue\r\n")
    with app.connect(head) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert read_response(connection).status_code == 200


def test_responses_without_a_body_or_without_keep_alive(app):
    with app.connect(b"HEAD /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n") as connection:
        response = connection.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 200 ") and response.endswith(b"\r\n\r\n")
    for message in (post_bytes(BODY, headers="Connection: close\r\n"), post_bytes(BODY).replace(b"1.1", b"1.0", 1)):
        with app.connect(message) as connection:
            assert bodies_until_closed(connection) == [app.decide(noul_request())]


def test_other_upgrades(app):
    websocket = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    assert status(app, websocket) == 200
    for offer in ("", OFFER):
        assert status(app, f"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n{offer}\r\n".encode()) == 400


@offers
def test_a_body_that_ends_early_is_never_answered(app, offer):
    for message in (post_bytes(BODY, len(BODY) + 1, offer), chunked_bytes(BODY, offer, ending=b"")):
        with app.connect(message) as connection:
            connection.shutdown(socket.SHUT_WR)
            response = read_response(connection)
        assert response.status_code == 400 and "shorter" in response.text


def test_a_half_closed_caller_is_answered_and_one_that_left_is_not(app, start_fake, engine):
    server = start_fake("--read-timeout", 0.3)
    engine.hold()
    staying = server.begin(noul_request())
    staying.shutdown(socket.SHUT_WR)
    wait_for(lambda: engine.started)
    leaving = [server.connect(post_bytes(noul_request("~" * 99)) * count) for count in (1, 2)]
    server.wait_accepted(3)
    for connection in leaving:
        connection.close()
    server.wait_accepted(1)
    outlast_the_read_timeout(server)  # it no longer applies once a whole request has arrived
    engine.release()
    assert bodies_until_closed(staying) == [app.decide(noul_request())]
    assert len(engine.started) == 1
    assert "Traceback" not in server.log


def trickle(connection, data):
    for byte in data:
        if select.select([connection], [], [], 0.1)[0]:
            return
        connection.sendall(bytes([byte]))
    pytest.fail("the connection was never cut off")


def test_tricklers_are_cut_off(start_app):
    server = start_app("--read-timeout", 0.45)
    request = post_bytes(noul_request())
    slow = [(request, 0)]
    for message in (request, post_bytes(BODY, headers=OFFER), chunked_bytes(BODY), chunked_bytes(BODY, OFFER, 1)):
        slow.append((message, message.index(b"{")))
    for message, sent in slow:
        connection = server.connect(message[:sent])
        trickle(connection, message[sent:-1])
        response = read_response(connection)
        assert response.status_code == 408 and "--read-timeout" in response.text

    outlast_the_read_timeout(server)

    for opening, code, rest in ((request, 200, b"\r\n" * 50), (post_bytes(b"", length=1 << 30), 413, b" " * 100)):
        connection = server.connect(opening)
        assert read_response(connection).status_code == code
        trickle(connection, rest)


@pytest.mark.parametrize("headers", ["", "Connection: close\r\n"], ids=["kept alive", "closing"])
def test_a_caller_that_stops_reading_is_dropped(start_app, headers):
    server = start_app("--read-timeout", 1)
    message = post_bytes(noul_request("~" * 200_000), headers=headers).replace(b"systemone", b"tokenize", 1)

    def ask_for_more_than_the_sockets_hold():
        connection = server.connect()
        (ours,) = wait_for(lambda: list(server.uvicorn.server_state.connections))
        ours.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection.sendall(message)
        wait_for(lambda: ours.flow.write_paused or ours not in server.uvicorn.server_state.connections)
        return connection

    with ask_for_more_than_the_sockets_hold() as reading:
        assert read_response(reading).json()["input_tokens"] > 200_000
        if not headers:
            outlast_the_read_timeout(server)
            reading.sendall(post_bytes(noul_request()))
            assert read_response(reading).status_code == 200
    wait_for(lambda: not server.uvicorn.server_state.connections)

    with ask_for_more_than_the_sockets_hold() as not_reading:
        wait_for(lambda: not server.uvicorn.server_state.connections)
        with pytest.raises(IncompleteRead):
            read_response(not_reading)


def test_a_slow_reader_is_not_dropped(start_app):
    server = start_app("--read-timeout", 1)
    with server.connect() as connection:
        (ours,) = wait_for(lambda: list(server.uvicorn.server_state.connections))
        ours.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection.sendall(post_bytes(noul_request("~" * 1_000_000)).replace(b"systemone", b"tokenize", 1))
        received = b""
        while not received.endswith(b"]}"):
            piece = connection.recv(8192)
            assert piece, "the server has hung up"
            received += piece
            time.sleep(0.02)  # 2.5 s in all


def test_an_idle_connection_outlives_the_read_timeout_and_a_proxys_idle_time(start_app):
    server = start_app("--read-timeout", 0.5)
    connection = server.begin(noul_request())
    assert read_response(connection).status_code == 200
    outlast_the_read_timeout(server)
    (idle,) = server.uvicorn.server_state.connections
    assert idle.timeout_keep_alive_task.when() - idle.loop.time() > 60
    connection.sendall(post_bytes(noul_request()))
    assert read_response(connection).status_code == 200


@pytest.mark.parametrize(
    "unfinished", [post_bytes(b"{", length=MIB), chunked_bytes(bytes(70_000), ending=b"")], ids=len
)
def test_unfinished_uploads_are_bounded(start_app, unfinished):
    server = start_app()
    uploads = [server.connect(unfinished) for _ in range(32)]
    server.decide(noul_request())
    large = noul_request("~" * 70_000)
    wait_for(lambda: server.post(large).status_code == 429)
    for upload in uploads:
        upload.close()
    wait_for(lambda: server.post(large).status_code == 422)


def test_running_out_of_descriptors(package, engine):
    limited = ["sh", "-c", 'ulimit -Sn 64 && ulimit -Hn 128 && exec "$@"', "sh", *FAKE]
    with Server(limited, "--model-dir", package, env={"FAKE_CONTROL": str(engine.folder)}) as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (128, 128)
        engine.hold()
        busy = [server.begin(noul_request()) for _ in range(60)]
        server.wait_accepted(60)
        assert "descriptors" not in server.log

        idle = []
        for _ in range(600):
            idle.append(server.connect(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"))
            assert read_response(idle[-1]).status_code == 200
        assert server.log.count("Running out of file descriptors: the limit is 128") == 1
        engine.release()
        assert [read_response(each).status_code for each in busy] == [200] * 60
