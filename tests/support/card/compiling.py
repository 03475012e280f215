"""Inductor's and Triton's CUDA code without a GPU: it is built for a card, and runs on tensors that are elsewhere."""

import contextlib
import copy

import torch

from tests.support.card.device import returning

shared_memory = {}


def note(kernel):
    assert kernel.asm["cubin"]
    name, needed = kernel.metadata.name, kernel.metadata.shared
    shared_memory[name] = min(needed, shared_memory.get(name, needed))


def build_in_place_of_launching(launched):
    """`launched` is told each kernel's name and arguments."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    run = JITFunction.run

    def smallest(self, *args, **kwargs):
        config = min(self.configs, key=lambda config: (sum(config.kwargs.values()), config.num_stages))
        return self.fn.run(*args, **kwargs, **config.all_kwargs())

    def build_flas(self, *args, warmup, **kwargs):
        note(run(self, *args, warmup=True, **kwargs))
        launched(self.__name__, (*args, *kwargs.values()))

    def build_inductors(self, *_, **__):
        if not self.compile_results:
            self.configs = self.configs[:1]
            self._precompile_worker()
        note(self.compile_results[0].kernel)

    Autotuner.run = smallest
    JITFunction.run = build_flas
    CachingAutotuner.precompile = build_inductors
    CachingAutotuner.run = lambda self, *args, stream: launched(self.fn.__name__, args)


def build_with_inductor(graph, inputs):
    """A backend for torch.compile: Inductor's CUDA code for the graph takes the graph's place."""
    from torch._inductor.compile_fx import compile_fx
    from torch.utils._pytree import tree_leaves

    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    fakes = [each for each in values if isinstance(each, torch.Tensor)]
    for_cuda = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in for_cuda.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda:0"))
    for_cuda.recompile()
    examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    device = fakes[0].fake_device
    for each in fakes:
        each.fake_device = torch.device("cuda:0")
    try:
        return compile_fx(for_cuda, examples)
    finally:
        for each in fakes:
            each.fake_device = device


def show_inductor_a_card(capability, device):
    """Its code allocates on `device`."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers

    config.compile_threads, config.fx_graph_cache, config.use_static_cuda_launcher = 1, False, False
    config.joint_graph_constant_folding = False
    torch._functorch.config.enable_autograd_cache = False
    properties = torch.cuda.get_device_properties()
    vars(properties).update(regs_per_multiprocessor=65536, max_threads_per_multi_processor=1536, warp_size=32)
    vars(properties).update(max_threads_per_block=1024, gcnArchName="", L2_cache_size=6 << 20)
    CudaInterface.is_available = CudaInterface.is_bf16_supported = torch.cuda.is_bf16_supported = returning(True)
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = returning(properties)
    CudaInterface.get_compute_capability = returning(10 * capability[0] + capability[1])
    triton_helpers.set_driver_to_gpu = returning()
    torch.cuda.device = torch.cuda._DeviceGuard = returning(contextlib.nullcontext())
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._cuda_getCurrentRawStream = returning(0)
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device=device
    )
