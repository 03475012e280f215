"""An unmerged LoRA adapter on vLLM's fused and sharded linear layers."""

from collections.abc import Mapping

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

# vLLM's layer -> the checkpoint's projections that it stacks, in order
_STACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "o_proj": ("o_proj",),
    "down_proj": ("down_proj",),
}


class AdaptedLinear(nn.Module):
    """base(x) + x A B. The update is added to the output, so no part of it is rounded away in the weights."""

    lora_a: torch.Tensor
    lora_b: torch.Tensor

    def __init__(self, base: LinearBase, lora_a: torch.Tensor, lora_b: torch.Tensor) -> None:
        super().__init__()
        self.base = base
        self.register_buffer("lora_a", lora_a, persistent=False)
        self.register_buffer("lora_b", lora_b, persistent=False)
        # Each rank adds its share of the update to its share of the output, so one all-reduce serves both.
        self.reduce = isinstance(base, RowParallelLinear) and base.reduce_results and base.tp_size > 1
        if self.reduce:
            base.reduce_results = False

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        output, _ = self.base(x)
        output = add_update(output, x, self.lora_a, self.lora_b)
        return tensor_model_parallel_all_reduce(output) if self.reduce else output, None


def add_update(output: torch.Tensor, x: torch.Tensor, lora_a: torch.Tensor, lora_b: torch.Tensor) -> torch.Tensor:
    # BF16 factors with FP32 accumulation: the error is a fraction of the update, below the output's own rounding.
    return output.addmm_(x @ lora_a, lora_b)


def attach_adapter(backbone: nn.Module, tensors: Mapping[str, torch.Tensor], scale: float) -> None:
    unused = dict(tensors)
    for path, layer in list(backbone.named_modules()):
        parent, _, name = path.rpartition(".")
        downs, ups = [], []
        for projection, width in zip(_STACKED.get(name, ()), _local_widths(layer), strict=False):
            prefix = f"{parent}.{projection}"
            if f"{prefix}.lora_A.weight" not in unused:
                ups.append(torch.zeros(width, 0, device="cpu", dtype=torch.float32))
                continue
            down, up = unused.pop(f"{prefix}.lora_A.weight"), unused.pop(f"{prefix}.lora_B.weight") * scale
            if isinstance(layer, RowParallelLinear):
                down = down.chunk(layer.tp_size, dim=1)[layer.tp_rank]
            else:
                shards = up.split(width)  # fewer than the ranks where those replicate a KV head
                up = shards[layer.tp_rank * len(shards) // layer.tp_size]
            downs.append(down)
            ups.append(up)
        if downs:
            device = next(backbone.parameters()).device
            lora_a, lora_b = (
                factor.T.to(device, layer.params_dtype).contiguous()
                for factor in (torch.cat(downs), torch.block_diag(*ups))
            )
            backbone.set_submodule(path, AdaptedLinear(layer, lora_a, lora_b))
    if unused:
        raise ValueError(f"The adapter tensor {min(unused)} matches no layer")


def _local_widths(layer: nn.Module) -> list[int]:
    return getattr(layer, "output_partition_sizes", [])


class AdapterControl:
    """A vLLM worker extension for the self-check."""

    def scale_adapter(self, factor: float) -> None:
        # In place, so that compiled code and CUDA graphs see it. A power of two can be undone exactly.
        with torch.inference_mode():
            for module in self.get_model().modules():  # type: ignore[attr-defined]
                if isinstance(module, AdaptedLinear):
                    module.lora_b.mul_(factor)
