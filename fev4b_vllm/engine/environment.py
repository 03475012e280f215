"""The environment of the engine's processes."""

import os
import tempfile
from pathlib import Path

from fev4b_vllm.engine.orphans import ENGINE_VARIABLE
from fev4b_vllm.engine.progress import FOLDER_VARIABLE
from fev4b_vllm.settings import EngineSettings

PLUGIN = "fev4b_vllm"
RAY_VARIABLE = "FEV4B_ON_RAY"

# A socket's path has at most 107 bytes. Our folder's name takes 15 of them, and vLLM's file name 37.
_LONGEST_TMPDIR = 55


def private_folder() -> Path:
    """For vLLM's sockets and the progress ticks. Not a TemporaryDirectory, which a fork's exit would remove."""
    fits = len(tempfile.gettempdirb()) <= _LONGEST_TMPDIR
    return Path(tempfile.mkdtemp(prefix="fev4b-", dir=None if fits else "/tmp"))


def engine_environment(settings: EngineSettings, folder: Path) -> dict[str, str]:
    defaults = {
        "VLLM_RPC_BASE_PATH": str(folder),
        "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes a public address to find its own
        "VLLM_LOGGING_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore::FutureWarning",
        # A single worker then runs inside the engine core on CPU too, as on CUDA, and may use every core.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # it would download and compile kernels at start-up
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or vLLM's import of it starts two processes that each import torch
        # These three are read only when a process starts, and a single worker runs in the engine's own process.
        "GOMP_SPINCOUNT": "1000",  # a spinning thread takes CPU time from the thread that it waits for
        # Keep a step's temporaries for the next, which would otherwise pay a page fault for every 4 KiB.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }
    environment = defaults | os.environ
    if settings.on_ray:  # vLLM copies nearly all of this to the other hosts, where loopback leads nowhere
        environment |= ray_variables()
    elif environment["VLLM_HOST_IP"] == "127.0.0.1":
        environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment
    environment |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # so that CUDA runs what the CPU tests exercise
        "VLLM_MOE_SKIP_PADDING": "1",  # without it, V2 stops updating the padding mask
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "PYTHONSAFEPATH": "1",  # the working directory may be a model folder, full of code
        ENGINE_VARIABLE: "1",
        FOLDER_VARIABLE: str(folder),
    }
    if settings.first_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = _gpus_from(settings.first_gpu, settings.workers)
    environment.pop("FEV_API_KEY", None)
    if "VLLM_PLUGINS" in environment:
        environment["VLLM_PLUGINS"] += f",{PLUGIN}"
    if checkout := find_checkout():
        # The engine must run this code, not an older installed copy.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), environment.get("PYTHONPATH")]))
    return environment


def ray_variables() -> dict[str, str]:
    return {
        # Without an address, Ray would start a cluster of its own, which listens on every interface.
        "RAY_ADDRESS": os.environ.get("RAY_ADDRESS") or "auto",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Under `uv run`, Ray would upload the working directory, and build an environment from it on each host.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_COLOR_PREFIX": "0",  # no colour codes in the workers' log lines
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # that handler logs every orderly stop as a crash
        RAY_VARIABLE: "1",
    }


def find_checkout() -> Path | None:
    folder = Path(__file__).parents[2]
    return folder if (folder / "server.py").exists() and (folder / "templates").exists() else None


def _gpus_from(first: int, count: int) -> str:
    """As in torch, cuda:N counts among the GPUs that are visible already."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return ",".join(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[first : first + count])
    return ",".join(map(str, range(first, first + count)))
