"""Checks, on the user's own hardware, for faults that would give plausible but wrong answers."""

import functools
import logging
import math
import statistics
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from fev4b_vllm.api.answers import softmax
from fev4b_vllm.engine.child.samples import Samples, with_whole_readout
from fev4b_vllm.engine.interface import CheckedEngine, Drift, Logits
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.spec import DecisionModel, Model
from fev4b_vllm.prompt import Prompt

logger = logging.getLogger(__name__)

# The attention and adapter checks expect the logits to change. They keep the batch's shape, so rounding can't do it.
MIN_LOGIT_CHANGE = 0.01
ADAPTER_GAIN = 16.0  # makes even a weak adapter's effect measurable
MAX_LEAK = 0.02  # of the effect of a prompt's own adapter: room for a GPU whose sums aren't the same each time

# The publisher measured batching to move probabilities by 0.0017 on average, and by 0.073 at most.
MEAN_BATCH_NOISE = 0.04
MAX_BATCH_NOISE = 0.2

_NOT_FINITE = "the model returns NaN or infinity"


async def self_check(
    engine: CheckedEngine, samples: Samples, model: Model, long_tokens: int, replica: int, drift: Drift | None = None
) -> None:
    """A short prompt on every adapter, and a long one on the first slot and the last."""
    trial = functools.partial(_Trial, engine, samples, model, replica, drift or Drift())
    for adapter, variant in enumerate(model.variants):
        if adapter:
            logger.info("Running the self-check of %s", variant.name)
        await trial(replace(samples.subject(), adapter=adapter)).run()
    for adapter in sorted({0, model.slots - 1}):
        await trial(replace(samples.subject(long_tokens), adapter=adapter)).run()


async def fault_of_new_adapter(
    engine: CheckedEngine, samples: Samples, model: Model, slot: int, fused: bool, replicas: int, drift: Drift | None
) -> str | None:
    """Checks an adapter while the engine serves others. It runs alone until its logits have proved to be finite.

    The slot itself passed `self_check`, which would have to change the adapters that are in use.
    """
    sample = replace(samples.brief(), adapter=slot)
    subject = with_whole_readout(sample)
    alone = await engine.score_directly(subject, fused)
    if not _is_finite(alone):
        return _NOT_FINITE
    for replica in range(replicas if fused else 0):  # without graphs, a served step is the pass above again
        (served,) = await engine.score([subject], replica)
        if shift := _undue_shift(sample, alone, served, model, drift or Drift()):
            return f"a served step moves a probability by {shift:.2f}"
    return None


class _Trial:
    """All checks, for one prompt."""

    def __init__(
        self, engine: CheckedEngine, samples: Samples, model: Model, replica: int, drift: Drift, subject: Prompt
    ) -> None:
        self._engine, self._samples, self._model, self._replica = engine, samples, model, replica
        self._drift, self._sample = drift, subject
        self._others = [adapter for adapter in range(model.slots) if adapter != subject.adapter]
        self._subject = with_whole_readout(subject) if isinstance(model, DecisionModel) else subject

    async def run(self) -> None:
        alone = await self._score(self._subject)
        if not _is_finite(alone):
            raise self._failed("finite", _NOT_FINITE)
        if isinstance(self._model, DecisionModel):
            noise = max(MIN_LOGIT_CHANGE, 2 * _change(alone[0], (await self._score(self._subject))[0]))
            await self._check_attention(alone, noise)
            if self._model.adapters:
                await self._check_adapters(alone, noise)
        await self._check_batch(alone)  # which also proves that the adapter is back as it was

    async def _check_attention(self, alone: Logits, noise: float) -> None:
        with_other_ending = await self._score(self._samples.with_other_ending(self._subject))
        if _change(alone[0], with_other_ending[0]) <= noise:
            raise self._failed("attention", "text after a marker doesn't reach it, so attention runs causally")

    async def _check_adapters(self, alone: Logits, noise: float) -> None:
        async with self._amplifying([self._subject.adapter]):
            effect = _change(alone[0], (await self._score(self._subject))[0])
        if effect <= noise:
            raise self._failed("adapter", "the adapter has no effect on the answers")
        if self._others:
            async with self._amplifying(self._others):
                leak = _change(alone[0], (await self._score(self._subject))[0])
            if not leak <= max(noise, MAX_LEAK * effect):
                raise self._failed("overlays", "another model's adapter changes the answers")

    async def _check_batch(self, alone: Logits) -> None:
        own, count = self._subject.adapter, self._model.slots
        before, after = (replace(self._samples.neighbour(), adapter=(own + side) % count) for side in (-1, 1))
        async with self._amplifying(self._others):  # or a mix-up between similar overlays wouldn't show
            batched = (await self._engine.score_in_one_step([before, self._subject, after], self._replica))[1]
        if shift := _undue_shift(self._sample, alone, batched, self._model, self._drift):
            raise self._failed("batch", f"a neighbour in the batch moves a probability by {shift:.2f}")

    async def _score(self, prompt: Prompt) -> Logits:
        return (await self._engine.score_in_one_step([prompt], self._replica))[0]

    @asynccontextmanager
    async def _amplifying(self, adapters: list[int]) -> AsyncIterator[None]:
        if adapters:
            await self._engine.scale_adapters(adapters, ADAPTER_GAIN)
        yield  # an error here ends the engine, so nothing needs undoing
        if adapters:
            await self._engine.scale_adapters(adapters, 1 / ADAPTER_GAIN)

    def _failed(self, check: str, finding: str) -> StartupError:
        names = [variant.name for variant in self._model.variants] + ["a spare slot"] * self._model.spare_slots
        of_which = f" of {names[self._subject.adapter]}" if self._others else ""
        return StartupError(
            f"Self-check '{check}' failed at {len(self._subject.token_ids)} tokens{of_which}: {finding}. "
            "Answers would be wrong. Please report this message."
        )


def _undue_shift(sample: Prompt, alone: Logits, batched: Logits, model: Model, drift: Drift) -> float | None:
    """The largest change of a probability of the sample's options, if rounding can't explain the changes."""
    temperature = model.variants[0].temperature  # an overlay's low one would make noise look like a leak
    shifts = [
        _change(*(softmax(logits[: len(options)], temperature) for logits in both))
        for options, *both in zip(sample.rows, alone, batched, strict=True)
    ]
    room = 2 * drift.mean  # a step of another length rounds differently, and INT8 makes that as large as its own drift
    is_noise = statistics.fmean(shifts) <= MEAN_BATCH_NOISE + room and max(shifts) <= MAX_BATCH_NOISE + room
    return None if is_noise else max(shifts, key=lambda shift: math.inf if math.isnan(shift) else shift)


def _is_finite(logits: Logits) -> bool:
    return all(math.isfinite(logit) for options in logits for logit in options)


def _change(before: Sequence[float], after: Sequence[float]) -> float:
    return max(abs(a - b) for a, b in zip(before, after, strict=True))
