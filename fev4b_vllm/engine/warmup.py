"""Runs the shapes that traffic will bring, so that no caller waits for a kernel to compile, and times them."""

import time
from collections.abc import Sequence

from fev4b_vllm.engine.probes import Probes
from fev4b_vllm.engine.protocol import Engine, Prompt


async def warm_up(engine: Engine, probes: Probes, long_tokens: int, replica: int) -> float:
    """Returns tokens a second: the lower of a long prompt's and of as many tokens in short prompts."""
    short, long = probes.subject(), probes.subject(long_tokens)
    many_short = [short] * max(2, long_tokens // len(short.token_ids))

    async def speed(prompts: Sequence[Prompt]) -> float:
        started = time.perf_counter()
        await engine.score(prompts, replica)
        return sum(len(prompt.token_ids) for prompt in prompts) / (time.perf_counter() - started)

    # Triton builds a kernel anew for an argument that is 1 or a multiple of 16.
    for length in (16, 17, 64):
        await speed([Prompt([short.token_ids[0]] * length, [0], [[0]])] * (17 if length == 16 else 1))
    await speed([long])
    await speed(many_short)
    return min(await speed([long]), await speed(many_short))
