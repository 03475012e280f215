"""What vLLM's official CUDA wheel is told when it asks about the card. Its tensors stay on the CPU."""

import contextlib
from types import SimpleNamespace

import torch

from tests.support.card.device import NAME, Stream, returning


class TorchOnTheCpu:
    """For the two modules of vLLM that spell out `cuda:N`."""

    def __getattr__(self, name):
        return returning(torch.device("cpu")) if name == "device" else getattr(torch, name)


def show_vllm_a_card(capability, memory, v2_runner=False):
    import vllm.platforms
    from vllm.third_party import pynvml

    pynvml.nvmlInit = pynvml.nvmlShutdown = pynvml.nvmlDeviceGetHandleByIndex = returning()
    pynvml.nvmlDeviceGetCount = returning(2)
    pynvml.nvmlDeviceGetName = returning(NAME)
    pynvml.nvmlDeviceGetCudaComputeCapability = returning(capability)
    pynvml.nvmlDeviceGetMemoryInfo = returning(SimpleNamespace(total=memory, free=memory))
    vllm.platforms._current_platform = None  # importing vLLM has already looked for a card

    from vllm.platforms.cuda import CudaPlatformBase as Platform

    Platform.device_type, Platform.dispatch_key, Platform.dist_backend = "cpu", "CPU", "gloo"
    Platform.is_pin_memory_available = Platform.use_custom_allreduce = returning(False)
    Platform.device_count = returning(2)
    Platform.get_current_memory_usage = returning(0)
    Platform.graph_pool_handle = torch.cuda.graph_pool_handle
    Platform.get_device_communicator_cls = returning("tests.support.card.communicator.Communicator")
    assert vllm.platforms.current_platform.is_cuda()

    from vllm.utils import torch_utils

    torch_utils.PIN_MEMORY = False
    torch_utils.current_stream = returning(Stream())
    torch_utils.weak_ref_tensor = lambda tensor: tensor

    from vllm.distributed import parallel_state
    from vllm.v1.worker import gpu_worker

    init_device = gpu_worker.Worker.init_device

    def on_the_cpu(worker):
        assert worker.use_v2_model_runner == v2_runner
        worker.device_config.device_type = "cuda"
        gpu_worker.torch = parallel_state.torch = TorchOnTheCpu()
        real_event, torch.Event = torch.Event, Stream
        init_device(worker)
        gpu_worker.torch, parallel_state.torch, torch.Event = torch, torch, real_event

    gpu_worker.Worker.init_device = on_the_cpu
    gpu_worker.Worker._scoped_allocator_max_split = returning(contextlib.nullcontext())
