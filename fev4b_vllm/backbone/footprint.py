"""An upper bound on the memory that a step takes besides the weights. A test holds it against meta tensors."""

import torch

from fev4b_vllm.backbone.plain import QUERY_BLOCK, SLAB
from fev4b_vllm.backbone.shape import Shape


def step_bytes(shape: Shape, tokens: int, dtype: torch.dtype, ranks: int, fast: bool) -> int:
    values = shape.delta_value_heads * shape.delta_value_size // ranks
    channels = 2 * shape.delta_key_heads * shape.delta_key_size // ranks + values
    # For every token, in a DeltaNet layer: copies of the residual stream, and the core's inputs and output.
    kept: int = (6 * shape.hidden + channels + 2 * values) * dtype.itemsize
    # Briefly, if nothing is fused: the convolutions' FP32 sums or the delta rule's buffers, or the MLP's products.
    passing: int = max(channels * (6 + 2 * dtype.itemsize), shape.mlp // ranks * 4 * dtype.itemsize)
    if fast:
        return tokens * (kept + passing)
    scores = 3 * shape.query_heads // ranks * QUERY_BLOCK * tokens * 4  # if torch has no fused attention for the device
    return tokens * kept + max(3 * SLAB * passing, scores)
