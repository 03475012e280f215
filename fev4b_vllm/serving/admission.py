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
    timeout: float
    deadline: float
    called: asyncio.Event = field(default_factory=asyncio.Event)  # to run, or to be refused


class Admission:
    def __init__(self, engine: EngineInfo) -> None:
        self.speed = Speed(engine.tokens_per_second)
        self._replicas = engine.replicas
        self._loop = asyncio.get_running_loop()

        self._waiting: OrderedDict[_Ticket, None] = OrderedDict()
        self._running: set[_Ticket] = set()
        self._waiting_tokens = 0
        self._running_tokens = 0
        self._peak_tokens = 0
        self._crowded_since = math.inf  # when a request first had to wait, since the engine was last idle
        self._longest_refused = _Ticket(tokens=0, timeout=0, deadline=-math.inf)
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
    async def turn(self, tokens: int, limits: QueueSettings | None) -> AsyncIterator[None]:
        """With `limits`, the request is refused if it can't finish soon. Without, it waits as long as it must."""
        if limits and self.waiting + self.running >= (limits.max_queued_requests or math.inf):
            count = limits.max_queued_requests
            raise self._overloaded(f"{count} requests are waiting or running (--max-queued-requests).")
        timeout = limits.queue_timeout if limits else math.inf
        ticket = _Ticket(tokens, timeout, self._loop.time() + timeout)
        self._admit(ticket)
        try:
            await ticket.called.wait()
            if ticket not in self._running:
                raise self._too_late(ticket)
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
        if not self._running:
            self.speed.end_idleness()
            self._crowded_since = math.inf
        if not self._waiting and self._engine_has_room():
            self._run(ticket)
            return

        self._crowded_since = min(self._crowded_since, self._loop.time())
        room_kept = self._room_kept()
        if self._would_be_late(ticket, self._unfinished_tokens() + self._waiting_tokens, room_kept):
            if ticket.tokens >= room_kept and self._run_seconds(ticket.tokens, ticket.timeout):
                self._longest_refused = ticket
            raise self._too_late(ticket)
        self._waiting[ticket] = None
        self._waiting_tokens += ticket.tokens
        if self._next_review is None and math.isfinite(ticket.timeout):
            self._next_review = self._loop.call_later(_REVIEW_SECONDS, self._review)

    def _would_be_late(self, ticket: _Ticket, tokens_ahead: float, at_least_tokens: int = 0) -> bool:
        finish = self._loop.time()
        # If the last speed sample predates this burst, it may be far off. Until a new one arrives, reject only
        # requests whose deadline has passed.
        if self.speed.sampled_at >= self._crowded_since:
            finish += tokens_ahead / self.speed.tokens_per_second
            finish += max(self._run_seconds(tokens, ticket.timeout) for tokens in (ticket.tokens, at_least_tokens))
        return finish > ticket.deadline

    def _run_seconds(self, tokens: int, timeout: float) -> float:
        """Zero for a request that even an idle engine can't finish in time: that one only has to start in time."""
        seconds = tokens * self._replicas / self.speed.tokens_per_second
        return seconds if seconds <= timeout else 0

    def _room_kept(self) -> int:
        """Tokens to keep free for a refused long request. In lasting overload, short ones would fill every gap."""
        now, refused = self._loop.time(), self._longest_refused
        lasting = now - self._crowded_since > refused.timeout
        return refused.tokens if lasting and now < refused.deadline else 0

    def _unfinished_tokens(self) -> float:
        return max(0, self._running_tokens - self.speed.silence * self.speed.tokens_per_second)

    def _review(self) -> None:
        """Refuses the waiting requests that can no longer finish in time."""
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

    def _too_late(self, ticket: _Ticket) -> Overloaded:
        return self._overloaded(f"The server is too busy to answer within {ticket.timeout:g} s (--queue-timeout).")

    def _overloaded(self, message: str) -> Overloaded:
        backlog_seconds = self.tokens / self.speed.tokens_per_second
        return Overloaded(message, retry_after=min(max(backlog_seconds / 2, 0.1), 10))
