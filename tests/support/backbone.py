"""Our backbone without vLLM: from a package, or without values in any shape."""

import json

import torch
from safetensors.torch import load_file

from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.shape import Shape
from fev4b_vllm.backbone.weights import Weights, text_tensors
from tests.support.package import ALPHA, RANK, TARGETS, tensor_shapes, text_config


def read_package(package, overlays=()):
    """Its shape, its tensors, and those of each adapter."""
    shape = Shape.of(json.loads((package / "checkpoint/config.json").read_text())["text_config"])
    tensors = {}
    for shard in package.glob("checkpoint/model-*.safetensors"):
        tensors |= text_tensors(load_file(shard).items())
    return shape, tensors, [load_file(each / "adapter_model.safetensors") for each in (package / "adapter", *overlays)]


def load_backbone(package, dtype, device="cpu", overlays=()):
    shape, tensors, adapters = read_package(package, overlays)
    return Backbone(shape, Weights(tensors, adapters, ALPHA / RANK, torch.device(device), dtype))


def empty_backbone(width, layers, dtype=torch.bfloat16, ranks=1, overlays=0, device="meta"):
    config = text_config(width, layers)
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device) for name, shape in tensor_shapes(config).items()
    }
    adapter = {}
    for name, tensor in tensors.items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in TARGETS:
            adapter[f"{module}.lora_A.weight"] = tensor.new_empty(RANK, tensor.shape[1])
            adapter[f"{module}.lora_B.weight"] = tensor.new_empty(tensor.shape[0], RANK)
    weights = Weights(tensors, [adapter] * (1 + overlays), 1.0, torch.device(device), dtype, ranks=ranks)
    return Backbone(Shape.of(config), weights)


def step(prompts, tokens=None, device="cpu"):
    """Ids, positions and the padding mask. The padding holds what could do most harm: it continues the last prompt."""
    ids = [token for prompt in prompts for token in prompt]
    positions = [position for prompt in prompts for position in range(len(prompt))]
    spare = (tokens or len(ids)) - len(ids)
    stale = range(len(prompts[-1]), len(prompts[-1]) + spare)
    columns = (ids + [7] * spare, [*positions, *stale], [False] * len(ids) + [True] * spare)
    return [torch.tensor(column, device=device) for column in columns]
