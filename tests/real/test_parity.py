"""Served probabilities against transformers + PEFT in FP32."""

from functools import partial

import pytest

from tests.support.overlays import MixedTraffic, assert_parity_while_overlays_change, build_overlays
from tests.support.package import NARROW, build_package
from tests.support.parity import FP32_LIMIT, REQUESTS, assert_parity
from tests.support.reference import Reference
from tests.support.server import FAKE, PATIENT, REAL, Server, noul_request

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


@pytest.mark.slow
def test_the_longest_prompt(real, reference):
    request = REQUESTS[1] | {"state": "~"}
    request["state"] = "order" + " late" * (16384 - len(reference.encode(request | {"state": "order"})))
    response = real.decide(request)
    assert response["usage"]["input_tokens"] == 16384
    assert_parity([response], [reference.probabilities(request)])


def test_an_overlay(keyed_overlay, package, overlay):
    tuned = Reference(package, overlay)
    responses = [keyed_overlay.decide(request | {"model": "fev-4b"}) for request in REQUESTS]
    expected = [tuned.probabilities(request, temperature=0.9) for request in REQUESTS]
    assert_parity(responses, expected)
    assert_parity(keyed_overlay.decide_at_once(REQUESTS), expected)
    assert responses[0]["model"] == "fev-4b-tuned"


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fp32_with_three_overlays_in_the_same_steps(tp_size, tmp_path, request):
    if tp_size > 1:
        request.getfixturevalue("two_devices")
    package = build_package(tmp_path / "package", NARROW | {"full_attention_interval": 4}, layers=32)
    traffic = MixedTraffic(package, build_overlays(package, tmp_path), REQUESTS)
    flags = ("--dtype", "float32", "--tensor-parallel-size", tp_size, *traffic.flags, *PATIENT)
    env = {"ENGINE": "tests.support.mixing_host", "MIX": str(tmp_path / "mix")}
    with Server(FAKE, "--model-dir", package, *flags, env=env) as server:
        assert f"on {tp_size} x " in server.log
        traffic.assert_parity(server.decide_at_once(traffic.requests), FP32_LIMIT)
        (tmp_path / "mix").touch()
        traffic.assert_parity([server.decide(each) for each in traffic.requests], FP32_LIMIT)
        assert server.log.count("a step with the adapters [0, 1, 2, 3]") >= len(REQUESTS) * tp_size
        assert server.listening_addresses() <= LOOPBACK


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", [None, "--tensor-parallel-size=2", "--data-parallel-size=2"])
def test_fp32_while_overlays_change(parallelism, tmp_path, request):
    if parallelism:
        request.getfixturevalue("two_devices")
    package = build_package(tmp_path / "package", NARROW)
    flags = ("--model-dir", package, "--dtype", "float32", *filter(None, [parallelism]), *PATIENT)
    assert_parity_while_overlays_change(partial(Server, REAL, *flags), package, tmp_path, REQUESTS[:12], FP32_LIMIT)


@pytest.mark.slow
def test_fp32_with_one_adapter(package, expected):
    with Server(REAL, "--model-dir", package, "--dtype", "float32", *PATIENT) as server:
        assert_parity([server.decide(each) for each in REQUESTS], expected, FP32_LIMIT)
        assert_parity(server.decide_at_once(REQUESTS), expected, FP32_LIMIT)


@pytest.mark.slow
def test_two_bf16_ranks(package, expected, two_devices):
    with Server(REAL, "--model-dir", package, "--tensor-parallel-size", 2, "--dtype", "bfloat16", *PATIENT) as server:
        assert_parity(server.decide_at_once(REQUESTS), expected)


@pytest.mark.slow
def test_two_replicas_of_a_bare_checkpoint(package, two_devices):
    bare = Reference(package, adapter=None)
    flags = ("--data-parallel-size", 2, "--max-num-seqs", 4, "--max-num-batched-tokens", 20000, *PATIENT)
    with Server(REAL, "--model-dir", package / "checkpoint", *flags) as server:
        assert "on 2 x " in server.log
        assert_parity(server.decide_at_once(REQUESTS * 2), [bare.probabilities(request) for request in REQUESTS] * 2)
        assert server.decide(noul_request())["model"] == "checkpoint"
        assert server.listening_addresses() <= LOOPBACK


def test_only_loopback_is_listened_on(real):
    assert {"127.0.0.1"} <= real.listening_addresses() <= LOOPBACK
