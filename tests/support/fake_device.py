"""A device that only takes time, and shares it out as vLLM does: in steps, which can't be left once they have begun."""

import asyncio
import math
from dataclasses import dataclass

LAYERS = 32
STEP_TOKENS = 16384
GATHERING_SECONDS_PER_TOKEN = 4e-6  # as in the engine's local client


@dataclass
class _Call:
    tokens: int
    begin: object
    done: asyncio.Future


class FakeDevice:
    """`speed()` is asked throughout a step, for tokens a second. At 0, the device is stuck.

    Small steps waste a GPU: even the smallest takes `floor` seconds, to read the weights. Before a step, the host
    needs `host` seconds. With `overlaps`, it prepares the next step early in this one, and later prompts miss both.
    """

    def __init__(self, speed, tick=lambda: None, floor=0.0, host=0.0, overlaps=False):
        self._speed = speed
        self._tick = tick
        self._floor, self._host, self._overlaps = floor, host, overlaps
        self._queue = []
        self._worker = None
        self.calls = 0  # waiting or running

    async def run(self, tokens, begin=lambda: None):
        call = _Call(tokens, begin, asyncio.get_running_loop().create_future())
        self._queue.append(call)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self.calls += 1
        try:
            await call.done
        finally:
            self.calls -= 1

    async def _work(self):
        prepared = []
        while step := prepared or self._next_step():
            if self._host and not prepared:
                await asyncio.sleep(self._host)
            for call in step:
                call.begin()
            tokens = sum(call.tokens for call in step)
            if self._overlaps:
                _, prepared = await asyncio.gather(self._compute(tokens), self._prepare_during(tokens))
            else:
                await self._compute(tokens)
            for call in step:
                if not call.done.done():
                    call.done.set_result(None)

    async def _prepare_during(self, tokens):
        await asyncio.sleep(tokens * GATHERING_SECONDS_PER_TOKEN)
        return self._next_step()

    def _next_step(self):
        self._queue = [call for call in self._queue if not call.done.cancelled()]
        step, tokens = [], 0
        while self._queue and (not step or tokens + self._queue[0].tokens <= STEP_TOKENS):
            step.append(self._queue.pop(0))
            tokens += step[-1].tokens
        return step

    async def _compute(self, tokens):
        clock = asyncio.get_running_loop().time
        tokens = math.hypot(tokens, self._floor * self._speed())  # a roofline with a round corner
        finished, layer = 0, 0
        while finished < tokens:
            speed, before = self._speed(), clock()
            seconds = min(0.01, (tokens - finished) / speed) if speed else 0.01
            await asyncio.sleep(seconds)
            finished += speed * max(seconds, clock() - before) + 1e-9 * bool(speed)
            if int(LAYERS * finished / tokens) > layer:
                layer = int(LAYERS * finished / tokens)
                self._tick()


class FakeReplicas:
    """Unless it is told which, vLLM takes the replica with the fewest prompts, and rotates among equals."""

    def __init__(self, devices):
        self._devices = devices
        self._turn = 0

    async def run(self, tokens, replica=None):
        self._turn = (self._turn + 1) % len(self._devices)
        rotated = self._devices[self._turn :] + self._devices[: self._turn]
        device = min(rotated, key=lambda device: device.calls) if replica is None else self._devices[replica]
        await device.run(tokens)
