"""Marks progress after each layer, so that a slow step isn't taken for a stalled one."""

from torch import nn
from vllm.config import VllmConfig

from fev4b_vllm.progress import mark_progress


def mark_each_layer(model: nn.Module, vllm_config: VllmConfig) -> None:
    """Not for a model that is compiled whole. A CUDA graph skips the hooks, but its steps are short."""
    replica = vllm_config.parallel_config.data_parallel_index
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            for layer in module:
                layer.register_forward_hook(lambda *_: mark_progress(replica))
