"""Read a PEFT LoRA adapter, and match every tensor of it to the checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from safetensors.numpy import load_file

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.files import json_file, reading

Stored = TypeVar("Stored")

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
# PEFT options that change the arithmetic, and that the engine doesn't implement.
_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "lora_bias", "alora_invocation_tokens")
_WRAPPING = re.compile(r"^(base_model\.|model\.|language_model\.)+|\.default(?=\.weight$)")


def under_bare_names(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Such as `layers.0.mlp.up_proj.lora_A.weight`."""
    return {_WRAPPING.sub("", name): each for name, each in stored.items()}


def check_adapter(folder: Path, base_shapes: Mapping[str, list[int]]) -> float:
    """Refuse an adapter that doesn't fit the checkpoint exactly. Returns its scale."""
    with json_file(folder / CONFIG) as config:
        rank, targets = config["r"], set(config["target_modules"])
        scale = float(config["lora_alpha"] / rank)
        if unsupported := [*filter(config.get, _VARIANTS), *sorted(targets - _TARGETS)]:
            raise _unusable(folder / CONFIG, f"uses {unsupported[0]}, which isn't supported")

    expected = {}
    for name, shape in base_shapes.items():
        module = name.removeprefix("language_model.").removesuffix(".weight")
        if module.startswith("layers.") and module.rpartition(".")[2] in targets:
            expected[f"{module}.lora_A.weight"] = (rank, shape[1])
            expected[f"{module}.lora_B.weight"] = (shape[0], rank)

    path = folder / WEIGHTS
    with reading(path):
        stored = load_file(path)
    tensors = under_bare_names(stored)
    if len(tensors) != len(stored):
        raise _unusable(path, "holds a tensor under two names")
    for name, tensor in tensors.items():
        if name not in expected:
            raise _unusable(path, f"holds {name}, which matches no adapted layer of the checkpoint")
        if tensor.shape != expected[name] or tensor.dtype != np.float32:
            raise _unusable(path, f"holds {name} as {tensor.dtype} {tensor.shape}, not float32 {expected[name]}")
        if not np.isfinite(tensor).all():
            raise _unusable(path, f"holds NaN or infinity in {name}")
    if missing := sorted(expected.keys() - tensors.keys()):
        raise _unusable(path, f"lacks {missing[0]}")
    return scale


def _unusable(path: Path, why: str) -> StartupError:
    return StartupError(f"{path} {why}. Use an adapter that was trained for this checkpoint with Fev's own tools.")
