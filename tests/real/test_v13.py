"""pplx-decider v1.3's served probabilities, against transformers in FP32."""

import pytest

from tests.support.parity import FP32_LIMIT, REQUESTS, assert_parity
from tests.support.server import PATIENT, REAL, Server
from tests.support.v13 import V13Reference, as_v13, one_question_each


@pytest.mark.slow
def test_fp32_parity(package, tmp_path):
    folder, requests = as_v13(package, tmp_path), [*REQUESTS[:20], *REQUESTS[-2:]]
    reference = V13Reference(folder)
    expected = list(map(reference.probabilities, requests))
    with Server(REAL, "--model-dir", folder, "--dtype", "float32", *PATIENT) as server:
        served = [server.decide(request) for request in requests]
        assert_parity(server.decide_at_once(requests), expected, FP32_LIMIT)
        assert "protocol 4; adapter: none; questions: separate" in server.http.get("/v1/models").text
        one_question = one_question_each(requests[0])[0]
        assert server.http.post("/v1/tokenize", json=one_question).json()["limit"] == 32768

    assert_parity(served, expected, FP32_LIMIT)
    for request, response in zip(requests, served, strict=True):
        lengths = [len(reference.encode(each)) for each in one_question_each(request)]
        assert response["usage"] == {"input_tokens": sum(lengths), "output_tokens": 0, "sequences": len(lengths)}
    for fault in ({"causal": True}, {"temperature": 1.0}, {"offset": -1}):
        with pytest.raises(AssertionError, match="parity fails"):
            assert_parity(served[:4], [reference.probabilities(each, **fault) for each in requests[:4]], FP32_LIMIT)
