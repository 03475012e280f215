"""The parity check: compares the two backends on the user's GPU and weights, in each way that a step can run."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fev4b_vllm.backbone.layout import SHORTEST_PROMPT
from fev4b_vllm.engine.interface import CheckedEngine, Logits, Parity
from fev4b_vllm.errors import FastPathFailed
from fev4b_vllm.prompt import Prompt

# Both limits are shares of the spread of the logits, over the whole readout.
BACKENDS_MAY_DIFFER = 0.1  # they round differently: `benchmarks.rounding` measures by how much, on trained weights
REPEATS_MAY_DIFFER = 0.001  # the same kernels on the same tokens, with only the padding or neighbours changed

_PADDING = 3  # tokens left free in each bucket
_OVERLAP_SECONDS = 0.002  # long enough for a step to begin, and too short for the largest to end


@dataclass
class ParityCheck:
    """`subject` and `other` are two different prompts of the maximum length. Shorter prompts are slices of them."""

    engine: CheckedEngine
    subject: Prompt
    other: Prompt
    buckets: Sequence[int]
    step_tokens: int
    replica: int = 0
    drift: float = 0.0  # how far INT8 moves the logits. Its rounding can amplify any small difference that much.

    @property
    def limit(self) -> float:
        return math.hypot(BACKENDS_MAY_DIFFER, 1.5 * self.drift)  # independent errors add as squares

    async def run(self) -> Parity:
        """Raises `FastPathFailed` at the first difference that is too large."""
        differences = [await self._not_replayed()]
        noise = max(await self._padding_after_longer_steps(), await self._changed_neighbours(), await self._repeat())
        await self._overlapped()
        for bucket in sorted(self.buckets, reverse=True):  # so that each is padded with what a longer step left
            if bucket - _PADDING >= SHORTEST_PROMPT:
                differences.append(await self._against_reference("replayed", self._filling(bucket - _PADDING)))
        longest = [self.subject] * math.ceil((max(self.buckets) + 1) / len(self.subject.token_ids))
        if _tokens(longest) <= self.step_tokens:
            differences.append(await self._against_reference("above the largest bucket", longest))
        return Parity(max(differences), self.limit, noise)

    async def _not_replayed(self) -> float:
        prompt = _end_of(self.subject, 200)
        reference, fused = [await self.engine.score_directly(prompt, fused) for fused in (False, True)]
        return _require("not replayed", [prompt], difference(reference, fused), self.limit)

    async def _against_reference(self, check: str, prompts: list[Prompt]) -> float:
        differences = []
        for prompt, fused in zip(prompts, await self._step(prompts), strict=True):
            reference = await self.engine.score_directly(prompt, fused=False)
            differences.append(_require(check, prompts, difference(reference, fused), self.limit))
        return max(differences)

    async def _padding_after_longer_steps(self) -> float:
        prompt = _end_of(self.subject, 65)  # one token into a bucket, so that all the rest of it is padding
        results = []
        for source in (self.subject, self.subject, self.other):
            await self._step([_middle_of(source, 150)])
            results.append((await self._step([prompt]))[0])
        return self._require_unmoved("padding", [prompt], *results)

    async def _changed_neighbours(self) -> float:
        results = []
        for source in (self.subject, self.subject, self.other):
            neighbour = _middle_of(source, SHORTEST_PROMPT)
            prompts = [neighbour, _end_of(self.subject, 70), neighbour]
            results.append((await self._step(prompts))[1])
        return self._require_unmoved("neighbour", prompts, *results)

    async def _repeat(self) -> float:
        """Runs one step twice. It fills the largest bucket, since a race may show only with many thread blocks."""
        prompts = self._filling(max(self.buckets) - _PADDING)
        first, second = [await self._step(prompts) for _ in range(2)]
        return max(_require("repeated", prompts, each, self.limit) for each in map(difference, first, second))

    async def _overlapped(self) -> None:
        """The second step replays the first one's graph while the GPU still runs it. A slow host may batch the two."""
        prompts = self._filling(max(self.buckets) - _PADDING)
        alone = await self._step(prompts)
        first = asyncio.create_task(self._step(prompts))
        await asyncio.sleep(_OVERLAP_SECONDS)
        second = await self._step(prompts[::-1])
        for each in map(difference, alone * 2, await first + second[::-1]):
            _require("overlapped", prompts, each, self.limit)

    def _require_unmoved(
        self, check: str, prompts: Sequence[Prompt], first: Logits, repeat: Logits, changed: Logits
    ) -> float:
        """Returns the difference between the two identical runs."""
        noise = _require(check, prompts, difference(first, repeat), self.limit)
        _require(check, prompts, difference(first, changed), max(REPEATS_MAY_DIFFER, 2 * noise))
        return noise

    def _filling(self, tokens: int) -> list[Prompt]:
        """Prompts that total `tokens`: two of different lengths, or more if they would be too long."""
        first = tokens // 3 if tokens // 3 >= SHORTEST_PROMPT else 0
        count = math.ceil((tokens - first) / len(self.subject.token_ids))
        prompts = [_end_of(self.subject, (tokens - first) // count)] * count
        return [_end_of(self.other, first), *prompts] if first else prompts

    async def _step(self, prompts: Sequence[Prompt]) -> list[Logits]:
        return await self.engine.score_in_one_step(prompts, self.replica)


def difference(expected: Logits, found: Logits) -> float:
    """The spread of the logits' errors, as a share of the spread of the expected logits. NaN stays NaN.

    A shift that is common to a question's logits changes no probability, so it doesn't count. Trained readout rows
    have much in common, and rounding shifts them together by more than it moves them apart.
    """
    with np.errstate(all="ignore"):
        errors = np.subtract(found, expected)
        return float(np.sqrt(errors.var(axis=1).mean() / np.var(expected, axis=1).mean()))


def _end_of(prompt: Prompt, tokens: int) -> Prompt:
    cut = max(0, len(prompt.token_ids) - tokens)
    reads = [(at - cut, rows) for at, rows in zip(prompt.positions, prompt.rows, strict=True) if at >= cut]
    return Prompt(prompt.token_ids[cut:], [at for at, _ in reads], [rows for _, rows in reads], prompt.adapter)


def _middle_of(prompt: Prompt, tokens: int) -> Prompt:
    """Part of the state, where two prompts with the same questions differ."""
    start = (len(prompt.token_ids) - tokens) // 2
    return Prompt(prompt.token_ids[start : start + tokens], [0], [[0]], prompt.adapter)


def _tokens(prompts: Sequence[Prompt]) -> int:
    return sum(len(prompt.token_ids) for prompt in prompts)


def _require(check: str, prompts: Sequence[Prompt], found: float, limit: float) -> float:
    if not found <= limit:
        raise FastPathFailed(
            f"in the check '{check}', at {_tokens(prompts)} tokens, logits are off by {found:.2%} of their spread, "
            f"and the limit is {limit:.2%}."
        )
    return found
