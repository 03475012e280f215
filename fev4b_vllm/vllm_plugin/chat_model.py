"""Any of vLLM's chat architectures on the pooling runner: `chat_model.LlamaForCausalLM` and so on."""

import functools
import importlib
import logging
from collections.abc import Iterable

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS, _resolve_module_name

from fev4b_vllm.vllm_plugin.config import ChatWorkerConfig
from fev4b_vllm.vllm_plugin.pooler import OptionPooler
from fev4b_vllm.vllm_plugin.ticks import tick_after_each_layer
from fev4b_vllm.vllm_plugin.unloaded import mark, unloaded
from fev4b_vllm.vllm_plugin.upcast import keep_matrices_in_bf16

logger = logging.getLogger(__name__)


@functools.cache
def __getattr__(architecture: str) -> type:
    if architecture not in _TEXT_GENERATION_MODELS:
        raise AttributeError(architecture)
    module, name = _TEXT_GENERATION_MODELS[architecture]
    base = getattr(importlib.import_module(_resolve_module_name(module)), name)

    class ChatModel(base):  # type: ignore[misc, valid-type]
        is_pooling_model = True

        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            # Bare rows of the LM head would miss the bias, scale or soft cap that some architectures apply.
            self.pooler = OptionPooler(self.compute_logits)
            if ChatWorkerConfig.of(vllm_config).upcast:
                keep_matrices_in_bf16(self)
            if vllm_config.model_config.enforce_eager:
                tick_after_each_layer(self, vllm_config)

        def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
            logger.info("Loading the weights")
            marked = mark(self)
            # The engine process fetches this list. An exception raised here would lose its message on the way.
            self.unloaded = unloaded(self, marked, super().load_weights(weights))

    ChatModel.__name__ = ChatModel.__qualname__ = architecture
    return ChatModel
