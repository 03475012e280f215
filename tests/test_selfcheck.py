"""The self-check's thresholds, on an engine whose noise and faults are dialled in."""

import asyncio
import math
import random

import pytest

from fev4b_vllm.engine.child.samples import Samples
from fev4b_vllm.engine.child.selfcheck import self_check
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.settings import ModelSettings


class DialledEngine:
    def __init__(self, seed=0, batch_noise=0.0, fault=None, from_tokens=0):
        self.rng, self.batch_noise, self.fault, self.from_tokens = random.Random(seed), batch_noise, fault, from_tokens
        self.adapter = 0.005  # a faint one

    async def scale_adapters(self, adapters, factor):
        self.adapter *= factor

    async def score_in_one_step(self, prompts, replica):
        return [self.score(prompt, batched=len(prompts) > 1) for prompt in prompts]

    def score(self, prompt, batched):
        fault = self.fault if len(prompt.token_ids) >= self.from_tokens else None

        def logit(position, row):
            seen = prompt.token_ids[: position + 1] if fault == "attention" else prompt.token_ids
            value = 0.1 * random.Random(hash((*seen, row))).uniform(-1, 1) + (
                0 if fault == "adapter" else self.adapter * math.cos(row)
            )
            if batched:
                value += self.rng.uniform(-1, 1) * self.batch_noise + (fault == "batch" and row == 0)
            return math.nan if fault == "finite" else value

        return [[logit(at, row) for row in rows] for at, rows in zip(prompt.positions, prompt.rows, strict=True)]


@pytest.fixture(scope="module")
def check(package):
    model = load_model(ModelSettings(model_dir=package))
    samples = Samples(builder_for(model))
    return lambda engine: asyncio.run(self_check(engine, samples, model, 1000, 0))


def test_bf16_noise_does_not_trip_it(check):
    # Up to four BF16 steps of 1/32 on each logit, on near-even options, where noise moves probabilities most.
    for seed in range(50):
        engine = DialledEngine(seed, batch_noise=4 / 32)
        check(engine)
        assert engine.adapter == 0.005


@pytest.mark.parametrize("fault", ["finite", "attention", "adapter", "batch"])
@pytest.mark.parametrize(("from_tokens", "size"), [(0, r"[12]\d\d"), (500, r"(9\d\d|1000)")])
def test_faults_are_caught_at_either_size(check, fault, from_tokens, size):
    with pytest.raises(StartupError, match=f"'{fault}' failed at {size} tokens"):
        check(DialledEngine(fault=fault, from_tokens=from_tokens))
