"""What `python -m benchmarks.gpu` measures, on a GPU and in a rehearsal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tests.support import parity
from tests.support.package import FULL_WIDTH, TINY


@dataclass(frozen=True)
class Sizes:
    device: str
    width: dict[str, Any]
    layers: int
    step_tokens: int
    requests: Sequence[dict[str, Any]]  # for parity
    lengths: Sequence[int]  # of the prompts that are timed alone. The first is also timed in crowds.
    crowds: Sequence[int]
    seconds: float  # for each timing
    overlays: int  # beside the released adapter, in the second round

    @property
    def loads(self) -> list[tuple[int, int]]:
        """The tokens in a prompt, and how many prompts are under way at once."""
        return [*((tokens, 1) for tokens in self.lengths), *((self.lengths[0], crowd) for crowd in self.crowds)]


REAL = Sizes("cuda", FULL_WIDTH, 32, 16384, parity.REQUESTS, [125, 512, 2000, 16000], [8, 32, 64], 2, 8)
REHEARSAL = Sizes("cpu", TINY, 3, 320, parity.REQUESTS[:3], [70, 170], [2], 0, 2)
