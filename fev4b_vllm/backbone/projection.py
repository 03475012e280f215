"""A linear layer with its LoRA update, unmerged: merging into BF16 weights would round small changes away."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_ALIGNMENT = 64  # columns. A GPU's matrix product works in tiles of this many, and wants rows that start on one.
_WIDENED_ELEMENTS = 1 << 22  # 16 MiB, which stays in a CPU's cache between the copy and the product


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class FoldedProjection(nn.Module):
    """Wx + B(Ax) as [W B][x; Ax]: the update joins the base product's FP32 sum, and the output is written once."""

    def __init__(self, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> None:
        super().__init__()
        packed = _onednn_takes(weight)
        spare = 0 if packed else -len(lora_a) % _ALIGNMENT
        self.lora_a = frozen(pad(lora_a, (0, 0, 0, spare)).to(weight.dtype))
        folded = torch.cat([weight, pad(lora_b, (0, spare)).to(weight.dtype)], dim=1)
        # oneDNN would otherwise rearrange the matrix at each call.
        self.weight = frozen(torch.ops.mkldnn._reorder_linear_weight(folded, None) if packed else folded)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.lora_a):
            x = torch.cat([x, linear(x, self.lora_a)], dim=1)
        return _onednn_linear(x, self.weight) if self.weight.is_mkldnn else linear(x, self.weight)


class WidenedProjection(nn.Module):
    """The same in FP32 arithmetic, with the base weights left in BF16."""

    def __init__(self, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> None:
        super().__init__()
        self.weight, self.lora_a, self.lora_b = frozen(weight), frozen(lora_a), frozen(lora_b)

    def forward(self, x: Tensor) -> Tensor:
        output = widened_linear(x, self.weight)
        return output.addmm_(linear(x, self.lora_a), self.lora_b.T) if len(self.lora_a) else output


def widened_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear(x, weight.float())`, without ever holding all of `weight` in FP32."""
    outputs, inputs = weight.shape
    output = x.new_empty(*x.shape[:-1], outputs)
    rows = _WIDENED_ELEMENTS // inputs // _ALIGNMENT * _ALIGNMENT
    for narrow, columns in zip(weight.split(rows), output.split(rows, dim=-1), strict=True):
        wide = _scratch(x.device)[: narrow.numel()].view(narrow.shape).copy_(narrow)
        # On a CPU, `linear` would take MKL, which has under half of oneDNN's speed on AMD's.
        columns.copy_(_onednn_linear(x, wide) if x.is_cpu else linear(x, wide))
    return output


def _onednn_takes(weight: Tensor) -> bool:
    return bool(weight.is_cpu and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    """Reused, because fresh memory costs a page fault for every 4 KiB."""
    with torch.inference_mode(False):  # vLLM calls from inside that mode and outside it
        return torch.empty(_WIDENED_ELEMENTS, dtype=torch.float32, device=device)
