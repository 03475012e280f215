"""Qwen3.5's text backbone as Fev uses it: noncausal, adapted, and with a readout in place of the LM head."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import EncoderOnlyAttention
from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM

from fev4b_vllm.engine.lora import attach_adapter
from fev4b_vllm.engine.pooler import OptionPooler
from fev4b_vllm.model.adapter import read_tensors
from fev4b_vllm.schema import MAX_OPTIONS

_BACKBONE = "language_model."


class Fev4BForDecision(Qwen3_5ForCausalLM):
    is_pooling_model = True
    readout: torch.Tensor

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if vllm_config.scheduler_config.enable_chunked_prefill or vllm_config.cache_config.enable_prefix_caching:
            raise ValueError("Noncausal attention needs whole prompts: no chunked prefill and no prefix caching")
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        del self.lm_head, self.logits_processor
        for layer in self.model.layers:
            if layer.layer_type == "full_attention":
                make_noncausal(layer.self_attn, vllm_config)

        self._files = vllm_config.additional_config["fev4b"]
        readout = torch.empty(MAX_OPTIONS, self.config.hidden_size, dtype=torch.float32)
        self.register_buffer("readout", readout, persistent=False)
        self.pooler = OptionPooler(lambda hidden: hidden.float() @ self.readout.T)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        loaded = self.model.load_weights(
            (name.removeprefix(_BACKBONE), tensor) for name, tensor in weights if name.startswith(_BACKBONE)
        )
        # vLLM's own check passes over linear layers.
        if missing := dict(self.model.named_parameters()).keys() - loaded:
            raise ValueError(f"The checkpoint has no tensor for {min(missing)}")
        self.readout.copy_(load_file(self._files["readout"])["weight"])
        if adapter := self._files["adapter"]:
            tensors = {name: torch.from_numpy(array) for name, array in read_tensors(Path(adapter["path"])).items()}
            attach_adapter(self.model, tensors, adapter["scale"])
        return {name for name, _ in self.named_parameters()}


def make_noncausal(attention: nn.Module, vllm_config: VllmConfig) -> None:
    # With `is_causal=False` alone, Qwen3.5 builds a plain Attention, whose metadata stays causal on CPU.
    name = attention.attn.layer_name
    del vllm_config.compilation_config.static_forward_context[name]
    attention.attn = EncoderOnlyAttention(
        attention.num_heads,
        attention.head_dim,
        attention.scaling,
        num_kv_heads=attention.num_kv_heads,
        cache_config=vllm_config.cache_config,
        prefix=name,
    )
