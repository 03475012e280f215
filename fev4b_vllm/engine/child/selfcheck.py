"""Proves on the user's own hardware that the faults which give plausible wrong answers are absent."""

import math
import statistics
from collections.abc import Sequence
from typing import Protocol

from fev4b_vllm.api.answers import softmax
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.engine.interface import Logits, Prompt
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.description import Model

# Two checks need a change to show. Both keep the batch's shape, so with their fault the logits stay as in a repeat.
MIN_LOGIT_CHANGE = 0.01
ADAPTER_GAIN = 16.0  # makes even a faint adapter plain

# The publisher measured batching to move probabilities by 0.0017 on average, and by 0.073 at most.
MEAN_BATCH_NOISE = 0.04
MAX_BATCH_NOISE = 0.2


class CheckedEngine(Protocol):
    async def score_in_one_step(self, prompts: Sequence[Prompt], replica: int) -> list[Logits]: ...

    async def scale_adapter(self, factor: float) -> None: ...


async def self_check(engine: CheckedEngine, samples: Samples, model: Model, long_tokens: int, replica: int) -> None:
    async def score(prompt: Prompt) -> Logits:
        return (await engine.score_in_one_step([prompt], replica))[0]

    for subject in (samples.subject(), samples.subject(long_tokens)):
        size = len(subject.token_ids)
        if model.readout:
            subject = with_whole_readout(subject)
        alone = await score(subject)
        if not all(math.isfinite(logit) for logits in alone for logit in logits):
            raise _failed("finite", size, "the model returns NaN or infinity")

        if model.readout:
            needed = max(MIN_LOGIT_CHANGE, 2 * _change(alone[0], (await score(subject))[0]))
            if _change(alone[0], (await score(samples.with_other_ending(subject)))[0]) <= needed:
                raise _failed("attention", size, "text after a marker doesn't reach it, so attention runs causally")
            if model.adapter:
                await engine.scale_adapter(ADAPTER_GAIN)
                amplified = await score(subject)
                await engine.scale_adapter(1 / ADAPTER_GAIN)
                if _change(alone[0], amplified[0]) <= needed:
                    raise _failed("adapter", size, "the adapter has no effect on the answers")

        # This also proves that the adapter is back as it was.
        batched = (await engine.score_in_one_step([samples.neighbour(), subject, samples.neighbour()], replica))[1]
        shifts = [
            _change(softmax(before[: len(rows)], model.temperature), softmax(after[: len(rows)], model.temperature))
            for before, after, rows in zip(alone, batched, samples.subject().rows, strict=True)
        ]
        if not (statistics.fmean(shifts) <= MEAN_BATCH_NOISE and max(shifts) <= MAX_BATCH_NOISE):
            raise _failed("batch", size, f"a neighbour in the batch moves a probability by {max(shifts):.2f}")


def _change(before: Sequence[float], after: Sequence[float]) -> float:
    return max(abs(a - b) for a, b in zip(before, after, strict=True))


def _failed(check: str, size: int, finding: str) -> StartupError:
    return StartupError(
        f"Self-check '{check}' failed at {size} tokens: {finding}. Answers would be wrong. Please report this message."
    )
