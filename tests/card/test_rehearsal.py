"""The product's CUDA configuration, on vLLM's official wheel and a stand-in card. It needs the `cuda` extra."""

import importlib.util
import json
import re
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.card.driver import build_driver
from tests.support.package import TINY, build_package
from tests.support.parity import REQUESTS, assert_parity
from tests.support.reference import Reference
from tests.support.server import FAKE, PATIENT, Server, noul_request

CUDA_WHEEL = any("cpu" not in each.version for each in metadata.distributions(name="vllm"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CUDA_WHEEL, reason="needs the cuda extra")]

LIMIT = 0.02  # BF16, over two layers
A10 = {"capability": (8, 6), "gib": 22, "kernels": "quick"}
H100 = {"capability": (9, 0), "gib": 79, "kernels": "quick"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("tiny"), TINY, layers=2)


@pytest.fixture(scope="module")
def cases(tiny):
    """Requests for three buckets and for none, with the oracle's probabilities, right and under a causal mask."""
    reference = Reference(tiny, tiny / "adapter")
    requests = [noul_request(), *REQUESTS[:8], noul_request("late " * 300)]
    return requests, *([reference.probabilities(each, causal) for each in requests] for causal in (False, True))


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    libraries = Path(importlib.util.find_spec("vllm").origin).parent.rglob("*.so")
    driver = build_driver(tmp_path_factory.mktemp("driver"), needed_by=libraries)

    def start(card, *flags):
        env = {"ENGINE": "tests.support.card.host", "CARD": json.dumps(card), "LD_LIBRARY_PATH": str(driver)}
        return Server(FAKE, "--model-dir", tiny, "--stall-timeout", 600, *PATIENT, *flags, env=env)

    return start


def check_answers(server, cases):
    requests, expected, causal = cases
    alone = [server.decide(request) for request in requests]
    assert_parity(alone, expected, LIMIT)
    assert_parity(server.decide_at_once(requests), expected, LIMIT)
    with pytest.raises(AssertionError, match="parity fails"):
        assert_parity(alone, causal, LIMIT)


@pytest.mark.parametrize(
    ("card", "flags"),
    [
        (A10 | {"kernels": "interpreted"}, []),
        (H100, ["--tensor-parallel-size", 2]),
        pytest.param(A10 | {"v2": True}, [], marks=pytest.mark.variation),
    ],
    ids=["interpreted", "two-hoppers", "v2-runner"],
)
def test_padded_steps_give_the_oracles_numbers(start, cases, card, flags):
    with start(card, "--max-model-len", 512, *flags) as server:
        assert "bfloat16, fast core in CUDA graphs" in server.log, server.log
        assert server.metric("fev_fast_path_failed") == 0
        before = len(server.log)
        tokens = server.decide(noul_request("late " * 30))["usage"]["input_tokens"]
        assert 96 < tokens < 160
        assert re.findall(r"replayed (\d+) tokens", server.log[before:]) == ["160"] * (2 if flags else 1)
        check_answers(server, cases)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("stale padding", "in the check 'padding'"),
        pytest.param("crash", "it crashed: .*died", marks=pytest.mark.variation),
    ],
)
def test_the_plain_core_serves_when_the_fast_one_fails(start, cases, fault, reason):
    with start(A10 | {"fault": fault}, "--max-model-len", 512) as server:
        assert re.search(f"ERROR The fast path failed: {reason}", server.log)
        assert re.search(f"Ready at .* plain core.* The fast path failed: {reason}", server.log)
        assert server.metric("fev_fast_path_failed") == 1
        check_answers(server, cases)
