"""How a token says which adapter it is for: in bits of its id that no vocabulary reaches.

The ids are already an input of every CUDA graph, so the choice needs no buffer of its own and no hook in vLLM's runner.
"""

from torch import Tensor

ID_BITS = 24  # Fev's ids take 18, and vLLM keeps them in 31


def tagged(token_ids: list[int], adapter: int) -> list[int]:
    return [adapter << ID_BITS | token for token in token_ids] if adapter else token_ids


def untagged(tagged_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's id, and its adapter."""
    return tagged_ids & ((1 << ID_BITS) - 1), tagged_ids >> ID_BITS
