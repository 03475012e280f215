"""The dimensions of a Qwen3.5 text backbone."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class BackboneConfig:
    layer_types: tuple[str, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    rms_norm_eps: float
    max_position_embeddings: int

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float

    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From `text_config` in config.json."""
        rope = config["rope_parameters"]
        values = {
            **config,
            "layer_types": tuple(config["layer_types"]),
            "rotary_dim": int(config["head_dim"] * rope["partial_rotary_factor"]),
            "rope_theta": rope["rope_theta"],
        }
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def splits_into(self, tp_size: int) -> bool:
        """Whether tensor parallelism can give each rank whole heads. Ranks may share a KV head."""
        heads = self.num_attention_heads, self.linear_num_key_heads, self.linear_num_value_heads
        fewer, more = sorted([self.num_key_value_heads, tp_size])
        return all(count % tp_size == 0 for count in (self.intermediate_size, *heads)) and more % fewer == 0
