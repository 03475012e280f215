"""The engine process, with vLLM's official CUDA wheel on a stand-in card. Its spawned workers import this too.

vLLM's configuration, scheduler, GPU worker, model runner and graph wrapper are the real ones. Tensors stay on the CPU.
CARD is JSON: `capability`, `gib`, `kernels` (interpreted or quick), and optionally `fault`, `v2`, `fp32` and
`overlaps`.
"""

import json
import multiprocessing
import os
import threading
import time

import torch

from fev4b_vllm.backbone.layout import BUCKETS
from fev4b_vllm.engine.child import host
from fev4b_vllm.engine.progress import tick
from tests.support.card import kernels
from tests.support.card.device import long_imports, show_torch_a_card
from tests.support.card.graphs import Graph
from tests.support.card.platform import show_vllm_a_card
from tests.support.mixing_host import mixing_engine

CARD = json.loads(os.environ["CARD"])
CAPABILITY, BYTES = tuple(CARD["capability"]), int(CARD["gib"] * 2**30)


def tell_of_each_graph():
    replay, capture_end = Graph.replay, Graph.capture_end

    def captured(graph):
        os.write(1, b"captured a graph\n")
        capture_end(graph)

    def telling(graph):
        os.write(1, f"replayed {len(graph.launches[-1][-1])} tokens in one graph\n".encode())
        replay(graph)

    Graph.replay, Graph.capture_end = telling, captured


def tell_of_overlapping_steps():
    """Here a copy to the host only aliases its tensor. So it is as if the card made each one at the last moment."""
    from vllm.v1.worker.gpu_model_runner import AsyncGPUPoolingModelRunnerOutput as Output

    launch, collect, uncollected = Output.__init__, Output.get_output, set()

    def launched(output, *args, **kwargs):
        if uncollected:
            os.write(1, b"ran a step before the last one's logits were read\n")
        uncollected.add(output)
        launch(output, *args, **kwargs)

    def collected(output):
        uncollected.remove(output)
        return collect(output)

    Output.__init__, Output.get_output = launched, collected


def put_in(fault):
    from fev4b_vllm.backbone import layout

    if fault == "stale padding":
        layout.sequence_starts = lambda positions, padding: (positions == 0) & ~padding
    elif fault == "hang":  # as a kernel that never ends would
        in_the_parity_check(ticking_until_it_hangs())
    elif fault == "crash":  # as an illegal memory access does, it ends the process
        in_the_parity_check(lambda: os._exit(1))


def in_the_parity_check(fault):
    """Only its first step has 200 tokens."""
    from fev4b_vllm.backbone.fused import FusedBackend

    attend = FusedBackend.attention
    FusedBackend.attention = lambda self, query, *rest, **k: (
        fault() if len(query) == 200 else attend(self, query, *rest, **k)
    )


def ticking_until_it_hangs():
    """vLLM's own start sends no ticks. With these, a short --fast-path-timeout can run out only in the hang."""
    hung = threading.Event()

    def keep_ticking():
        while not hung.wait(0.2):
            tick(0)

    def hang():
        os.write(1, b"a kernel hangs\n")
        hung.set()
        time.sleep(3600)

    threading.Thread(target=keep_ticking, daemon=True).start()
    return hang


def keep_the_graphs_in_fp32():
    """The product leaves FP32 to the reference backend. This runs its BF16 code in FP32, where a small error shows."""
    from fev4b_vllm.backbone import weights
    from fev4b_vllm.engine.child.families import DecisionFamily

    set_up = DecisionFamily.__init__

    def with_the_fused_backend(family, *arguments):
        set_up(family, *arguments)
        family.fused_backend, family.eager, family.execution = True, False, "fused backend in CUDA graphs"

    DecisionFamily.__init__ = with_the_fused_backend
    weights.UpcastProjection = lambda base, adapters: weights.ConcatLoraProjection(base.float(), adapters)
    kernels.ATTENTION_DTYPE = torch.float32


@long_imports()
def set_up_vllm():
    kernels.as_on_a_gpu(CAPABILITY)
    if CARD["kernels"] == "quick":
        kernels.quick_delta_rule()
    show_vllm_a_card(CAPABILITY, BYTES, CARD.get("v2", False))
    tell_of_each_graph()
    if CARD.get("overlaps"):
        tell_of_overlapping_steps()
    put_in(CARD.get("fault"))
    if CARD.get("fp32"):
        keep_the_graphs_in_fp32()
    BUCKETS[:] = [32, 96, 160, 256]
    if CARD.get("v2"):
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"


show_torch_a_card(CAPABILITY, BYTES)
if not multiprocessing.current_process().name.startswith("SpawnProcess"):  # that one only asks torch for the cards
    set_up_vllm()

if __name__ == "__main__":
    host.main(mixing_engine if "MIX" in os.environ else host.vllm_engine)
