"""Runs the shapes that traffic will bring, so that no caller waits for a kernel to compile, and times them."""

import math
import time
from collections.abc import Sequence

from fev4b_vllm.engine.child.memory import Lengths
from fev4b_vllm.engine.child.samples import Samples
from fev4b_vllm.engine.interface import CheckedEngine, Scorer
from fev4b_vllm.prompt import Prompt


def _steps(samples: Samples, long_tokens: int) -> list[Sequence[Prompt]]:
    """A long prompt, and as many tokens in short ones."""
    short = samples.subject()
    return [[samples.subject(long_tokens)], [short] * max(2, long_tokens // len(short.token_ids))]


async def warm_up(engine: Scorer, samples: Samples, long_tokens: int, replica: int) -> None:
    # Triton builds a kernel anew for an argument that is 1 or a multiple of 16.
    token = samples.subject().token_ids[0]
    for length, count in ((48, 17), (49, 1), (64, 1)):
        await engine.score([Prompt([token] * length, [0], [[0]])] * count, replica)
    for prompts in _steps(samples, long_tokens):
        await engine.score(prompts, replica)


async def run_largest_step(engine: CheckedEngine, samples: Samples, lengths: Lengths, replica: int) -> None:
    """vLLM runs this step only for a model with a cache. Out of memory should fail the start, not a request."""
    count = math.ceil(lengths.step / lengths.prompt)
    await engine.score_in_one_step([samples.subject(lengths.step // count)] * count, replica)


async def tokens_per_second(engine: Scorer, samples: Samples, long_tokens: int, replica: int) -> float:
    speeds = []
    for prompts in _steps(samples, long_tokens):
        started = time.perf_counter()
        await engine.score(prompts, replica)
        speeds.append(sum(len(prompt.token_ids) for prompt in prompts) / (time.perf_counter() - started))
    return min(speeds)
