"""An upper bound on the memory that a step takes besides the weights. A test holds it against meta tensors."""

import torch

from fev4b_vllm.backbone.plain import QUERY_BLOCK, SLAB
from fev4b_vllm.backbone.quantized import INT8_SLAB
from fev4b_vllm.backbone.shape import Shape


def step_bytes(shape: Shape, tokens: int, dtype: torch.dtype, ranks: int, fast: bool, int8: bool) -> int:
    values = shape.delta_value_heads * shape.delta_value_size // ranks
    channels = 2 * shape.delta_key_heads * shape.delta_key_size // ranks + values
    # For every token, in a DeltaNet layer: copies of the residual stream, and the core's inputs and output.
    kept: int = (6 * shape.hidden + channels + 2 * values) * dtype.itemsize
    # Briefly, if nothing is fused: the convolutions' FP32 sums or the delta rule's buffers, or the MLP's products.
    mixing: int = channels * (6 + 2 * dtype.itemsize)
    products: int = shape.mlp // ranks * 4 * (4 if int8 else dtype.itemsize)
    if not fast:
        scores = 3 * shape.query_heads // ranks * QUERY_BLOCK * tokens * 4  # if torch has no fused attention here
        return tokens * kept + max(3 * SLAB * max(mixing, products), scores)
    residuals = 6 * shape.hidden * dtype.itemsize
    slab = min(tokens, INT8_SLAB) if int8 else tokens
    copies_of_the_input = shape.hidden * (20 if int8 else 5)
    in_mlp: int = tokens * residuals + slab * (products + copies_of_the_input)
    return max(tokens * (kept + mixing), in_mlp)
