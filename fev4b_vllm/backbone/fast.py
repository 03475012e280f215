"""The fast core: library kernels on CUDA, in BF16. This is all of the forward pass that a CPU doesn't run.

Up to the largest bucket, nothing here waits for the device, and every shape and grid depends on the token count alone.
So one CUDA graph serves every step of a bucket, whatever prompts it holds.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
from fla.ops.utils.index import prepare_chunk_indices_static
from torch import Tensor

from fev4b_vllm.backbone.core import Result
from fev4b_vllm.backbone.layout import BUCKETS, device_boundaries, host_boundaries

_CHUNK = 64


class FastCore:
    def __init__(self, positions: Tensor, padding: Tensor) -> None:
        self.positions = positions.masked_fill(padding, 0)
        if len(positions) <= BUCKETS[-1]:
            self._boundaries = device_boundaries(positions, padding)
            self._longest = max(len(positions), 2)  # at 1, FlashAttention would expect a token in every slot
        else:  # no graph holds it, so wait once, and spare attention a grid of mostly empty blocks
            ends = host_boundaries(positions, padding)
            self._boundaries = torch.tensor(ends, dtype=torch.int32, device=positions.device)
            self._longest = max(end - start for start, end in itertools.pairwise(ends))
        # fla's public function would build these tables again in each layer, with 15 more launches.
        most_chunks = math.ceil(len(positions) / _CHUNK) + len(self._boundaries) - 2
        self._chunks, self._chunk_offsets = prepare_chunk_indices_static(self._boundaries, _CHUNK, most_chunks)

    def tokenwise(self, function: Callable[..., Result], *inputs: Any, looks_back: int = 0) -> Result:
        for each in inputs:
            if each is not None:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        method: Any = function
        return cast(Result, _compiled(method.__func__)(method.__self__, *inputs))

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        _, output, *_ = chunk_gated_delta_rule_fwd(
            *(each.contiguous()[None] for each in (query, key, value, log_decay, beta)),
            scale=query.shape[-1] ** -0.5,
            initial_state=None,
            output_final_state=False,
            cu_seqlens=self._boundaries,
            chunk_indices=self._chunks,
            chunk_offsets=self._chunk_offsets,
            chunk_size=_CHUNK,
            use_graph=True,
        )
        return output[0]

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The FlashAttention behind torch's `varlen_attn`, whose own signature changes between releases.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=self._boundaries,
            cum_seq_k=self._boundaries,
            max_q=self._longest,
            max_k=self._longest,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
        )
        return output


@functools.cache
def _compiled(method: Callable[..., Any]) -> Any:
    """Fuses norms, gates and rotations. The layer is an argument, so that all layers share one compilation."""
    return torch.compile(method, fullgraph=True, dynamic=False)
