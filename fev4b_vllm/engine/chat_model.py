"""Any of vLLM's chat architectures on the pooling runner: `chat_model.LlamaForCausalLM` and so on."""

import functools
import importlib

from vllm.config import VllmConfig
from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS, _resolve_module_name

from fev4b_vllm.engine.pooler import OptionPooler


def is_supported(architecture: str) -> bool:
    return architecture in _TEXT_GENERATION_MODELS


@functools.cache
def __getattr__(architecture: str) -> type:
    if not is_supported(architecture):
        raise AttributeError(architecture)
    module, name = _TEXT_GENERATION_MODELS[architecture]
    base = getattr(importlib.import_module(_resolve_module_name(module)), name)

    class ChatModel(base):  # type: ignore[misc, valid-type]
        is_pooling_model = True

        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            # Bare rows of the LM head would miss the bias, scale or soft cap that some architectures apply.
            self.pooler = OptionPooler(self.compute_logits)

    ChatModel.__name__ = ChatModel.__qualname__ = architecture
    return ChatModel
