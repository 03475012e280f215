"""An upper bound on the memory that a step takes besides the weights. A test compares it with the measured peak."""

import torch

from fev4b_vllm.backbone.config import BackboneConfig
from fev4b_vllm.backbone.quantized import INT8_TOKEN_CHUNK
from fev4b_vllm.backbone.reference import QUERY_BLOCK, TOKEN_CHUNK


def step_bytes(config: BackboneConfig, tokens: int, dtype: torch.dtype, tp_size: int, fused: bool, int8: bool) -> int:
    values = config.linear_num_value_heads * config.linear_value_head_dim // tp_size
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim // tp_size + values
    # For every token, in a DeltaNet layer: copies of the residual stream, and the backend's inputs and output.
    kept: int = (6 * config.hidden_size + channels + 2 * values) * dtype.itemsize
    # Temporaries, without fusion: the convolutions' FP32 sums or the delta rule's buffers, or the MLP's products.
    mixing: int = channels * (6 + 2 * dtype.itemsize)
    products: int = config.intermediate_size // tp_size * 4 * (4 if int8 else dtype.itemsize)
    if not fused:
        scores = 3 * config.num_attention_heads // tp_size * QUERY_BLOCK * tokens * 4  # in SDPA's math backend
        return tokens * kept + max(3 * TOKEN_CHUNK * max(mixing, products), scores)
    residuals = 6 * config.hidden_size * dtype.itemsize
    token_chunk = min(tokens, INT8_TOKEN_CHUNK) if int8 else tokens
    copies_of_the_input = config.hidden_size * (20 if int8 else 5)
    in_mlp: int = tokens * residuals + token_chunk * (products + copies_of_the_input)
    return max(tokens * (kept + mixing), in_mlp)
