"""What the front end, the engine's process and the start-up checks know about an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fev4b_vllm.prompt import Prompt

Logits = list[list[float]]  # for each read position, one logit an option


@dataclass(frozen=True)
class Parity:
    """How the fused backend compared with the reference backend at start-up, as shares of the logits' spread."""

    difference: float  # the largest between the two backends
    limit: float  # for that difference
    noise: float  # the largest between two identical runs of the fused backend


@dataclass(frozen=True)
class Drift:
    """How far quantization moved the answers to some sample questions, at the start."""

    questions: int = 0
    mean: float = 0.0  # of the total-variation distances between a question's probabilities before and after
    largest: float = 0.0
    logits: float = 0.0  # as a share of their spread

    def __str__(self) -> str:
        return (
            f"moves the probabilities of {self.questions} sample questions by {self.mean:.3f} on average and "
            f"{self.largest:.3f} at most, and their logits by {self.logits:.1%} of their spread"
        )


@dataclass(frozen=True)
class EngineInfo:
    device: str
    tokens_per_second: float  # of all replicas together, measured at warm-up
    max_prompt_tokens: int
    replicas: int = 1
    ticks_per_step: int = 1  # progress ticks in a long step, counting the step's end
    numerics: str = "float32"  # the dtype, and any quantization
    fast_path_failure: str | None = None  # why the reference backend serves on a GPU that should run the fused one
    parity: Parity | None = None  # None unless the fused backend serves
    drift: Drift | None = None  # None unless the weights are INT8


class Scorer(Protocol):
    async def start(self) -> EngineInfo:
        """Load, check and warm up."""

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        """Run each prompt once. Cancelling drops those that haven't started."""

    async def load_adapter(self, slot: int, weights: bytes) -> str | None:
        """Fills a slot that no request is using from a safetensors file, and checks it. Returns the fault, if any."""

    async def peak_gpu_bytes(self) -> int | None:
        """The most memory that torch has held on one card of the first replica. None on a CPU."""

    async def wait_dead(self) -> None:
        """Return when the engine has died."""

    async def close(self) -> None: ...


class CheckedEngine(Protocol):
    """An engine, as the start-up checks see it."""

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]: ...

    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]:
        """Scores them like callers' prompts: padded, and replayed as a graph if they fit a bucket."""

    async def score_directly(self, prompt: Prompt, fused: bool) -> Logits:
        """Calls the backbone once, without the scheduler, padding or a graph."""

    async def scale_adapters(self, adapters: list[int], factor: float) -> None: ...


class HostedEngine(Scorer, Protocol):
    """An engine, as its own process sees it."""

    tries_fast_path: bool


class Engine(Scorer, Protocol):
    """An engine, as the front end sees it."""

    def last_tick(self, replica: int) -> int:
        """A number that changes while that replica works through a step."""
