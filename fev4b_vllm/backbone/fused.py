"""The fused backend: library kernels on CUDA, in BF16. A CPU runs all other parts of the forward pass.

Up to the largest bucket, nothing here waits for the device, and every shape and grid depends on the token count alone.
So one CUDA graph serves every step of a bucket, whatever prompts it holds.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
from fla.ops.common.chunk_o import chunk_fwd_o
from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
from fla.ops.utils.index import prepare_chunk_indices_static
from torch import Tensor

from fev4b_vllm.backbone.backend import Backend, Result
from fev4b_vllm.backbone.layout import BUCKETS, device_cu_seqlens, host_cu_seqlens, most_reads, read_layout

CHUNK = 64
_WINDOW = 128  # CHUNK would suffice, but Inductor fuses a sum of the head size into the kernel that normalises heads


class FusedBackend(Backend):
    gates_look_back = CHUNK - 1

    def __init__(self, tagged_ids: Tensor, positions: Tensor, padding: Tensor, token_chunk: float = math.inf) -> None:
        self.token_chunk = token_chunk
        self.positions, self._cu_seqlens = self.call(_sequences, positions, padding)
        self._longest = max(len(positions), 2)  # at 1, FlashAttention would expect a token in every slot
        if len(positions) > BUCKETS[-1]:  # this step runs without a graph, so sync once and drop the empty sequences
            # One empty sequence stays, since Dynamo would compile `_tables` again for a single sequence.
            ends = [*host_cu_seqlens(positions, padding), len(positions)]
            self._cu_seqlens = torch.tensor(ends, dtype=torch.int32, device=positions.device)
            self._longest = max(end - start for start, end in itertools.pairwise(ends))
        tables = self.call(_tables, tagged_ids, padding, self._cu_seqlens)
        self._chunks, self._chunk_offsets, self.read_tokens, self.read_slots, self._read_cu_seqlens = tables

    def call(self, function: Callable[..., Result], *inputs: Any) -> Result:
        for each in inputs:
            if isinstance(each, Tensor):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        if inspect.ismethod(function):
            return cast(Result, _compiled(function.__func__)(function.__self__, *inputs))
        return cast(Result, _compiled(function)(*inputs))

    @staticmethod
    def gates(log_decay: Tensor, beta: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """fla's kernels take the decay since each chunk began, to base 2. Summing here saves two launches."""
        back = torch.arange(_WINDOW, device=positions.device)
        earlier = (torch.arange(len(positions), device=positions.device)[:, None] - back).clamp(min=0)
        in_chunk = back <= positions[:, None, None] % CHUNK
        elapsed = torch.where(in_chunk, log_decay[earlier].mT, 0).sum(2) / math.log(2)
        # The condition always holds. Reading `positions` makes Inductor compute beta in the same kernel as the rest.
        return elapsed, torch.where(positions[:, None] >= 0, beta, 0)

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        inputs = (each.contiguous()[None] for each in (query, key, value, log_decay, beta))
        return fla_delta_rule(*inputs, self._cu_seqlens, self._chunks, self._chunk_offsets)[0]

    def attention(self, query: Tensor, key: Tensor, value: Tensor, at_reads: bool = False) -> Tensor:
        # The FlashAttention behind torch's `varlen_attn`, whose own signature changes between releases.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=self._read_cu_seqlens if at_reads else self._cu_seqlens,
            cum_seq_k=self._cu_seqlens,
            max_q=len(query) if at_reads else self._longest,
            max_k=self._longest,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
        )
        return output


def fla_delta_rule(*inputs: Tensor) -> Tensor:
    """The stages of fla's `chunk_gated_delta_rule_fwd` that follow its sum of the decay, under its own names."""
    q, k, v, g, beta, cu_seqlens, chunks, chunk_offsets = inputs
    shared = {"k": k, "g": g, "cu_seqlens": cu_seqlens, "chunk_indices": chunks, "chunk_size": CHUNK}
    w, u, _ = chunk_gated_delta_rule_fwd_intra(v=v, beta=beta, use_graph=True, **shared)
    h, v_new, _ = chunk_gated_delta_rule_fwd_h(w=w, u=u, chunk_offsets=chunk_offsets, **shared)
    del w, u  # so that the output can take their memory
    return chunk_fwd_o(q=q, v=v_new, h=h, scale=q.shape[-1] ** -0.5, use_graph=True, **shared)


def _sequences(positions: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers the padding's positions from 0, like a prompt's, so that its activations stay finite."""
    return torch.where(padding, padding.cumsum(0) - 1, positions), device_cu_seqlens(positions, padding)


def _tables(tagged_ids: Tensor, padding: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, ...]:
    """fla's chunk indices and offsets, which it would build again in each layer, and the layout of the reads."""
    tokens = len(tagged_ids)
    most_chunks = (tokens + CHUNK - 1) // CHUNK + len(cu_seqlens) - 2
    chunks = prepare_chunk_indices_static(cu_seqlens, CHUNK, most_chunks)
    return *chunks, *read_layout(tagged_ids, padding, cu_seqlens, most_reads(tokens))


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    """Fuses norms, gates and rotations. The layer is an argument, so that all layers share one compilation."""
    return torch.compile(function, fullgraph=True, dynamic=False)
