"""The tests' fake engine, with the replicas and the timing that the JSON in FAKE_DEVICE describes."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fev4b_vllm.engine.child.host import main
from fev4b_vllm.engine.interface import EngineInfo, Logits
from fev4b_vllm.engine.progress import tick
from fev4b_vllm.prompt import Prompt
from tests.support.fake_device import FakeDevice, FakeReplicas
from tests.support.fake_engine import FakeEngine


class TimedEngine(FakeEngine):
    async def start(self) -> EngineInfo:
        timing: dict[str, Any] = json.loads(os.environ["FAKE_DEVICE"])
        speed, count = timing.pop("speed"), timing.pop("replicas")
        ticks = (functools.partial(tick, replica) for replica in range(count))
        self._replicas = FakeReplicas([FakeDevice(lambda: speed, each, **timing) for each in ticks])
        return replace(await super().start(), tokens_per_second=speed * count, replicas=count)

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        await self._replicas.run(sum(len(prompt.token_ids) for prompt in prompts), replica)
        return list(map(self.logits_of, prompts))


if __name__ == "__main__":
    main(TimedEngine)
