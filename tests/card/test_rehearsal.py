"""The product's CUDA configuration, on vLLM's official wheel and a stand-in card. It needs the `cuda` extra."""

import os
import re
import shutil
import subprocess
from functools import partial

import pytest

from tests.support.card.driver import CUDA_WHEEL, build_driver_for_vllm, variables_for
from tests.support.overlays import MixedTraffic, assert_parity_while_overlays_change, build_overlays
from tests.support.package import TINY, WORDS, build_package
from tests.support.parity import FP32_LIMIT, INT8_LIMIT, REQUESTS, assert_parity
from tests.support.recordings import add_oracles_recordings
from tests.support.reference import Reference
from tests.support.server import FAKE, FAKE_CLI, PATIENT, ROOT, Server, noul_request, read_response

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
def driver(tmp_path_factory):
    return build_driver_for_vllm(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def start(tiny, driver):
    def start(card, *flags, **env):
        env |= variables_for(card, driver)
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
    ],
    ids=["interpreted", "two-hoppers"],
)
def test_padded_steps_give_the_oracles_numbers(start, cases, card, flags):
    with start(card, "--max-model-len", 512, *flags) as server:
        assert "bfloat16, fused backend in CUDA graphs" in server.log, server.log
        assert server.metric("fev_fast_path_failed") == 0
        assert "identical runs" not in server.log
        before = len(server.log)
        tokens = server.decide(noul_request("late " * 30))["usage"]["input_tokens"]
        assert 96 < tokens < 160
        assert re.findall(r"replayed (\d+) tokens", server.log[before:]) == ["160"] * (2 if flags else 1)
        check_answers(server, cases)


@pytest.mark.parametrize(
    ("card", "flags", "limit"),
    [
        (H100 | {"fp32": True}, ["--dtype", "float32", "--tensor-parallel-size", 2], FP32_LIMIT),
        (A10 | {"v2": True}, [], LIMIT),
    ],
    ids=["fp32-on-two-hoppers", "bf16-on-the-v2-runner"],
)
def test_three_overlays_share_the_graphs(start, tiny, tmp_path, card, flags, limit):
    short = [noul_request(f"order {word}") for word in WORDS[:8]]  # in company, these fill the largest bucket
    traffic = MixedTraffic(tiny, build_overlays(tiny, tmp_path), [*REQUESTS[:8], *short, noul_request("late " * 300)])
    with start(card, "--max-model-len", 512, *traffic.flags, *flags, MIX=str(tmp_path / "mix")) as server:
        assert "fused backend in CUDA graphs" in server.log and server.metric("fev_fast_path_failed") == 0, server.log
        captures = server.log.count("captured a graph")
        traffic.assert_parity(server.decide_at_once(traffic.requests), limit)
        (tmp_path / "mix").touch()
        before = len(server.log)
        traffic.assert_parity([server.decide(request) for request in traffic.requests], limit)
        assert server.log[before:].count("replayed 256 tokens") >= len(short)
        assert server.log.count("captured a graph") == captures > 0


def test_overlays_change_under_the_same_graphs(start, tiny, tmp_path):
    flags = ("--dtype", "float32", "--max-model-len", 512)
    requests = [noul_request(f"order {word}") for word in WORDS[:8]]
    start_server = partial(start, H100 | {"fp32": True}, *flags)
    log = assert_parity_while_overlays_change(start_server, tiny, tmp_path, requests, FP32_LIMIT)
    starting, serving = log.split("Ready at")
    assert "fused backend in CUDA graphs" in serving and "captured a graph" in starting
    assert "captured a graph" not in serving and "replayed" in serving.rpartition("Now serving")[2]


def test_overlapping_steps_keep_their_own_inputs_and_logits(start, tiny):
    choices = [{"type": "choice", "criteria": dict.fromkeys(WORDS[at : at + 2 + at % 5])} for at in range(24)]
    requests = [{"state": word, "questions": {"q": choice}} for word, choice in zip(WORDS, choices, strict=False)]
    expected = list(map(Reference(tiny, tiny / "adapter").probabilities, requests))
    # So few prompts fit a bucket, and a step often replays the graph of the step before.
    flags = ("--dtype", "float32", "--max-model-len", 512, "--max-num-seqs", 3)
    with start(H100 | {"fp32": True, "overlaps": True}, *flags) as server:
        assert "fused backend in CUDA graphs" in server.log and server.metric("fev_fast_path_failed") == 0, server.log
        before = len(server.log)
        assert_parity(server.decide_at_once(requests), expected, FP32_LIMIT)
        assert server.log[before:].count("before the last one's logits were read") >= 3

        callers = [server.begin(request) for request in requests]
        for leaving in callers[::2]:  # some are waiting, and some are in a step
            leaving.close()
        assert_parity([read_response(caller).json() for caller in callers[1::2]], expected[1::2], FP32_LIMIT)


def test_int8_in_the_graphs_of_two_cards_with_overlays(start, tiny, tmp_path):
    traffic = MixedTraffic(tiny, build_overlays(tiny, tmp_path), [*REQUESTS[:8], noul_request("late " * 300)])
    flags = ("--quantization", "int8", "--tensor-parallel-size", 2, *traffic.flags)
    with start(H100, "--max-model-len", 512, *flags) as server:
        assert "int8, fused backend in CUDA graphs" in server.log, server.log
        assert "On the fused backend, INT8 moves the probabilities of 12 sample questions" in server.log
        before = len(server.log)
        traffic.assert_parity([server.decide(request) for request in traffic.requests], INT8_LIMIT)
        traffic.assert_parity(server.decide_at_once(traffic.requests), INT8_LIMIT)
        assert "replayed" in server.log[before:]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("stale padding", "in the check 'padding'"),
        ("crash", "it crashed: .*died"),
        ("hang", "it made no progress for 10 s"),
    ],
)
def test_the_reference_backend_serves_when_the_fused_one_fails(start, cases, fault, reason):
    impatient = ["--fast-path-timeout", 10] if fault == "hang" else []
    with start(A10 | {"fault": fault}, "--max-model-len", 512, *impatient) as server:
        assert re.search(f"ERROR The fast path failed: {reason}", server.log)
        assert re.search(f"Ready at .* reference backend.* The fast path failed: {reason}", server.log)
        assert ("a kernel hangs" in server.log) == (fault == "hang")
        assert server.metric("fev_fast_path_failed") == 1
        check_answers(server, cases)


def test_check_reports_the_fused_backend(tiny, driver, tmp_path):
    package = add_oracles_recordings(shutil.copytree(tiny, tmp_path / "fev"), REQUESTS[:8])
    command = [*FAKE_CLI, "check", "--model-dir", package, "--max-model-len", "512", "--seconds", "0.1"]
    env = os.environ | variables_for(H100, driver)
    result = subprocess.run([*command, "--concurrency", "2"], env=env, cwd=ROOT, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0 and result.stdout.splitlines()[-1].startswith("PASS"), result.stderr
    assert "fused backend in CUDA graphs" in result.stdout and "held by torch on a GPU" in result.stdout
    assert re.search(
        r"by [0-3]\.\d% of the logits' spread, and the limit is 10%; identical runs are equal", result.stdout
    )
