"""The real engine, with company for each prompt while the file MIX exists: one prompt on every other adapter.

Concurrent callers share steps too, but which ones is a matter of timing. Each step's adapters are printed.
"""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.backbone import model
from fev4b_vllm.backbone.tags import adapters_of
from fev4b_vllm.engine.child import host


def tell_adapters(tagged_ids):
    adapters = adapters_of(tagged_ids)
    os.write(1, f"a step with the adapters {adapters.unique().tolist()}\n".encode())
    return adapters


def mixing_engine(described, settings):
    engine = host.vllm_engine(described, settings)
    score, one_at_a_time = engine.score, asyncio.Lock()

    async def in_company(prompts, replica=None):
        if not Path(os.environ["MIX"]).exists():
            return await score(prompts, replica)
        (prompt,) = prompts
        short = replace(prompt, token_ids=(prompt.token_ids * 12)[:48], positions=[0], rows=[[0]])
        others = (adapter for adapter in range(len(described.variants)) if adapter != prompt.adapter)
        first, *rest = (replace(short, adapter=adapter) for adapter in others)
        async with one_at_a_time:
            return (await engine.score_in_one_step([first, prompt, *rest], 0))[1:2]

    engine.score = in_company
    return engine


if "CARD" not in os.environ:  # a graph runs no Python
    model.adapters_of = tell_adapters  # vLLM's spawned workers import this module too

if __name__ == "__main__":
    host.main(mixing_engine)
