"""`python -m tests.support.card.compiling 8.6 OVERLAYS`: builds the fast core's kernels for a card, in Fev's width.

It prints a JSON object: for each kernel, the least shared memory that one of its variants needs.
"""

import contextlib
import copy
import json
import sys

import torch

from tests.support.card.device import returning, show_torch_a_card, show_triton_a_card

shared_memory = {}


def note(kernel):
    assert kernel.asm["cubin"]
    name, needed = kernel.metadata.name, kernel.metadata.shared
    shared_memory[name] = min(needed, shared_memory.get(name, needed))


def build_in_place_of_launching():
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    run = JITFunction.run

    def smallest(self, *args, **kwargs):
        config = min(self.configs, key=lambda config: (sum(config.kwargs.values()), config.num_stages))
        return self.fn.run(*args, **kwargs, **config.all_kwargs())

    Autotuner.run = smallest
    JITFunction.run = lambda self, *args, warmup, **kwargs: note(run(self, *args, warmup=True, **kwargs))


def build_with_inductor(graph, inputs):
    """A backend for torch.compile: Inductor's CUDA code for the graph is built, and the graph runs on meta tensors."""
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
    for each in fakes:
        each.fake_device = torch.device("cuda:0")
    try:
        compile_fx(for_cuda, examples)
    finally:
        for each in fakes:
            each.fake_device = torch.device("meta")
    return graph


def show_inductor_a_card(capability):
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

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
    torch.cuda.device = returning(contextlib.nullcontext())
    torch._C._ensureCUDADeviceGuardSet()

    def build(self, *_, **__):
        if not self.compile_results:
            self.configs = self.configs[:1]
            self._precompile_worker()
        note(self.compile_results[0].kernel)

    CachingAutotuner.precompile = build


def main(capability, overlays):
    show_torch_a_card(capability, 24 << 30)
    show_triton_a_card(capability)
    show_inductor_a_card(capability)
    build_in_place_of_launching()

    from fev4b_vllm.backbone import fast
    from fev4b_vllm.backbone.layout import TUNING_TOKENS
    from tests.support.backbone import empty_backbone, step
    from tests.support.card.kernels import compile_with
    from tests.support.package import FULL_WIDTH

    fast.host_boundaries = lambda positions, padding: [0, len(positions)]  # meta tensors have no values
    compile_with(build_with_inductor)
    backbone = empty_backbone(FULL_WIDTH, 4, overlays=overlays)
    with torch.inference_mode():
        backbone(*step([[0] * TUNING_TOKENS], device="meta"), fast.FastCore)  # as the server begins
        with torch.compiler.set_stance("fail_on_recompile"):
            for tokens in (32, 125, 4096, 16384):
                backbone(*step([[0] * tokens], device="meta"), fast.FastCore)
    print(json.dumps(shared_memory))


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1].split("."))), int(sys.argv[2]))
