"""The `text_config` of a Qwen3.5 config.json. A `Literal` field lists all that our backbone computes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RopeParameters:
    rope_theta: float
    partial_rotary_factor: float
    rope_type: Literal["default"] = "default"


@dataclass(frozen=True)
class BackboneConfig:
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    rms_norm_eps: float
    max_position_embeddings: int

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_parameters: RopeParameters

    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    hidden_act: Literal["silu", "swish"] = "silu"  # two names of one function
    output_gate_type: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True
    rope_type: Literal["default"] = "default"  # some configs have it here too

    def splits_into(self, tp_size: int) -> bool:
        """Whether tensor parallelism can give each rank whole heads. Ranks may share a KV head."""
        heads = self.num_attention_heads, self.linear_num_key_heads, self.linear_num_value_heads
        fewer, more = sorted([self.num_key_value_heads, tp_size])
        return all(count % tp_size == 0 for count in (self.intermediate_size, *heads)) and more % fewer == 0
