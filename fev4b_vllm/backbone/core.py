"""The seam between the model and the way it is computed. `plain.py` and `fast.py` are its two sides."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])


class Core(Protocol):
    """Made for one step: prompts laid end to end, and then padding. Every tensor's first dimension is the token."""

    positions: Tensor

    def __init__(self, positions: Tensor, padding: Tensor) -> None: ...

    def tokenwise(self, function: Callable[..., Result], *inputs: Any, looks_back: int = 0) -> Result:
        """Calls a module's method whose result for a token depends only on it and the `looks_back` before it."""

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """For each prompt and value head, from S = 0 (Yang et al. 2024, "Gated Delta Networks"):

        S <- exp(log_decay) S;  S <- S + beta key (value - S'key)';  output = S'query / sqrt(key size)
        """

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Softmax attention in which a token sees all of its own prompt, in both directions, and nothing else."""
