"""Our backbone without vLLM: from a package, or without values in any shape."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from fev4b_vllm.backbone import projection
from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.backbone.layout import SHORTEST_QUESTION
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.quantized import Int8Backbone
from fev4b_vllm.backbone.tags import tagged
from fev4b_vllm.backbone.weights import Weights, text_tensors
from tests.support.package import ALPHA, RANK, TARGETS, tensor_shapes, text_config

CALIBRATION = list(range(100, 200))
_DTYPES = torch.int32, torch.int64, torch.bool

backbone_config = TypeAdapter(BackboneConfig).validate_python


def read_package(package, overlays=()):
    """Its shape, its tensors, and those of each adapter."""
    shape = backbone_config(json.loads((package / "checkpoint/config.json").read_text())["text_config"])
    tensors = {}
    for shard in package.glob("checkpoint/model-*.safetensors"):
        tensors |= text_tensors(load_file(shard).items())
    return shape, tensors, [load_file(each / "adapter_model.safetensors") for each in (package / "adapter", *overlays)]


def load_backbone(package, dtype, device="cpu", overlays=(), int8=False, **options):
    shape, tensors, adapters = read_package(package, overlays)
    weights = Weights(tensors, adapters, ALPHA / RANK, torch.device(device), dtype, **options)
    return Int8Backbone(shape, weights, calibration=[CALIBRATION]) if int8 else Backbone(shape, weights)


def on_each_tp_rank(package, tp_size, work):
    """Threads stand for the ranks of tensor parallelism. `work` gets the arguments of a backbone in FP32."""
    shape, tensors, adapters = read_package(package)
    shares, meeting = [None] * tp_size, threading.Barrier(tp_size, timeout=60)

    def run(tp_rank):
        def all_reduce(share):
            shares[tp_rank] = share
            meeting.wait()
            total = sum(shares)
            meeting.wait()
            return total

        weights = Weights(tensors, adapters, ALPHA / RANK, torch.device("cpu"), torch.float32, tp_rank, tp_size)
        return work(shape, weights, all_reduce)

    unshared = projection._scratch.__wrapped__  # real ranks are processes
    with mock.patch.object(projection, "_scratch", unshared), ThreadPoolExecutor(tp_size) as threads:
        return list(threads.map(run, range(tp_size)))


def empty_backbone(width, layers, dtype=torch.bfloat16, tp_size=1, overlays=0, device="meta", int8=False):
    config = text_config(width, layers)
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device) for name, shape in tensor_shapes(config).items()
    }
    adapter = {}
    for name, tensor in tensors.items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in TARGETS:
            adapter[f"{module}.lora_A.weight"] = tensor.new_empty(RANK, tensor.shape[1])
            adapter[f"{module}.lora_B.weight"] = tensor.new_empty(tensor.shape[0], RANK)
    weights = Weights(tensors, [adapter] * (1 + overlays), 1.0, torch.device(device), dtype, tp_size=tp_size)
    shape = backbone_config(config)
    return Int8Backbone(shape, weights, calibration=[CALIBRATION]) if int8 else Backbone(shape, weights)


def all_read(token_ids, adapter=0):
    return tagged(token_ids, adapter, range(len(token_ids)))


def some_read(token_ids, adapter=0):
    """As many as the fused backend has room for."""
    return tagged(token_ids, adapter, range(len(token_ids) - 1, SHORTEST_QUESTION - 2, -SHORTEST_QUESTION))


def step(prompts, tokens=None, device="cpu"):
    """Ids, positions and the padding mask. The padding holds what could do most harm: it continues the last prompt."""
    ids = [token for prompt in prompts for token in prompt]
    positions = [position for prompt in prompts for position in range(len(prompt))]
    spare = (tokens or len(ids)) - len(ids)
    stale = range(len(prompts[-1]), len(prompts[-1]) + spare)
    columns = (ids + all_read([7] * spare), [*positions, *stale], [False] * len(ids) + [True] * spare)
    with torch.inference_mode(False):  # as vLLM's are
        return [
            torch.tensor(column, dtype=dtype, device=device) for column, dtype in zip(columns, _DTYPES, strict=True)
        ]
