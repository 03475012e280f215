"""Our backbone without vLLM: from a package, or on meta tensors in any shape."""

import json

import torch
from safetensors.torch import load_file

from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.shape import Shape
from fev4b_vllm.backbone.weights import Weights, text_tensors
from tests.support.package import ALPHA, RANK, TARGETS, tensor_shapes, text_config


def read_package(package):
    """Its shape, and its tensors with the adapter's."""
    shape = Shape.of(json.loads((package / "checkpoint/config.json").read_text())["text_config"])
    tensors = load_file(package / "adapter/adapter_model.safetensors")
    for shard in package.glob("checkpoint/model-*.safetensors"):
        tensors |= text_tensors(load_file(shard).items())
    return shape, tensors


def load_backbone(package, dtype, device="cpu"):
    shape, tensors = read_package(package)
    return Backbone(shape, Weights(tensors, ALPHA / RANK, torch.device(device), dtype))


def meta_backbone(width, layers, dtype=torch.bfloat16, ranks=1):
    config = text_config(width, layers)
    shapes = tensor_shapes(config)
    for name, shape in list(shapes.items()):
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in TARGETS:
            shapes |= {f"{module}.lora_A.weight": [RANK, shape[1]], f"{module}.lora_B.weight": [shape[0], RANK]}
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return Backbone(Shape.of(config), Weights(tensors, 1.0, torch.device("meta"), dtype, ranks=ranks))


def step(prompts, tokens=None, device="cpu"):
    """Ids, positions and the padding mask. The padding holds what could do most harm: it continues the last prompt."""
    ids = [token for prompt in prompts for token in prompt]
    positions = [position for prompt in prompts for position in range(len(prompt))]
    spare = (tokens or len(ids)) - len(ids)
    stale = range(len(prompts[-1]), len(prompts[-1]) + spare)
    columns = (ids + [7] * spare, [*positions, *stale], [False] * len(ids) + [True] * spare)
    return [torch.tensor(column, device=device) for column in columns]
