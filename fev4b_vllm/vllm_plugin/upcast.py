"""FP32 arithmetic on BF16 weights in vLLM's own linear layers: the same answers from half the memory."""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from fev4b_vllm.backbone.projection import upcast_linear

# These hold nearly all of a model's weights. Others, such as routers, may use their weight without `apply`.
_LARGE_LAYERS = (QKVParallelLinear, MergedColumnParallelLinear, RowParallelLinear)


class _UpcastLinearMethod(UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """vLLM would repack the weight for its own product."""

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = upcast_linear(x, layer.weight)
        return output if bias is None else output.add_(bias)


def keep_matrices_in_bf16(model: nn.Module) -> None:
    """Call it before the weights are loaded."""
    for layer in model.modules():
        is_large = type(layer) in _LARGE_LAYERS and type(layer.quant_method) is UnquantizedLinearMethod
        # Mamba2's convolution is of these types too, but is read through a view of its first weight.
        if is_large and layer.weight.ndim == 2:
            layer.weight.data = torch.empty_like(layer.weight, dtype=torch.bfloat16)
            layer.quant_method = _UpcastLinearMethod()
