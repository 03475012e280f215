"""The dimensions of a Qwen3.5 text backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Shape:
    layer_types: tuple[str, ...]
    vocabulary: int
    hidden: int
    mlp: int
    norm_eps: float
    max_positions: int

    query_heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    rotary_base: float

    delta_key_heads: int
    delta_value_heads: int
    delta_key_size: int
    delta_value_size: int
    conv_taps: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From `text_config` in config.json."""
        rope = config["rope_parameters"]
        return cls(
            layer_types=tuple(config["layer_types"]),
            vocabulary=config["vocab_size"],
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            norm_eps=config["rms_norm_eps"],
            max_positions=config["max_position_embeddings"],
            query_heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_size=config["head_dim"],
            rotary_size=int(config["head_dim"] * rope["partial_rotary_factor"]),
            rotary_base=rope["rope_theta"],
            delta_key_heads=config["linear_num_key_heads"],
            delta_value_heads=config["linear_num_value_heads"],
            delta_key_size=config["linear_key_head_dim"],
            delta_value_size=config["linear_value_head_dim"],
            conv_taps=config["linear_conv_kernel_dim"],
        )

    def splits_into(self, ranks: int) -> bool:
        """Whether tensor parallelism can give each rank whole heads. Ranks may share a KV head."""
        divided = (self.mlp, self.query_heads, self.delta_key_heads, self.delta_value_heads)
        return (
            all(count % ranks == 0 for count in divided) and max(self.kv_heads, ranks) % min(self.kv_heads, ranks) == 0
        )
