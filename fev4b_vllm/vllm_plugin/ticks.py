"""Sends progress ticks within a step or a load, so that a slow one isn't taken for a stalled one."""

from torch import Tensor, nn
from vllm.config import VllmConfig

from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.engine.progress import tick


def tick_after_each_layer(model: nn.Module, vllm_config: VllmConfig) -> None:
    """Not for a model that is compiled whole. A CUDA graph skips the hooks, but its steps are short."""
    replica = vllm_config.parallel_config.data_parallel_index
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            for layer in module:
                layer.register_forward_hook(lambda *_: tick(replica))


def ticking_reference_backend(vllm_config: VllmConfig) -> type[ReferenceBackend]:
    """Attention grows with the square of a prompt's length, so one tick a layer would be too rare."""
    replica = vllm_config.parallel_config.data_parallel_index

    class TickingBackend(ReferenceBackend):
        def attend_block(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            tick(replica)
            return super().attend_block(queries, keys, values)

    return TickingBackend


def ticking_tensors(tensors: dict[str, Tensor], vllm_config: VllmConfig) -> dict[str, Tensor]:
    """Ticks for each tensor that is taken, since that is when its memory-mapped file is read from disk."""
    replica = vllm_config.parallel_config.data_parallel_index

    class TickingTensors(dict[str, Tensor]):
        def __getitem__(self, name: str) -> Tensor:
            tick(replica)
            return super().__getitem__(name)

    return TickingTensors(tensors)
