"""Notices an engine that is alive but makes no progress. vLLM's own health check detects only a dead one."""

import asyncio
import logging

from fev4b_vllm.engine.interface import Engine, EngineInfo, Logits
from fev4b_vllm.errors import InferenceError
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.serving.admission import Admission

logger = logging.getLogger(__name__)

# The watchdog sends its own prompt. Counting waiting requests would miss a stall once their callers time out and leave.
HEARTBEAT = Prompt([0] * 4, [3], [[0]])

# A layer may take this many times its expected time, since layers differ and the machine may have slowed.
_SLOWDOWN = 64


class _Replica:
    """Progress is a tick from within a step, or the answer to a heartbeat."""

    def __init__(self, engine: Engine, index: int, stall_timeout: float) -> None:
        self._engine = engine
        self._index = index
        self._timeout = stall_timeout
        self._tick = engine.last_tick(index)
        self._quiet_seconds = 0.0
        self.heartbeat: asyncio.Task[list[Logits]] | None = None
        self.peak_tokens = 0  # the most tokens in flight since this replica last answered a heartbeat

    @property
    def unanswered_seconds(self) -> float:
        return self._quiet_seconds if self.heartbeat else 0

    def poll(self, elapsed: float, tokens: int) -> None:
        """Re-raises the error of a failed heartbeat."""
        self._quiet_seconds += elapsed
        if self.heartbeat and self.heartbeat.done():
            self.heartbeat.result()
            self.heartbeat, self._quiet_seconds, self.peak_tokens = None, 0, 0
        if (tick := self._engine.last_tick(self._index)) != self._tick:
            self._tick, self._quiet_seconds = tick, 0
        self.peak_tokens = max(self.peak_tokens, tokens)

        # An idle engine gets fewer heartbeats: on a CPU, even four tokens read all the weights.
        interval = self._timeout / 6 if self.peak_tokens else self._timeout
        if self.heartbeat is None and self._quiet_seconds >= interval:
            self.heartbeat = asyncio.create_task(self._engine.score([HEARTBEAT], self._index))
            self._quiet_seconds = 0


class Watchdog:
    def __init__(self, engine: Engine, info: EngineInfo, admission: Admission, stall_timeout: float) -> None:
        self._replicas = [_Replica(engine, index, stall_timeout) for index in range(info.replicas)]
        self._info = info
        self._admission = admission
        self._timeout = stall_timeout
        self.stalled = False

    async def watch(self) -> None:
        """Returns when the engine can't recover: it failed a heartbeat, or made no progress for two timeouts."""
        period = self._timeout / 30
        try:
            while (overdue := max(map(self._overdue_seconds, self._replicas))) <= 2 * self._timeout:
                if overdue > self._timeout and not self.stalled:
                    logger.error("The engine has stalled: it has made no progress for too long (--stall-timeout)")
                self.stalled = overdue > self._timeout
                await asyncio.sleep(period)
                tokens = self._admission.take_peak_tokens()
                for replica in self._replicas:
                    replica.poll(period, tokens)  # not the elapsed time: a pause of this process is not a stall
        except InferenceError:
            logger.error("The engine failed a heartbeat")
        finally:
            for replica in self._replicas:
                if replica.heartbeat:
                    replica.heartbeat.cancel()

    def _overdue_seconds(self, replica: _Replica) -> float:
        # Use at least the warm-up's speed. A stall lowers the recent speed, which would extend its own deadline.
        speed = max(self._info.tokens_per_second, self._admission.speed.tokens_per_second)
        step_seconds = replica.peak_tokens * self._info.replicas / speed
        return replica.unanswered_seconds - _SLOWDOWN * step_seconds / self._info.ticks_per_step
