"""Served probabilities against transformers + PEFT in FP32."""

import pytest

from tests.support.parity import REQUESTS, assert_parity
from tests.support.reference import Reference
from tests.support.server import PATIENT, REAL, Server, noul_request

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture(scope="module")
def served(real):
    return [real.decide(request) for request in REQUESTS]


def test_alone(served, expected, reference):
    assert_parity(served, expected)
    assert [response["usage"]["input_tokens"] for response in served] == [len(reference.encode(r)) for r in REQUESTS]


def test_under_concurrency(real, expected):
    assert_parity(real.decide_at_once(REQUESTS * 3), expected * 3)


@pytest.mark.parametrize("fault", [{"causal": True}, {"temperature": 1.0}, {"offset": 1}, {"offset": -1}], ids=str)
def test_the_check_fails_with(fault, served, reference):
    with pytest.raises(AssertionError, match="parity fails"):
        assert_parity(served, [reference.probabilities(request, **fault) for request in REQUESTS])


def test_the_check_fails_without_the_adapter(served, package):
    bare = Reference(package, adapter=None)
    with pytest.raises(AssertionError, match="parity fails"):
        assert_parity(served, [bare.probabilities(request) for request in REQUESTS])


def test_the_longest_prompt(real, reference):
    request = REQUESTS[1] | {"state": "~"}
    request["state"] = "order" + " late" * (16384 - len(reference.encode(request | {"state": "order"})))
    response = real.decide(request)
    assert response["usage"]["input_tokens"] == 16384
    assert_parity([response], [reference.probabilities(request)])


def test_an_overlay(keyed_overlay, package, overlay):
    tuned = Reference(package, overlay)
    responses = [keyed_overlay.decide(request | {"model": "fev-4b"}) for request in REQUESTS]
    assert_parity(responses, [tuned.probabilities(request, temperature=0.9) for request in REQUESTS])
    assert responses[0]["model"] == "fev-4b-tuned"


def test_compiled_bare_and_then_with_the_adapter_on_one_cache(package, expected, tmp_path):
    """vLLM compiles with fullgraph=True, so a graph break in our modules would stop start-up."""
    flags = ("--no-enforce-eager", "--max-model-len", 2048, *PATIENT)
    env = {"VLLM_CACHE_ROOT": str(tmp_path)}
    bare = Reference(package, adapter=None)
    with Server(REAL, "--model-dir", package / "checkpoint", *flags, env=env) as server:
        assert_parity(server.decide_at_once(REQUESTS[:36]), [bare.probabilities(request) for request in REQUESTS[:36]])
        assert server.decide(noul_request())["model"] == "checkpoint"
    assert list(tmp_path.glob("torch_compile_cache/**/model")), "nothing was cached, so this proves nothing"
    for _ in ("compiled afresh", "loaded from the cache"):
        with Server(REAL, "--model-dir", package, *flags, env=env) as server:
            assert_parity(server.decide_at_once(REQUESTS[:36]), expected[:36])


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--data-parallel-size"])
def test_two_devices(flag, package, expected, two_devices):
    with Server(REAL, "--model-dir", package, flag, 2, *PATIENT, env=two_devices) as server:
        assert "on 2 x " in server.log
        assert_parity([server.decide(request) for request in REQUESTS], expected)
        assert_parity(server.decide_at_once(REQUESTS), expected)
        assert server.listening_addresses() <= LOOPBACK


def test_only_loopback_is_listened_on(real):
    assert {"127.0.0.1"} <= real.listening_addresses() <= LOOPBACK
