"""The reference backend: torch alone, on any device, a piece at a time. It serves CPUs and parity checks."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from fev4b_vllm.backbone.backend import Backend, Result
from fev4b_vllm.backbone.layout import host_cu_seqlens, read_layout
from fev4b_vllm.backbone.tags import is_read

# In tokens. They bound the memory that temporaries take, whatever the step's length.
TOKEN_CHUNK = 512
QUERY_BLOCK = 256
_CPU_CHUNK, _GPU_CHUNK = 16, 64  # of the delta rule. Short chunks need less arithmetic, long ones fewer launches
_CHUNKS_AT_ONCE = 8

# cuDNN is left out, because it builds a kernel for each new length.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ReferenceBackend(Backend):
    def __init__(self, tagged_ids: Tensor, positions: Tensor, padding: Tensor, token_chunk: float = math.inf) -> None:
        self.positions, self.token_chunk = positions, min(token_chunk, TOKEN_CHUNK)
        slots = max(1, int(is_read(tagged_ids).sum()))
        cu_seqlens = positions.new_tensor(host_cu_seqlens(positions, padding))
        self.read_tokens, self.read_slots, read_cu_seqlens = read_layout(tagged_ids, padding, cu_seqlens, slots)
        self._sequences, self._read_sequences = _between(cu_seqlens), _between(read_cu_seqlens)

    def call(self, function: Callable[..., Result], *inputs: Any) -> Result:
        return function(*inputs)

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        output = torch.empty_like(value)
        chunk = _CPU_CHUNK if value.is_cpu else _GPU_CHUNK
        inputs = query, key, value, log_decay[..., None], beta[..., None]
        for sequence in self._sequences:
            state = value.new_zeros(value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
            for span in _pieces(sequence, _CHUNKS_AT_ONCE * chunk):
                recalled = _delta_chunks(state, *(_in_chunks(each[span], chunk) for each in inputs))
                output[span] = recalled.transpose(1, 2).flatten(0, 1)[: span.stop - span.start]
        return output

    def attention(self, query: Tensor, key: Tensor, value: Tensor, at_reads: bool = False) -> Tensor:
        kv_heads = key.shape[1]
        output = torch.empty_like(query)
        with sdpa_kernel(_ATTENTION_BACKENDS):
            for sequence, reads in zip(self._sequences, self._read_sequences, strict=True):
                keys, values = (each[sequence].transpose(0, 1).contiguous()[None] for each in (key, value))
                for block in _pieces(reads if at_reads else sequence, QUERY_BLOCK):
                    # Without a mask, the query heads that share a KV head are just more queries.
                    grouped = query[block].unflatten(1, (kv_heads, -1)).transpose(0, 1)
                    attended = self.attend_block(grouped.flatten(1, 2)[None], keys, values)
                    output[block] = attended.reshape(grouped.shape).transpose(0, 1).flatten(1, 2)
        return output

    def attend_block(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(queries, keys, values)


def _between(cu_seqlens: Tensor) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(cu_seqlens.tolist())]


def _pieces(whole: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size)]


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """The zeros that fill the last chunk neither decay the state nor write to it."""
    return pad(x.float(), (0, 0, 0, 0, 0, -len(x) % size)).unflatten(0, (-1, size)).transpose(1, 2)


def _delta_chunks(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The recurrence, a chunk at a time. Tensors are [chunk, head, token, size]. It advances `state` in place."""
    both = torch.cat([query * query.shape[-1] ** -0.5, key], dim=2)
    group = value.shape[1] // key.shape[1]  # value heads to a key head
    query_key, key_key = (both @ key.mT).repeat_interleave(group, 1).chunk(2, dim=2)

    elapsed = log_decay.cumsum(2)
    from_start, to_end = elapsed.exp(), (elapsed[:, :, -1:] - elapsed).exp()
    between = (elapsed - elapsed.mT).tril_().exp_().tril_()  # [i, j]: what is left at token i of token j's write

    # A token writes what the state gets wrong about its value, which depends on the earlier tokens' writes.
    overlap, strength = beta * between * key_key, torch.diag_embed(beta[..., 0])
    write_weights = torch.linalg.solve_triangular(overlap, strength, upper=False, unitriangular=True)
    readers = both.repeat_interleave(group, 1).mul_(from_start.repeat(1, 1, 2, 1))
    writers = key.repeat_interleave(group, 1).mul_(to_end).mT

    # Only this loop is sequential: each chunk needs the state that the previous one left.
    output = value.new_empty(value.shape)
    chunks = zip(
        output, readers, writers, value, write_weights, between * query_key, from_start[:, :, -1:], strict=True
    )
    for recalled, reader, writer, values, weights, scores, decay in chunks:
        query_state, key_state = torch.bmm(reader, state).chunk(2, dim=1)
        writes = torch.bmm(weights, values - key_state)
        torch.baddbmm(query_state, scores, writes, out=recalled)
        state.mul_(decay).baddbmm_(writer, writes)
    return output
