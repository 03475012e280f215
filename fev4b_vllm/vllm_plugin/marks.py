"""Marks progress within a step or a load, so that a slow one isn't taken for a stalled one."""

from torch import Tensor, nn
from vllm.config import VllmConfig

from fev4b_vllm.backbone.plain import PlainCore
from fev4b_vllm.engine.progress import mark_progress


def mark_each_layer(model: nn.Module, vllm_config: VllmConfig) -> None:
    """Not for a model that is compiled whole. A CUDA graph skips the hooks, but its steps are short."""
    replica = vllm_config.parallel_config.data_parallel_index
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            for layer in module:
                layer.register_forward_hook(lambda *_: mark_progress(replica))


def marking_plain_core(vllm_config: VllmConfig) -> type[PlainCore]:
    """Attention grows with the square of a prompt's length, so a mark for its whole layer is too few."""
    replica = vllm_config.parallel_config.data_parallel_index

    class MarkingCore(PlainCore):
        def attend_block(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            mark_progress(replica)
            return super().attend_block(queries, keys, values)

    return MarkingCore


def marking_tensors(tensors: dict[str, Tensor], vllm_config: VllmConfig) -> dict[str, Tensor]:
    """The files are only mapped, so the disk is read as each tensor is taken."""
    replica = vllm_config.parallel_config.data_parallel_index

    class MarkingTensors(dict[str, Tensor]):
        def __getitem__(self, name: str) -> Tensor:
            mark_progress(replica)
            return super().__getitem__(name)

    return MarkingTensors(tensors)
