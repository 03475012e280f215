"""Read a PEFT LoRA adapter, and match every tensor of it to the checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from safetensors.numpy import load

from fev4b_vllm.model.files import damaged, reading
from fev4b_vllm.model.schemas import AdapterConfig

Stored = TypeVar("Stored")

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

# A weight that overflowed when it is scaled would spoil every adapter's answers, since zero times infinity is NaN.
_LARGEST = 1e30
_WRAPPING = re.compile(r"^(base_model\.|model\.|language_model\.)+|\.default(?=\.weight$)")


def under_bare_names(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Such as `layers.0.mlp.up_proj.lora_A.weight`."""
    return {_WRAPPING.sub("", name): each for name, each in stored.items()}


def check_adapter(path: Path, content: bytes, config: AdapterConfig, base_shapes: Mapping[str, list[int]]) -> None:
    """Refuse an adapter that doesn't fit the checkpoint exactly."""
    expected = {}
    for name, shape in base_shapes.items():
        module = name.removeprefix("language_model.").removesuffix(".weight")
        if module.startswith("layers.") and module.rpartition(".")[2] in config.target_modules:
            expected[f"{module}.lora_A.weight"] = (config.r, shape[1])
            expected[f"{module}.lora_B.weight"] = (shape[0], config.r)

    with reading(path, config.remedy):
        stored = load(content)
    tensors = under_bare_names(stored)
    if len(tensors) != len(stored):
        raise damaged(path, "holds a tensor under two names", config.remedy)
    for name, tensor in tensors.items():
        if name not in expected:
            raise damaged(path, f"holds {name}, which matches no adapted layer of the checkpoint", config.remedy)
        if tensor.shape != expected[name] or tensor.dtype != np.float32:
            how = f"holds {name} as {tensor.dtype} {tensor.shape}, not float32 {expected[name]}"
            raise damaged(path, how, config.remedy)
        if not np.abs(tensor).max() < _LARGEST:
            raise damaged(path, f"holds NaN or infinity, or a huge number, in {name}", config.remedy)
    if missing := sorted(expected.keys() - tensors.keys()):
        raise damaged(path, f"lacks {missing[0]}", config.remedy)
