"""The environment of the engine's processes."""

import os
import tempfile
from pathlib import Path

from fev4b_vllm.orphans import ENGINE_VARIABLE

PLUGIN = "fev4b_vllm"

# A socket's path has at most 107 bytes. Our folder's name takes 15 of them, and vLLM's file name 37.
_LONGEST_TMPDIR = 55


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """For vLLM's sockets: private, and removed however vLLM ends."""
    fits = len(tempfile.gettempdirb()) <= _LONGEST_TMPDIR
    return tempfile.TemporaryDirectory(prefix="fev4b-", dir=None if fits else "/tmp")


def engine_environment() -> dict[str, str]:
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes a public address to find its own
        "VLLM_LOGGING_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore::FutureWarning",
        # A single worker then runs inside the engine core on CPU too, as on CUDA, and may use every core.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # it would download and compile kernels at start-up
    }
    environment = defaults | os.environ
    if environment["VLLM_HOST_IP"] == "127.0.0.1":
        environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment
    environment |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # so that CUDA runs what the CPU tests exercise
        "VLLM_MOE_SKIP_PADDING": "1",  # without it, V2 stops updating the padding mask
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "PYTHONSAFEPATH": "1",  # the working directory may be a model folder, full of code
        ENGINE_VARIABLE: "1",
    }
    environment.pop("FEV_API_KEY", None)
    if "VLLM_PLUGINS" in environment:
        environment["VLLM_PLUGINS"] += f",{PLUGIN}"
    checkout = Path(__file__).parents[2]
    if (checkout / "server.py").exists() and (checkout / "templates").exists():
        # The engine must run this code, not an older installed copy.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), environment.get("PYTHONPATH")]))
    return environment
