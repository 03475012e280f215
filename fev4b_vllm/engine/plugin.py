"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes."""

import multiprocessing
import os

ARCHITECTURE = "Fev4BForDecision"


def register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, Qwen3_5ForCausalLMConfig

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, f"fev4b_vllm.engine.fev_model:{ARCHITECTURE}")
    # Hooks go by architecture name. This one keeps the recurrent state in FP32, and selects plain RoPE.
    MODELS_CONFIG_MAP[ARCHITECTURE] = Qwen3_5ForCausalLMConfig

    if "FEV4B_ENGINE_PROCESS" in os.environ and (parent := multiprocessing.parent_process()):
        from fev4b_vllm.engine.host import end_group_after

        end_group_after(parent.join)  # for a `pkill -9` that takes the server and the host at once
