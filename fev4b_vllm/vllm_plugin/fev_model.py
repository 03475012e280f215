"""Wraps our backbone as a vLLM pooling model. It has no vLLM attention layer, and so no cache."""

import ctypes
import logging
from collections.abc import Iterable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.interfaces_base import attn_type

from fev4b_vllm.backbone.backend import Backend
from fev4b_vllm.backbone.layout import TUNING_TOKENS
from fev4b_vllm.backbone.model import Backbone
from fev4b_vllm.backbone.quantized import Int8Backbone
from fev4b_vllm.backbone.reference import ReferenceBackend
from fev4b_vllm.backbone.tags import ids_of
from fev4b_vllm.backbone.weights import Weights, replaceable_projection, text_tensors, unquantized_projection
from fev4b_vllm.model.adapter import under_bare_names
from fev4b_vllm.vllm_plugin.config import DecisionWorkerConfig
from fev4b_vllm.vllm_plugin.pooler import SlottedPooler
from fev4b_vllm.vllm_plugin.ticks import tick_after_each_layer, ticking_reference_backend, ticking_tensors

logger = logging.getLogger(__name__)

# On Hopper and Blackwell, fla advises a newer Triton than vLLM allows. Its other warnings stay.
logging.getLogger("fla.utils.env").addFilter(lambda record: "consider upgrading Triton" not in record.getMessage())


def backend_type(fused: bool) -> type[Backend]:
    if not fused:
        return ReferenceBackend
    from fev4b_vllm.backbone.fused import FusedBackend  # its libraries are installed for CUDA only

    return FusedBackend


@attn_type("encoder_only")
class Fev4BForDecision(nn.Module):
    is_pooling_model = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        if vllm_config.scheduler_config.enable_chunked_prefill or vllm_config.cache_config.enable_prefix_caching:
            raise ValueError("Noncausal attention needs whole prompts: no chunked prefill and no prefix caching")
        self._vllm_config = vllm_config
        self._config = DecisionWorkerConfig.of(vllm_config)
        self._dtype = vllm_config.model_config.dtype
        self._device = torch.empty(0).device  # vLLM makes this worker's device the default while it builds a model
        self._needs_tuning = fused = self._config.fused_backend
        self._backend_type = backend_type(fused) if fused else ticking_reference_backend(vllm_config)
        self.pooler = SlottedPooler(self.read_out)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        logger.info("Loading the weights")
        adapters = [under_bare_names(load_file(path)) for path in self._config.adapters]  # mapped, not read
        group = get_tp_group()
        share = Weights(
            ticking_tensors(text_tensors(weights), self._vllm_config),
            adapters,
            self._config.lora_scale,
            self._device,
            self._dtype,
            group.rank_in_group,
            group.world_size,
            replaceable_projection if self._config.replaces_adapters else unquantized_projection,
        )
        parts, samples = (self._config.backbone, share, group.all_reduce), self._config.int8_samples
        self.backbone = Int8Backbone(*parts, *samples) if samples else Backbone(*parts)
        tick_after_each_layer(self.backbone, self._vllm_config)
        self._readout = load_file(self._config.readout)["weight"].to(self._device, torch.float32, copy=True)
        ctypes.CDLL(None).malloc_trim(0)  # or the load's temporaries stay resident, in the gaps between the weights

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """vLLM asks every model for this."""
        return self.backbone.embeddings(ids_of(input_ids))

    def forward(self, input_ids: Tensor, positions: Tensor, **_: object) -> Tensor:
        if self._needs_tuning:
            self._tune()
        return self.backbone(input_ids, positions, get_forward_context().is_padding, self._backend_type)

    def read_out(self, hidden: Tensor) -> Tensor:
        return hidden.float() @ self._readout.T

    def _tune(self) -> None:
        """fla tunes each kernel on its first inputs, and keeps that choice on disk for all lengths.

        This can't run in `load_weights`: vLLM changes torch's defaults after that, so all would be compiled twice.
        """
        logger.info("Compiling kernels and capturing CUDA graphs")
        self._needs_tuning = False
        self.backbone.run_alone([0] * TUNING_TOKENS, self._backend_type)
