"""A device that only takes time, and shares it out as vLLM does: in steps, which can't be left once they have begun."""

import asyncio
from dataclasses import dataclass

LAYERS = 32
STEP_TOKENS = 16384


@dataclass
class _Call:
    tokens: int
    begin: object
    done: asyncio.Future


class FakeDevice:
    """`speed()` is asked throughout a step, for tokens a second. At 0, the device is stuck."""

    def __init__(self, speed, tick=lambda: None):
        self._speed = speed
        self._tick = tick
        self._queue = []
        self._worker = None

    async def run(self, tokens, begin=lambda: None):
        call = _Call(tokens, begin, asyncio.get_running_loop().create_future())
        self._queue.append(call)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        await call.done

    async def _work(self):
        while step := self._next_step():
            for call in step:
                call.begin()
            await self._compute(sum(call.tokens for call in step))
            for call in step:
                if not call.done.done():
                    call.done.set_result(None)

    def _next_step(self):
        self._queue = [call for call in self._queue if not call.done.cancelled()]
        step, tokens = [], 0
        while self._queue and (not step or tokens + self._queue[0].tokens <= STEP_TOKENS):
            step.append(self._queue.pop(0))
            tokens += step[-1].tokens
        return step

    async def _compute(self, tokens):
        clock = asyncio.get_running_loop().time
        finished, layer = 0, 0
        while finished < tokens:
            speed, before = self._speed(), clock()
            seconds = min(0.01, (tokens - finished) / speed) if speed else 0.01
            await asyncio.sleep(seconds)
            finished += speed * max(seconds, clock() - before) + 1e-9 * bool(speed)
            if int(LAYERS * finished / tokens) > layer:
                layer = int(LAYERS * finished / tokens)
                self._tick()
