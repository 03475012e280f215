"""The queue in front of the engine: first come, first served, and a refusal for what can't finish in time."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.errors import Overloaded
from fev4b_vllm.serving.speed import Speed
from fev4b_vllm.settings import QueueSettings

# Work in the engine: enough for one step and the next. The rest waits here, where it can still be refused.
_ENGINE_SECONDS = 0.3
_REVIEW_SECONDS = 0.2


@dataclass(eq=False)
class _Ticket:
    tokens: int
    deadline: float
    called: asyncio.Event = field(default_factory=asyncio.Event)  # to run, or to be refused


class Admission:
    """Without `limits`, every request waits its turn."""

    def __init__(self, engine: EngineInfo, limits: QueueSettings | None) -> None:
        self.speed = Speed(engine.tokens_per_second)
        self.timeout = limits.queue_timeout if limits else math.inf
        self._max_requests = (limits and limits.max_queued_requests) or math.inf
        self._replicas = engine.replicas
        self._loop = asyncio.get_running_loop()

        self._waiting: OrderedDict[_Ticket, None] = OrderedDict()
        self._running: set[_Ticket] = set()
        self._waiting_tokens = 0
        self._running_tokens = 0
        self._peak_tokens = 0
        self._crowded_since = math.inf  # when a request first had to wait, since the engine was last idle
        self._longest_refused = _Ticket(0, -math.inf)
        self._next_review: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def tokens(self) -> int:
        return self._waiting_tokens + self._running_tokens

    def take_peak_tokens(self) -> int:
        """The most that was in the engine since the last call."""
        peak, self._peak_tokens = self._peak_tokens, self._running_tokens
        return peak

    @asynccontextmanager
    async def turn(self, tokens: int) -> AsyncIterator[None]:
        ticket = _Ticket(tokens, self._loop.time() + self.timeout)
        self._admit(ticket)
        try:
            await ticket.called.wait()
            if ticket not in self._running:
                raise self._too_late()
            yield
        except asyncio.CancelledError:
            if ticket in self._running:
                self.speed.count_unfinished(self._running_tokens)
            raise
        else:
            self.speed.count_finished(tokens)
        finally:
            self._remove(ticket)
            self._dispatch()

    def _admit(self, ticket: _Ticket) -> None:
        if self.waiting + self.running >= self._max_requests:
            raise self._overloaded(f"{self._max_requests} requests are waiting or running (--max-queued-requests).")
        if not self._running:
            self.speed.end_idleness()
            self._crowded_since = math.inf
        if not self._waiting and self._engine_has_room():
            self._run(ticket)
            return

        self._crowded_since = min(self._crowded_since, self._loop.time())
        if self._would_be_late(ticket, self._unfinished_tokens() + self._waiting_tokens, self._room_kept()):
            if ticket.tokens >= self._room_kept() and self._run_seconds(ticket.tokens):
                self._longest_refused = ticket
            raise self._too_late()
        self._waiting[ticket] = None
        self._waiting_tokens += ticket.tokens
        if self._next_review is None and math.isfinite(self.timeout):
            self._next_review = self._loop.call_later(_REVIEW_SECONDS, self._review)

    def _would_be_late(self, ticket: _Ticket, tokens_ahead: float, at_least_tokens: int = 0) -> bool:
        finish = self._loop.time()
        # A speed from before this crowd may be far off. Until there is a new one, only the clock refuses.
        if self.speed.sampled_at >= self._crowded_since:
            finish += tokens_ahead / self.speed.tokens_per_second
            finish += max(self._run_seconds(ticket.tokens), self._run_seconds(at_least_tokens))
        return finish > ticket.deadline

    def _run_seconds(self, tokens: int) -> float:
        """Zero for a request that even an idle engine can't finish in time: that one only has to start in time."""
        seconds = tokens * self._replicas / self.speed.tokens_per_second
        return seconds if seconds <= self.timeout else 0

    def _room_kept(self) -> int:
        """In lasting overload, short requests would fill each gap before a refused long one could return to it."""
        now = self._loop.time()
        lasting = now - self._crowded_since > self.timeout
        return self._longest_refused.tokens if lasting and now < self._longest_refused.deadline else 0

    def _unfinished_tokens(self) -> float:
        return max(0, self._running_tokens - self.speed.silence * self.speed.tokens_per_second)

    def _review(self) -> None:
        """Refuses those whose prospects have worsened while they waited."""
        tokens_ahead = self._unfinished_tokens()
        for ticket in list(self._waiting):
            if self._would_be_late(ticket, tokens_ahead):
                self._remove(ticket)
                ticket.called.set()
            else:
                tokens_ahead += ticket.tokens
        self._dispatch()
        self._next_review = self._loop.call_later(_REVIEW_SECONDS, self._review) if self._waiting else None

    def _engine_has_room(self) -> bool:
        return self.running < self._replicas or self._running_tokens < _ENGINE_SECONDS * self.speed.tokens_per_second

    def _dispatch(self) -> None:
        while self._waiting and self._engine_has_room():
            ticket = next(iter(self._waiting))
            self._remove(ticket)
            self._run(ticket)

    def _run(self, ticket: _Ticket) -> None:
        self._running.add(ticket)
        self._running_tokens += ticket.tokens
        self._peak_tokens = max(self._peak_tokens, self._running_tokens)
        ticket.called.set()

    def _remove(self, ticket: _Ticket) -> None:
        if ticket in self._running:
            self._running.remove(ticket)
            self._running_tokens -= ticket.tokens
        elif ticket in self._waiting:
            del self._waiting[ticket]
            self._waiting_tokens -= ticket.tokens

    def _too_late(self) -> Overloaded:
        return self._overloaded(f"The server is too busy to answer within {self.timeout:g} s (--queue-timeout).")

    def _overloaded(self, message: str) -> Overloaded:
        backlog_seconds = self.tokens / self.speed.tokens_per_second
        return Overloaded(message, retry_after=min(max(backlog_seconds / 2, 0.1), 10))
