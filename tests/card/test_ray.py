"""--distributed-executor-backend ray, on two Ray nodes with stand-in cards. vLLM's CPU build has no Ray executor."""

import os

import psutil
import pytest

from fev4b_vllm import StartupError
from fev4b_vllm.engine.requirements import check_requirements
from fev4b_vllm.settings import EngineSettings
from tests.support.card.driver import CUDA_WHEEL, build_driver_for_vllm, variables_for
from tests.support.package import TINY, build_package
from tests.support.parity import FP32_LIMIT, REQUESTS, assert_parity
from tests.support.ray_cluster import HEAD, OTHER, Cluster, isolated
from tests.support.reference import Reference
from tests.support.server import FAKE, PATIENT, ROOT, Server, is_gone, noul_request, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CUDA_WHEEL, reason="needs the cuda extra")]

CARD = {"capability": (9, 0), "gib": 79, "kernels": "quick", "fp32": True}
FLAGS = ["--distributed-executor-backend", "ray", "--tensor-parallel-size", 2, "--dtype", "float32"]
CASES = [noul_request(), *REQUESTS[:8], noul_request("late " * 300)]


@pytest.fixture
def tiny(tmp_path):
    return build_package(tmp_path / "tiny", TINY, layers=2)


@pytest.fixture
def card(tmp_path):
    (tmp_path / "driver").mkdir()
    return variables_for(CARD, build_driver_for_vllm(tmp_path / "driver"))


def serve(tiny, card, cluster, *flags):
    """From the model's folder, whose code no worker may import."""
    env = card | {"PYTHONPATH": str(ROOT), "FEV_API_KEY": "secret"}
    env |= {"TMPDIR": str(cluster.server_tmp), "RAY_TMPDIR": os.environ["TMPDIR"]}
    flags = ["--model-dir", tiny, "--max-model-len", 512, "--stall-timeout", 600, *PATIENT, *flags]
    return Server(FAKE, *flags, env=env, cwd=tiny)


def check_answers(server, tiny):
    reference = Reference(tiny, tiny / "adapter")
    expected, causal = ([reference.probabilities(each, causal) for each in CASES] for causal in (False, True))
    alone = [server.decide(request) for request in CASES]
    assert_parity(alone, expected, FP32_LIMIT)
    assert_parity(server.decide_at_once(CASES), expected, FP32_LIMIT)
    with pytest.raises(AssertionError, match="parity fails"):
        assert_parity(alone, causal, FP32_LIMIT)


def refusal(gpus=2):
    """What a start says about Ray, beside the driver that this process lacks."""
    try:
        check_requirements(EngineSettings(distributed_executor_backend="ray", tensor_parallel_size=gpus))
    except StartupError as error:
        return "".join(line for line in str(error).splitlines() if "Ray" in line)
    return ""


@isolated
def test_two_nodes_share_the_model(tiny, card, tmp_path):
    cluster = Cluster(tmp_path, card)
    assert "There is no Ray cluster" in refusal()
    cluster.start_head(gpus=1)
    cluster.start_other(gpus=1)
    with serve(tiny, card, cluster, *FLAGS) as server:
        assert "fused backend in CUDA graphs" in server.log and server.metric("fev_fast_path_failed") == 0, server.log
        check_answers(server, tiny)
        assert server.has_marked_progress(0)

        first, second = workers = cluster.workers()
        assert [(worker["rank"], worker["ranks"]) for worker in workers] == [(0, 2), (1, 2)]
        assert first["node"] != second["node"]
        assert [worker["environment"]["VLLM_HOST_IP"] for worker in workers] == [HEAD, OTHER]
        assert ["VLLM_RPC_BASE_PATH" in worker["environment"] for worker in workers] == [True, False]
        for worker in workers:
            assert worker["environment"]["VLLM_NO_USAGE_STATS"] == "1"
            assert not {"FEV_API_KEY", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} & {*worker["environment"]}
            assert str(tiny) not in worker["path"]
        assert "the free GPUs in the Ray cluster are 0" in refusal()

        processes = [psutil.Process(worker["pid"]) for worker in workers]
        server.process.kill()
        wait_for(lambda: all(map(is_gone, processes)), 60)
    assert refusal() == ""
