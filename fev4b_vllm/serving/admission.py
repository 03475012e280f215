"""The queue in front of the engine: first come, first served, and a refusal in place of a long wait."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.errors import Overloaded
from fev4b_vllm.settings import QueueSettings

BACKLOG_SECONDS = 3  # the two size classes can stretch this by half, and the SDKs give up after 10 s
LONG_TOKENS = 2048


class Admission:
    """Without `limits`, every request waits its turn."""

    def __init__(self, engine: EngineInfo, limits: QueueSettings | None) -> None:
        self._speed = engine.tokens_per_second
        self._replicas = engine.replicas
        # Enough in the engine to fill its next step. The rest waits here, where a deadline can still drop it.
        self._window = min(self._speed, 2 * engine.step_tokens * engine.replicas)
        self._max_requests = limits.max_queued_requests if limits else math.inf
        self._timeout = limits.queue_timeout if limits else None
        self.max_tokens = (limits.max_queued_tokens or self._speed * BACKLOG_SECONDS) if limits else math.inf

        self._waiting: OrderedDict[asyncio.Event, int] = OrderedDict()
        self._class_tokens = {False: 0, True: 0}  # by whether the requests are long
        self._running_tokens = 0
        self._peak_tokens = 0
        self.running = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def tokens(self) -> int:
        return sum(self._class_tokens.values())

    def take_peak_tokens(self) -> int:
        """The most that was in the engine since the last call."""
        peak, self._peak_tokens = self._peak_tokens, self._running_tokens
        return peak

    @asynccontextmanager
    async def turn(self, tokens: int) -> AsyncIterator[None]:
        # The request's own size isn't counted, or short ones would always take the room before a long one fits.
        # Each class keeps half the bound to itself, or one long request would shut all short ones out.
        is_long = tokens > LONG_TOKENS
        full = self.tokens >= self.max_tokens and self._class_tokens[is_long] >= self.max_tokens / 2
        if full or self.waiting + self.running >= self._max_requests:
            raise self._overloaded("The queue is full.")

        started = asyncio.Event()
        self._waiting[started] = tokens
        self._class_tokens[is_long] += tokens
        try:
            self._dispatch()
            if not started.is_set():
                await self._wait(started)
            yield
        finally:
            self._class_tokens[is_long] -= tokens
            if self._waiting.pop(started, None) is None:
                self.running -= 1
                self._running_tokens -= tokens
                self._dispatch()

    async def _wait(self, started: asyncio.Event) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await started.wait()
        except TimeoutError:
            raise self._overloaded(f"The request waited {self._timeout:g} s for the engine and was dropped.") from None

    def _dispatch(self) -> None:
        while self._waiting and (self._running_tokens < self._window or self.running < self._replicas):
            started, tokens = self._waiting.popitem(last=False)
            self.running += 1
            self._running_tokens += tokens
            self._peak_tokens = max(self._peak_tokens, self._running_tokens)
            started.set()

    def _overloaded(self, message: str) -> Overloaded:
        return Overloaded(message, retry_after=min(max(self.tokens / self._speed / 2, 0.1), 10))
