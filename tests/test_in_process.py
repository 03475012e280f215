"""`Fev4B`, with the fake engine. The examples' test runs it on vLLM."""

import asyncio
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from typesafe_sdk import Noul

from fev4b_vllm import Fev4B, InferenceError, InvalidRequest, StartupError, Unavailable
from fev4b_vllm.serving import decider
from tests.support.parity import random_requests
from tests.support.server import is_gone, noul_request, wait_for


@pytest.fixture(autouse=True)
def fake_engine(monkeypatch, engine):
    monkeypatch.setenv("FAKE_CONTROL", str(engine.folder))
    faked = functools.partial(decider.EngineProcess, module="tests.support.fake_engine")
    monkeypatch.setattr(decider, "EngineProcess", faked)


def test_it_answers_like_the_server_from_threads_and_inside_a_loop(package, fake):
    requests = random_requests(20)
    expected = [fake.decide(request) for request in requests]

    async def inside_a_loop():
        with Fev4B(str(package)) as fev, ThreadPoolExecutor(4) as threads:
            assert fev.decide(requests[0]) == expected[0]
            assert list(threads.map(fev.decide, requests)) == expected
            assert await asyncio.gather(*map(fev.adecide, requests * 100)) == expected * 100  # and none is refused
            assert fev.decide(noul_request() | {"questions": {"q": Noul(instructions="urgent?")}}) == fake.decide(
                noul_request()
            )

    asyncio.run(inside_a_loop())


def test_bad_input(package):
    with pytest.raises(StartupError, match="enable-prefix-caching"):
        Fev4B(package, enable_prefix_caching=True)
    with Fev4B(package, max_model_len=512) as fev:
        for state, cause in [
            (math.nan, "finite"),
            ({1, 2}, "set"),
            (None, "state"),
            ("~" * 512, "max_tokens_exceeded"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                fev.decide(noul_request(state))


def test_closing_ends_the_engine_and_fails_what_is_running(package, engine):
    before = set(psutil.Process().children())
    fev = Fev4B(package)
    (child,) = set(psutil.Process().children()) - before
    engine.hold()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(fev.decide, noul_request())
        wait_for(lambda: engine.started)
        fev.close()
        assert isinstance(running.exception(10), InferenceError)
    fev.close()
    assert is_gone(child)
    with pytest.raises(Unavailable, match="closed"):
        fev.decide(noul_request())
