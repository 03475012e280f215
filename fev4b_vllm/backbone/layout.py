"""Where the prompts of a step begin and end. With cu_seqlens c, sequence i is the tokens from c[i] up to c[i + 1]."""

import torch
from torch import Tensor

from fev4b_vllm.backbone.tags import is_read
from fev4b_vllm.prompt_formats import DECISION_FORMATS

# The token counts that steps are padded to, with a CUDA graph for each. A longer step computes for longer
# than its kernels take to launch, so a graph would save nothing.
BUCKETS = [*range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2048, 128), *range(2048, 4097, 256)]

# The slots suit every format, so that the compiled kernels don't depend on which one is served.
SHORTEST_PROMPT = min(each.shortest_prompt for each in DECISION_FORMATS)
SHORTEST_QUESTION = min(each.shortest_question for each in DECISION_FORMATS)
TUNING_TOKENS = 1000  # the length that kernels are tuned on: a middling one that fits any step


def most_prompts(tokens: int) -> int:
    """How many prompts a step has room for. Each slot costs kernel time even when empty, so they are few."""
    return tokens // SHORTEST_PROMPT + 1  # +1 for the watchdog's heartbeat, which is shorter than SHORTEST_PROMPT


def most_reads(tokens: int) -> int:
    """How many read positions a step of the fused backend has room for."""
    return max(tokens // SHORTEST_QUESTION, BUCKETS[0])


def sequence_starts(positions: Tensor, padding: Tensor) -> Tensor:
    """True at the first token of each prompt, and of the padding, which is one more sequence.

    The padding's positions can't be trusted: they may be zeros, or left over from earlier steps.
    """
    follows_padding = torch.cat([padding.new_zeros(1), padding[:-1]])
    return torch.where(padding, ~follows_padding, positions == 0)


def device_cu_seqlens(positions: Tensor, padding: Tensor) -> Tensor:
    """cu_seqlens whose shape depends only on the token count. Unused slots are empty sequences at the end."""
    slots = most_prompts(len(positions)) + 1
    # A dummy step of vLLM's can have every token at position 0, and each sequence costs memory and launches. So the
    # last slot takes all that is left over. The pooler refuses a real step that would need this.
    sequence = (sequence_starts(positions, padding).cumsum(0) - 1).clamp(0, slots - 1)
    return torch.searchsorted(sequence, torch.arange(slots + 1, device=sequence.device), out_int32=True)


def host_cu_seqlens(positions: Tensor, padding: Tensor) -> list[int]:
    """The same cu_seqlens, without the empty sequences. This waits for the device."""
    return sorted(set(device_cu_seqlens(positions, padding).tolist()))


def read_layout(tagged_ids: Tensor, padding: Tensor, cu_seqlens: Tensor, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """The read tokens fill `slots` in order. Returns each slot's token, each token's slot, and cu_seqlens in slots."""
    reads = is_read(tagged_ids) & ~padding
    so_far = reads.cumsum(0)
    tokens = torch.searchsorted(so_far, torch.arange(1, slots + 1, device=reads.device))
    before_boundary = torch.where(cu_seqlens > 0, so_far[(cu_seqlens - 1).clamp(min=0)], 0)
    return tokens.clamp(max=len(reads) - 1), so_far * reads - 1, before_boundary.clamp(max=slots).int()
