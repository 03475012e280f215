"""pplx-decider v1.3 on the fused backend, in the graphs of the stand-in card. It needs the `cuda` extra."""

import pytest

from tests.support.card.driver import CUDA_WHEEL, build_driver_for_vllm, variables_for
from tests.support.package import TINY, build_package
from tests.support.parity import FP32_LIMIT, REQUESTS, assert_parity
from tests.support.server import FAKE, PATIENT, Server, noul_request
from tests.support.v13 import V13Reference, as_v13

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CUDA_WHEEL, reason="needs the cuda extra")]

H100_IN_FP32 = {"capability": (9, 0), "gib": 79, "kernels": "quick", "fp32": True}


def test_fp32_parity_in_the_graphs(tmp_path):
    folder = as_v13(build_package(tmp_path / "package", TINY), tmp_path)
    shortest = {"type": "choice", "instructions": ":", "criteria": dict.fromkeys(":;")}
    many_short_prompts = {"state": "", "questions": {f"q{n}": shortest for n in range(16)}}
    requests = [*REQUESTS[:8], many_short_prompts, noul_request("late " * 300)]
    reference = V13Reference(folder)
    expected, causal = ([reference.probabilities(each, causal=causal) for each in requests] for causal in (False, True))

    flags = ("--dtype", "float32", "--max-model-len", 512, "--stall-timeout", 600, *PATIENT)
    env = variables_for(H100_IN_FP32, build_driver_for_vllm(tmp_path))
    with Server(FAKE, "--model-dir", folder, *flags, env=env) as server:
        assert "fused backend in CUDA graphs" in server.log and server.metric("fev_fast_path_failed") == 0, server.log
        before = len(server.log)
        alone = [server.decide(request) for request in requests]
        assert "replayed" in server.log[before:]
        assert_parity(server.decide_at_once(requests), expected, FP32_LIMIT)
    assert_parity(alone, expected, FP32_LIMIT)
    with pytest.raises(AssertionError, match="parity fails"):
        assert_parity(alone, causal, FP32_LIMIT)
