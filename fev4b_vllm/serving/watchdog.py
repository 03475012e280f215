"""Notices an engine that is alive but doesn't answer. vLLM's own health check sees only death."""

import asyncio
import logging
from typing import Any

from fev4b_vllm.engine.interface import Engine, EngineInfo, Prompt
from fev4b_vllm.serving.admission import Admission

logger = logging.getLogger(__name__)

# A real prompt, since callers that time out and leave would hide a stall from any count of waiting requests.
HEARTBEAT = Prompt([0] * 4, [3], [[0]])

_SLOWDOWN = 5  # how far below its measured speed a busy engine may run


class Watchdog:
    def __init__(self, engine: Engine, info: EngineInfo, admission: Admission, stall_timeout: float) -> None:
        self._engine = engine
        self._info = info
        self._admission = admission
        self._timeout = stall_timeout
        self.stalled = False

    async def watch(self) -> None:
        """Returns when the engine is beyond hope: it failed a heartbeat, or stayed stalled for a second timeout."""
        while True:
            await asyncio.sleep(self._timeout / 6)
            beat = asyncio.gather(*(self._engine.score([HEARTBEAT], replica) for replica in range(self._info.replicas)))
            try:
                if not await self._arrives(beat) or beat.exception():
                    return
            finally:
                beat.cancel()
            self.stalled = False

    async def _arrives(self, beat: asyncio.Future[Any]) -> bool:
        tick, waited, busy_tokens = self._timeout / 30, 0.0, 0
        while not (await asyncio.wait([beat], timeout=tick))[0]:
            waited += tick  # not the clock: time for which this process was paused says nothing about the engine
            busy_tokens = max(busy_tokens, self._admission.take_peak_tokens())
            busy_seconds = _SLOWDOWN * busy_tokens * self._info.replicas / self._info.tokens_per_second
            overdue = waited - busy_seconds
            if overdue > 2 * self._timeout:
                return False
            if overdue > self._timeout and not self.stalled:
                logger.error("The engine has stalled")
                self.stalled = True
        self._admission.take_peak_tokens()
        return True
