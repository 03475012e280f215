"""The dimensions of a Qwen3.5 text backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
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
        return cls(
            layer_types=tuple(config["layer_types"]),
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            rms_norm_eps=config["rms_norm_eps"],
            max_position_embeddings=config["max_position_embeddings"],
            num_attention_heads=config["num_attention_heads"],
            num_key_value_heads=config["num_key_value_heads"],
            head_dim=config["head_dim"],
            rotary_dim=int(config["head_dim"] * rope["partial_rotary_factor"]),
            rope_theta=rope["rope_theta"],
            linear_num_key_heads=config["linear_num_key_heads"],
            linear_num_value_heads=config["linear_num_value_heads"],
            linear_key_head_dim=config["linear_key_head_dim"],
            linear_value_head_dim=config["linear_value_head_dim"],
            linear_conv_kernel_dim=config["linear_conv_kernel_dim"],
        )

    def splits_into(self, tp_size: int) -> bool:
        """Whether tensor parallelism can give each rank whole heads. Ranks may share a KV head."""
        divided = (
            self.intermediate_size,
            self.num_attention_heads,
            self.linear_num_key_heads,
            self.linear_num_value_heads,
        )
        return (
            all(count % tp_size == 0 for count in divided)
            and max(self.num_key_value_heads, tp_size) % min(self.num_key_value_heads, tp_size) == 0
        )
