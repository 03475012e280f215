"""The devices that the engine will run on."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import psutil
import torch

from fev4b_vllm.errors import Setting, StartupError
from fev4b_vllm.settings import WORKERS, EngineSettings

_TURING, _AMPERE = (7, 5), (8, 0)


@dataclass(frozen=True)
class Device:
    """One worker's device. With GPUs that differ, the lowest capability and the least free memory."""

    name: str
    free_bytes: int
    capability: tuple[int, int] | None = None  # None for a CPU

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_bf16(self) -> bool:
        if self.capability:
            return self.capability >= _AMPERE
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        return native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # oneDNN does the products


def find_gpu(settings: EngineSettings) -> Device:
    # In a process of its own: asking opens a CUDA context, which holds GPU memory until its process ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return choose_gpu(process.submit(_visible_gpus, settings.workers).result(), settings)


def _visible_gpus(most: int) -> list[Device]:
    return [
        Device(
            torch.cuda.get_device_name(index),
            torch.cuda.mem_get_info(index)[0],
            torch.cuda.get_device_capability(index),
        )
        for index in range(min(most, torch.cuda.device_count()))
    ]


def choose_gpu(gpus: list[Device], settings: EngineSettings) -> Device:
    if not gpus:
        where = (" at ", Setting("device", settings.device)) if settings.first_gpu else ""
        advice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or install the `cpu` extra."
        raise StartupError("vLLM's CUDA build finds no GPU", where, f". {advice}")
    if len(gpus) < settings.workers and settings.distributed_executor_backend != "ray":
        found = f" is {settings.workers}, and the visible GPUs are {len(gpus)}. "
        raise StartupError(WORKERS, found, "Lower them, or check CUDA_VISIBLE_DEVICES.")
    oldest = min(gpus, key=lambda gpu: gpu.capability or ())
    if oldest.capability and oldest.capability < _TURING:
        raise StartupError(f"vLLM doesn't run on the {oldest.name}. Use a GPU from Ampere on, or the `cpu` extra.")
    if not oldest.has_bf16 and settings.dtype in ("auto", "bfloat16"):
        cause = f"The {oldest.name} is older than Ampere, so it has no BF16. "
        advice = "Use a newer GPU (A10, L4, RTX 30 series or later), or pass "
        raise StartupError(cause, advice, Setting("dtype", "float32"), ", which is many times slower.")
    return replace(oldest, free_bytes=min(gpu.free_bytes for gpu in gpus))


def find_cpu(settings: EngineSettings) -> Device:
    from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return Device("CPU", min(free, get_cgroup_memory_limit() or free) // settings.workers)


def share_the_cpu(settings: EngineSettings) -> None:
    """Defaults for the workers that vLLM is about to start, on a computer that has other work too."""
    from vllm.utils.torch_utils import available_cpu_count

    cores = min(torch.get_num_threads(), available_cpu_count())  # vLLM's count respects a container's quota
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // settings.workers)),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # pinned threads slow down badly when a CPU core is shared
    }
    os.environ.update(defaults | os.environ)
