"""Finds the parameters of one of vLLM's own models that its checkpoint left unfilled.

vLLM's own check skips linear layers and embeddings, and counts a fused layer as loaded once any part of it is.
"""

import math

import torch
from torch import nn

_MARKABLE = (torch.float32, torch.bfloat16, torch.float16)


def mark(model: nn.Module) -> set[str]:
    """Fills the matrices and biases that vLLM doesn't check with NaN, and returns their names."""
    marked = set()
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        unchecked = hasattr(owner, "quant_method") and name.endswith(("weight", "bias"))
        if unchecked and parameter.dtype in _MARKABLE and not parameter.is_meta:
            # No tensor fills the padding, and kernels rely on its zeros. An expert's first element is never padding.
            part = parameter.data.view(len(parameter), -1)[:, 0] if _has_padded_experts(owner) else parameter.data
            part.fill_(math.nan)
            marked.add(name)
    return marked


def _has_padded_experts(layer: nn.Module) -> bool:
    return (moe := getattr(layer, "moe_config", None)) is not None and (
        moe.hidden_dim != moe.hidden_dim_unpadded
        or moe.intermediate_size_per_partition != moe.intermediate_size_per_partition_unpadded
    )


def unloaded(model: nn.Module, marked: set[str], reported: set[str] | None) -> list[str]:
    """`reported` holds the names that the model's `load_weights` returned, if it returned any."""

    def is_missing(name: str, parameter: nn.Parameter) -> bool:
        if name in marked:
            return bool(parameter.isnan().any())
        # Quantization adds scales and the like that no checkpoint holds.
        is_quantizers = hasattr(model.get_submodule(name.rpartition(".")[0]), "quant_method")
        expected = name.endswith("weight") or not is_quantizers
        return expected and reported is not None and name not in reported

    return [name for name, parameter in model.named_parameters() if is_missing(name, parameter)]
