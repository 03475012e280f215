"""The interface between the model and its kernels. `reference.py` and `fused.py` implement it."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])


class Backend(ABC):
    """An instance serves one step: packed prompts, and then padding. Every tensor's first dimension is the token."""

    positions: Tensor
    read_tokens: Tensor  # for each slot, the token that is read there. Spare slots, at the end, hold any token.
    read_slots: Tensor  # for each token, its slot, or -1 if it isn't read
    gates_look_back = 0  # how many earlier tokens `gates` reads
    token_chunk: float  # the most tokens that `tokenwise` takes at a time, which bounds the memory of temporaries

    @abstractmethod
    def __init__(self, tagged_ids: Tensor, positions: Tensor, padding: Tensor, token_chunk: float = math.inf) -> None:
        """`padding` is a mask."""

    def tokenwise(self, function: Callable[..., Result], *inputs: Any, looks_back: int = 0) -> Result:
        """Calls `function` on token chunks. A token's result may depend on at most `looks_back` earlier tokens."""
        tokens = len(inputs[0])
        if tokens <= self.token_chunk:
            return self.call(function, *inputs)
        chunks = math.ceil(tokens / self.token_chunk)
        outputs: list[Tensor] = []
        for start, end in itertools.pairwise(tokens * index // chunks for index in range(chunks + 1)):
            overlap = min(looks_back, start)
            result = self.call(function, *(_rows(each, start - overlap, end) for each in inputs))
            parts = result if isinstance(result, tuple) else (result,)
            outputs = outputs or [part.new_empty(tokens, *part.shape[1:]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[start:end] = part[overlap:]
        return cast(Result, tuple(outputs) if isinstance(result, tuple) else outputs[0])

    def at_reads(self, *tensors: Tensor | None) -> Any:
        """Each tensor's rows at `read_tokens`."""
        return self.call(_pick, self.read_tokens, *tensors)

    @abstractmethod
    def call(self, function: Callable[..., Result], *inputs: Any) -> Result:
        """Calls a function or a module's method, on tensors whose first dimension may have any length."""

    @staticmethod
    def gates(log_decay: Tensor, beta: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The decay and beta in the form that `delta_rule` takes. A layer calls it within its own compiled kernel."""
        return log_decay, beta

    @abstractmethod
    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """For each prompt and value head, from S = 0 (Yang et al. 2024, "Gated Delta Networks"):

        S <- exp(log_decay) S;  S <- S + beta key (value - S'key)';  output = S'query / sqrt(key size)
        """

    @abstractmethod
    def attention(self, query: Tensor, key: Tensor, value: Tensor, at_reads: bool = False) -> Tensor:
        """Softmax attention in which a token sees all of its own prompt, in both directions, and nothing else.

        With `at_reads`, the queries are those of `read_tokens`.
        """


def _rows(given: object, start: int, end: int) -> object:
    return given[start:end] if isinstance(given, Tensor) else given


def _pick(rows: Tensor, *tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if each is None else each[rows] for each in tensors)
