"""Probes, signals and a failing engine, over a real socket, with the fake engine."""

import signal
import socket
import subprocess

import pytest

from tests.support.server import FAKE, ROOT, is_gone, noul_request, read_response, wait_for


def probes(server):
    return server.http.get("/health").status_code, server.http.get("/ready").status_code


def test_alive_but_not_ready_while_loading(start_fake, engine):
    engine.hold()
    server = start_fake(wait="Loading")
    assert probes(server) == (200, 503)
    response = server.post(noul_request())
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    engine.release()
    wait_for(lambda: probes(server) == (200, 200))
    assert f"Ready at {server.url}: fev-4b (Fev-4B 0.2.1; adapter: released;" in server.log


def test_a_stall_fails_the_probes_until_it_ends(start_fake, engine):
    server = start_fake("--stall-timeout", 1.5)
    engine.hold()
    server.begin(noul_request()).close()  # a caller who gave up must not hide the stall
    wait_for(lambda: probes(server) == (503, 503))
    assert server.post(noul_request()).status_code == 503
    engine.release()
    wait_for(lambda: probes(server) == (200, 200))
    server.decide(noul_request())


def test_a_long_prompt_is_no_stall(start_fake):
    server = start_fake("--stall-timeout", 0.4, env={"FAKE_SPEED": "2000"})
    server.decide(noul_request("~" * 4000))
    assert "stalled" not in server.log


def test_a_lasting_stall_ends_the_server(start_fake, engine):
    server = start_fake("--stall-timeout", 0.5)
    children = server.children
    engine.hold()
    waiting = server.begin(noul_request())
    server.wait_accepted(1)
    children[0].suspend()
    assert read_response(waiting).status_code == 500
    assert server.process.wait(10) == 3
    assert all(map(is_gone, children))


def test_engine_death_fails_running_and_queued_callers(start_fake, engine):
    server = start_fake("--max-queued-tokens", 10_000, env={"FAKE_SPEED": "50"})
    engine.hold()
    callers = [server.begin(noul_request()) for _ in range(3)]
    server.wait_accepted(3)
    server.children[0].kill()
    assert [read_response(each).status_code for each in callers] == [500] * 3
    assert server.process.wait(10) == 3


@pytest.mark.parametrize("fault", ["nan", "infinity", "row_missing", "option_missing", "raise"])
def test_bad_logits_are_never_an_answer(start_fake, engine, fault):
    server = start_fake()
    engine.fault(fault)
    response = server.post(noul_request())
    assert (response.status_code, response.json()["detail"]["error_type"]) == (500, "inference_error")
    engine.fault("")
    server.decide(noul_request())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(start_fake, engine, number):
    server = start_fake()
    children = server.children
    engine.hold()
    accepted = [server.begin(noul_request()) for _ in range(3)]
    server.wait_accepted(3)
    server.process.send_signal(number)
    wait_for(lambda: probes(server) == (200, 503))
    assert server.post(noul_request()).status_code == 503
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200] * 3
    assert server.process.wait(10) == 0
    assert all(map(is_gone, children))


def test_the_drain_has_a_limit(start_fake, engine):
    server = start_fake("--drain-timeout", 0.2)
    engine.hold()
    stuck = server.begin(noul_request())
    server.wait_accepted(1)
    server.process.terminate()
    assert read_response(stuck).status_code == 500
    assert server.process.wait(10) == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_a_server_ended_while_loading_leaves_nothing_behind(start_fake, engine, number, status):
    engine.hold()
    server = start_fake(wait="Loading")
    children = wait_for(lambda: server.children)
    server.process.send_signal(number)
    assert server.process.wait(10) == status
    wait_for(lambda: all(map(is_gone, children)))


def test_a_taken_port_is_reported_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*FAKE, "--model-dir", "/no/such/model", "--port", str(port)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: Can't listen on 127.0.0.1 port {port}")
