"""An engine without a model, run as the real one is: as a child process, over the real wire.

FAKE_SPEED is the speed of its warm-up and of its work, in tokens a second. With FAKE_CONTROL naming a folder, it logs
the token count of each call that it starts to `started`, waits while `hold` exists, works at the speed in `speed`, and
misbehaves as `fault` says. With FAKE_FAST_START, it has a fast path, whose start is `slow` or `hung`.
"""

import asyncio
import math
import os
import time
import zlib
from dataclasses import replace
from pathlib import Path

from fev4b_vllm.engine.child.host import main
from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.engine.progress import tick
from fev4b_vllm.errors import InferenceError
from fev4b_vllm.serving.watchdog import HEARTBEAT
from tests.support.fake_device import LAYERS, FakeDevice


def logits_of(prompt):
    seed = sum(prompt.token_ids) + prompt.adapter
    return [
        [3 * math.sin(seed + position + row) for row in rows]
        for position, rows in zip(prompt.positions, prompt.rows, strict=True)
    ]


class FakeEngine:
    def __init__(self, model, settings):
        self.model = model
        self.loaded = {}  # for each slot that was filled later, a number that stands for its weights
        self.dtype = settings.dtype.replace("auto", "bfloat16")
        self.max_prompt_tokens = settings.max_model_len or 16384
        self.speed = float(os.environ.get("FAKE_SPEED", 0))
        self.control = Path(os.environ["FAKE_CONTROL"]) if "FAKE_CONTROL" in os.environ else None
        self.device = FakeDevice(self.present_speed, lambda: tick(0))
        self.tries_fast_path = "FAKE_FAST_START" in os.environ and not settings.eager

    async def start(self):
        if self.tries_fast_path:
            self.start_the_fast_path()
        while not self.present_speed():
            await asyncio.sleep(0.01)
        return EngineInfo("fake", self.speed or 1e6, self.max_prompt_tokens, ticks_per_step=LAYERS, numerics=self.dtype)

    async def score(self, prompts, replica=None):
        if not (self.control or self.speed):
            return list(map(self.logits_of, prompts))
        tokens = sum(len(prompt.token_ids) for prompt in prompts)
        if not self.control or prompts == [HEARTBEAT]:
            await self.device.run(tokens)
            return list(map(self.logits_of, prompts))
        await self.device.run(tokens, begin=lambda: self.log_start(tokens))
        scored = list(map(self.logits_of, prompts))
        self.misbehave(prompts, scored)
        return scored

    async def load_adapter(self, slot, weights):
        self.loaded[slot] = zlib.crc32(weights) % 10007
        fault = self.control and self.control / "adapter_fault"
        return fault.read_text() if fault and fault.exists() else None

    def logits_of(self, prompt):
        return logits_of(replace(prompt, adapter=self.loaded.get(prompt.adapter, prompt.adapter)))

    async def peak_gpu_bytes(self):
        return None

    def start_the_fast_path(self):
        """It blocks the event loop, as vLLM's start does."""
        for _ in range(100):
            tick(0)
            time.sleep(3600 if os.environ["FAKE_FAST_START"] == "hung" else 0.05)

    def present_speed(self):
        if self.control and (self.control / "hold").exists():
            return 0
        if self.control and (self.control / "speed").exists():
            return float((self.control / "speed").read_text())
        return self.speed or 1e9

    def log_start(self, tokens):
        with (self.control / "started").open("a") as log:
            print(tokens, file=log)

    def misbehave(self, prompts, scored):
        fault = self.control / "fault"
        match fault.read_text() if fault.exists() else None:
            case "nan":
                scored[0][0][0] = math.nan
            case "nan_if_long" if len(prompts[0].token_ids) > 500:
                scored[0][0][0] = math.nan
            case "infinity":
                scored[0][0][0] = -math.inf
            case "row_missing":
                scored[0].pop()
            case "option_missing":
                scored[0][0].pop()
            case "raise":
                from tokenizers import Tokenizer

                tokenizer = Tokenizer.from_file(str(self.model.weights_dir / "tokenizer.json"))
                raise RuntimeError(tokenizer.decode(prompts[0].token_ids))
            case "crash":
                os._exit(1)

    async def wait_dead(self):
        await asyncio.Event().wait()

    async def close(self):
        pass


class LocalFakeEngine(FakeEngine):
    """The same in the caller's process, for tests that need no engine process."""

    def __init__(self, model, settings):
        super().__init__(model, settings)
        self.device = FakeDevice(self.present_speed, self._mark)
        self._marks = 0
        self._closed = False

    def _mark(self):
        self._marks += 1

    def last_tick(self, replica):
        return self._marks

    def present_speed(self):
        return 1e9 if self._closed else super().present_speed()

    async def score(self, prompts, replica=None):
        scored = await super().score(prompts, replica)
        if self._closed:
            raise InferenceError("The engine has stopped.")
        return scored

    async def close(self):
        self._closed = True


if __name__ == "__main__":
    main(FakeEngine)
