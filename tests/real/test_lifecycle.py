"""Cancellation, drain, slowness and death."""

import psutil
import pytest

from tests.support.parity import REQUESTS, assert_parity
from tests.support.server import FAKE, PATIENT, REAL, Server, is_gone, noul_request, read_response, wait_for
from tests.support.throttle import engine_cores, throttled

pytestmark = pytest.mark.slow

FLAGS = ("--max-model-len", 4096, "--enforce-eager", *PATIENT)
OWN_PROCESSES = ("--distributed-executor-backend", "mp")  # as with several workers


def test_cancellation_and_then_a_drain(package, expected, reference):
    env = {"ENGINE": "tests.support.faulty_host", "FAULT": "tell"}
    with Server(FAKE, "--model-dir", package, *FLAGS, env=env) as server:
        children, (core,) = server.children, engine_cores(server)
        long = noul_request("~" * 1000)
        ran_long = f" ran {len(reference.encode(long))} "
        server.decide(long)
        assert server.log.count(ran_long) == 1

        core.suspend()
        leaving = [server.begin(long) for _ in range(40)]
        server.wait_accepted(40)
        dispatched = server.metric("fev_running_requests")
        assert 0 < dispatched < 40  # some wait in vLLM, and some in our queue
        for connection in reversed(leaving):
            connection.close()
        server.wait_accepted(0)
        core.resume()
        assert_parity([server.decide(request) for request in REQUESTS[:8]], expected[:8])
        assert server.log.count("status=499") == 40
        # On waking, vLLM may begin one step before it has read the aborts.
        assert server.log.count(ran_long) - 1 <= min(dispatched, 3)

        core.suspend()
        accepted = [server.begin(request) for request in REQUESTS]
        server.wait_accepted(len(REQUESTS))
        server.process.terminate()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        core.resume()
        assert_parity([read_response(connection).json() for connection in accepted], expected)
        assert server.process.wait(30) == 0
        wait_for(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize("flags", [(), OWN_PROCESSES], ids=["local", "mp"])
def test_engine_death(package, flags):
    with Server(REAL, "--model-dir", package, *FLAGS, *flags, env={"FEV_API_KEY": "CANARY"}) as server:
        children, (core,) = server.children, engine_cores(server)
        server.decide(noul_request("CANARY"))
        core.suspend()
        callers = [server.begin(noul_request("CANARY" * 500)) for _ in range(20)]
        server.wait_accepted(20)
        core.kill()
        assert server.process.wait(10) == 3
        assert [read_response(connection).status_code for connection in callers] == [500] * 20
        wait_for(lambda: all(map(is_gone, children)))
        assert "CANARY" not in server.log


def test_killing_the_server_and_its_engine_host_leaves_nothing_behind(package):
    with Server(REAL, "--model-dir", package, *FLAGS, *OWN_PROCESSES) as server:
        children = server.children
        (host,) = psutil.Process(server.process.pid).children()
        host.suspend()
        server.process.kill()
        host.kill()
        wait_for(lambda: all(map(is_gone, children)))


def test_a_slow_step_is_no_stall_and_a_stuck_replica_is_one(package):
    flags = ("--data-parallel-size", 2, "--stall-timeout", 2, "--max-model-len", 4096, "--enforce-eager")
    with Server(REAL, "--model-dir", package, *flags) as server:
        cores = engine_cores(server)
        assert server.has_marked_progress(0) and server.has_marked_progress(1)
        with throttled(cores[0], 16), throttled(cores[1], 16):
            server.decide(noul_request("~" * 2000))
        assert "has stalled" not in server.log

        cores[1].suspend()  # while the other replica goes on ticking and answering
        assert server.process.wait(240) == 3
        assert "has stalled" in server.log
