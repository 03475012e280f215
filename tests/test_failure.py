"""Probes, signals and a failing engine, with the fake engine."""

import signal
import socket
import subprocess

import pytest

from tests.support.server import FAKE, ROOT, Server, is_gone, noul_request, read_response, wait_for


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


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_server_answers_and_can_be_stopped_during_a_download(tmp_path, number):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        hub |= {"HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with Server(FAKE, "--model", "org/model", env=hub, wait="Downloading") as server:
            assert probes(server) == (200, 503)
            assert server.http.get("/").status_code == 200
            assert "\nfev_ready 0.0" in server.http.get("/metrics").text
            for refused in (server.post(noul_request()), server.http.get("/v1/models")):
                assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            server.process.send_signal(number)
            assert server.process.wait(10) == 0


def test_a_stall_fails_the_probes_until_it_ends(start_app, engine):
    server = start_app("--stall-timeout", 1.5)
    engine.hold()
    server.begin(noul_request()).close()  # a caller who gave up must not hide the stall
    wait_for(lambda: probes(server) == (503, 503))
    assert server.post(noul_request()).status_code == 503
    engine.release()
    wait_for(lambda: probes(server) == (200, 200))
    server.decide(noul_request())


def test_a_long_prompt_on_a_machine_that_has_slowed_is_no_stall(start_fake, engine):
    server = start_fake("--stall-timeout", 0.4, env={"FAKE_SPEED": "32000"})
    engine.set_speed(32000 / 16)
    server.decide(noul_request("~" * 6000))
    assert "has stalled" not in server.log


def test_a_stall_in_the_middle_of_a_prompt_is_caught_though_callers_come_and_go(start_fake, engine):
    server = start_fake("--stall-timeout", 1, env={"FAKE_SPEED": "2000"})
    caller = server.begin(noul_request("~" * 1000))
    wait_for(lambda: engine.started)
    engine.hold()

    def replace_the_caller():
        nonlocal caller
        leaving, caller = caller, server.begin(noul_request())
        speeds.append(server.metric("fev_tokens_per_second"))
        leaving.close()
        return "has stalled" in server.log

    speeds = []
    wait_for(replace_the_caller)
    assert min(speeds) < 2000, "the callers who left have lowered the measured speed"
    assert server.process.wait(10) == 3


def test_a_fast_path_that_hangs_at_the_start_falls_back(start_fake):
    server = start_fake("--fast-path-timeout", 1, env={"FAKE_FAST_START": "hung"})
    assert "The fast path failed: it made no progress for 1 s (--fast-path-timeout)." in server.log
    assert server.metric("fev_fast_path_failed") == 1
    assert len(server.children) == 1 and server.decide(noul_request())["answers"]


def test_a_slow_start_of_the_fast_path_is_waited_for(start_fake):
    """It takes 5 s, and shows progress all the while."""
    server = start_fake("--fast-path-timeout", 2, env={"FAKE_FAST_START": "slow"})
    assert "Ready at" in server.log and "fast path failed" not in server.log


def test_an_idle_engine_that_hangs_is_caught(start_fake):
    server = start_fake("--stall-timeout", 0.3)
    server.children[0].suspend()
    assert server.process.wait(15) == 3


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
    server = start_fake(env={"FAKE_SPEED": "50"})
    engine.hold()
    callers = [server.begin(noul_request()) for _ in range(3)]
    server.wait_accepted(3)
    server.children[0].kill()
    assert [read_response(each).status_code for each in callers] == [500] * 3
    assert server.process.wait(10) == 3


def test_bad_logits_are_never_an_answer(start_fake, engine):
    server = start_fake()
    for fault in ("nan", "infinity", "row_missing", "option_missing", "raise"):
        engine.fault(fault)
        response = server.post(noul_request())
        assert (response.status_code, response.json()["detail"]["error_type"]) == (500, "inference_error"), fault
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
    server.process.terminate()  # as a launcher passes it on
    assert server.post(noul_request()).status_code == 503
    engine.release()
    assert [read_response(each).status_code for each in accepted] == [200] * 3
    assert server.process.wait(10) == 0
    assert all(map(is_gone, children))


@pytest.mark.parametrize("ending", ["timeout", "second Ctrl-C"])
def test_a_drain_that_drops_callers(start_fake, engine, ending):
    server = start_fake("--drain-timeout", 0.5 if ending == "timeout" else 600, env={"FAKE_SPEED": "50"})
    children = server.children
    engine.hold()
    running_and_waiting = [server.begin(noul_request()) for _ in range(2)]
    server.wait_accepted(2)
    server.process.send_signal(signal.SIGINT)
    if ending != "timeout":
        wait_for(lambda: "Draining" in server.log)
        server.process.send_signal(signal.SIGINT)
    for response in map(read_response, running_and_waiting):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert server.process.wait(10) == 4
    assert "got a 503: 2." in server.log
    assert all(map(is_gone, children))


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
