"""Tags in a token id's unused high bits: which adapter the token uses, and whether its hidden state is read.

The ids are already an input of every CUDA graph, so the tags need no buffer of their own and no hook in vLLM's runner.
"""

from collections.abc import Iterable

from torch import Tensor

ID_BITS = 24  # Fev's ids take 18, and vLLM keeps them in 31
_READ = 1 << 30


def tagged(token_ids: list[int], adapter: int, reads: Iterable[int]) -> list[int]:
    """`reads` are the positions whose final hidden states are wanted."""
    tagged_ids = [adapter << ID_BITS | token for token in token_ids] if adapter else token_ids.copy()
    for position in reads:
        tagged_ids[position] |= _READ
    return tagged_ids


def ids_of(tagged_ids: Tensor) -> Tensor:
    return tagged_ids & ((1 << ID_BITS) - 1)


def adapters_of(tagged_ids: Tensor) -> Tensor:
    return (tagged_ids & (_READ - 1)) >> ID_BITS


def is_read(tagged_ids: Tensor) -> Tensor:
    return tagged_ids >= _READ
