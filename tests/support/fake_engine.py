"""An engine without a model, run as the real one is: as a child process, over the real wire.

FAKE_SPEED, in tokens a second, makes it work on one call at a time at that speed. With FAKE_CONTROL naming a folder,
it logs the token count of each call that it starts to `started`, waits while `hold` exists, and misbehaves as `fault`
says.
"""

import asyncio
import math
import os
from pathlib import Path

from fev4b_vllm.engine.child.host import main
from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.serving.watchdog import HEARTBEAT


def logits_of(prompt):
    seed = sum(prompt.token_ids)
    return [
        [3 * math.sin(seed + position + row) for row in rows]
        for position, rows in zip(prompt.positions, prompt.rows, strict=True)
    ]


class FakeEngine:
    def __init__(self, model, settings):
        self.model = model
        self.max_prompt_tokens = settings.max_model_len or 16384
        self.speed = float(os.environ.get("FAKE_SPEED", 0))
        self.control = Path(os.environ["FAKE_CONTROL"]) if "FAKE_CONTROL" in os.environ else None
        self.device = asyncio.Lock()

    async def start(self):
        await self.wait_while_held()
        return EngineInfo("fake", self.speed or 1e6, 16384, self.max_prompt_tokens)

    async def score(self, prompts, replica=None):
        scored = [logits_of(prompt) for prompt in prompts]
        if not (self.control or self.speed):
            return scored
        tokens = sum(len(prompt.token_ids) for prompt in prompts)
        async with self.device:
            if self.control and prompts != [HEARTBEAT]:
                with (self.control / "started").open("a") as log:
                    print(tokens, file=log)
                self.misbehave(prompts, scored)
            await self.wait_while_held()
            if self.speed:
                await asyncio.sleep(tokens / self.speed)
        return scored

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

    async def wait_while_held(self):
        while self.control and (self.control / "hold").exists():
            await asyncio.sleep(0.01)

    async def wait_dead(self):
        await asyncio.Event().wait()

    async def close(self):
        pass


if __name__ == "__main__":
    main(FakeEngine)
