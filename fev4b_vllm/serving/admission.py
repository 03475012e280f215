"""The queue in front of the engine: whose turn it is, and a refusal for what can't finish in time.

Within each class, keys share the engine evenly by tokens. Bulk work gets what interactive work leaves, and at least
a tenth. Nothing can overtake work that is in the engine, so little of it is let in at a time.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from fev4b_vllm.engine.interface import EngineInfo
from fev4b_vllm.errors import Overloaded
from fev4b_vllm.serving.caller import Caller
from fev4b_vllm.serving.fair_queue import FairQueue
from fev4b_vllm.serving.speed import Speed

# Work in the engine: enough for one step and the next. The rest waits here, where it can still be refused.
_ENGINE_SECONDS = 0.3
# The same for bulk work, while it shares the server. An interactive call may wait for half as long again.
_SHARED_BULK_SECONDS = 0.07
_SHARED_FOR_SECONDS = 300  # after the last call from anyone else. Then a job gets large steps, which suit a GPU.
_INTERACTIVE_WEIGHT = 9  # tokens for each bulk token, while both classes want more
_REVIEW_SECONDS = 0.2


@dataclass(eq=False)
class _Ticket:
    caller: Caller
    tokens: int
    spreads: bool  # its prompts go to all replicas, to be answered sooner
    replica: int | None = None
    called: asyncio.Event = field(default_factory=asyncio.Event)  # to run, or to be refused


class _Class:
    """The interactive requests, or the bulk ones."""

    def __init__(self, replicas: int) -> None:
        self.accepted = Counter[str]()  # by key; at any stage, including those before the queue
        self.waiting = FairQueue[_Ticket]()
        self.running: set[_Ticket] = set()
        self.running_tokens = 0
        self.replica_tokens = [0] * replicas

    def start(self, ticket: _Ticket) -> None:
        self.running.add(ticket)
        self._count(ticket, ticket.tokens)

    def end(self, ticket: _Ticket) -> None:
        if not self.waiting.discard(ticket) and ticket in self.running:
            self.running.remove(ticket)
            self._count(ticket, -ticket.tokens)

    def _count(self, ticket: _Ticket, tokens: int) -> None:
        self.running_tokens += tokens
        if ticket.replica is None:
            share = int(tokens / len(self.replica_tokens))
            self.replica_tokens = [each + share for each in self.replica_tokens]
        else:
            self.replica_tokens[ticket.replica] += tokens


class Admission:
    def __init__(self, engine: EngineInfo) -> None:
        self.speed = Speed(engine.tokens_per_second)
        self._speed_at_warm_up = engine.tokens_per_second
        self._replicas = list(range(engine.replicas))  # the one that has gone longest without new work comes first
        self._loop = asyncio.get_running_loop()

        self._interactive, self._bulk = _Class(engine.replicas), _Class(engine.replicas)
        self._bulk_debt = 0  # interactive tokens that may still go before the next bulk request
        self._last_job: str | None = None  # the key of the latest bulk request
        self._shared_until = -math.inf
        self._peak_tokens = 0
        self._crowded_since = math.inf  # when a request first had to wait, since the engine was last idle
        self._longest_refused: dict[str, _Ticket] = {}  # by key
        self._next_review: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._interactive.waiting) + self.bulk_waiting

    @property
    def bulk_waiting(self) -> int:
        return len(self._bulk.waiting)

    @property
    def running(self) -> int:
        return len(self._interactive.running) + len(self._bulk.running)

    @property
    def tokens(self) -> int:
        return self._interactive.waiting.size + self._bulk.waiting.size + self._running_tokens

    @property
    def _running_tokens(self) -> int:
        return self._interactive.running_tokens + self._bulk.running_tokens

    def take_peak_tokens(self) -> int:
        """The most that was in the engine since the last call."""
        peak, self._peak_tokens = self._peak_tokens, self._running_tokens
        return peak

    @contextmanager
    def place(self, caller: Caller) -> Iterator[None]:
        """Counts a request toward --max-queued-requests. Hold it from before the request's first wait."""
        accepted, name = self._class_of(caller).accepted, caller.name
        most = caller.limits and caller.limits.max_queued_requests
        # A job takes each of its places again at once, so a key with less than an even share must get in regardless.
        if most and accepted.total() >= most and not (caller.is_bulk and accepted[name] * len(accepted) < most):
            message = f"{most} {caller.kind} requests are waiting or running (--max-queued-requests)."
            raise Overloaded(message, self._retry_after(caller))
        accepted[name] += 1
        try:
            yield
        finally:
            accepted[name] -= 1
            if not accepted[name]:
                del accepted[name]

    @asynccontextmanager
    async def turn(self, caller: Caller, tokens: int, prompts: int = 1) -> AsyncIterator[int | None]:
        """Waits for the engine, and gives the replica to use. None leaves it to vLLM, which spreads the prompts."""
        ticket, own = _Ticket(caller, tokens, spreads=prompts > 1 and not caller.is_bulk), self._class_of(caller)
        self._admit(ticket, own)
        try:
            await ticket.called.wait()
            if ticket not in own.running:
                raise caller.too_late(self._retry_after(caller))
            yield ticket.replica
        except asyncio.CancelledError:
            if ticket in own.running:
                self.speed.count_unfinished(self._running_tokens)
            raise
        else:
            self.speed.count_finished(tokens)
        finally:
            own.end(ticket)
            self._dispatch()

    def _class_of(self, caller: Caller) -> _Class:
        return self._bulk if caller.is_bulk else self._interactive

    def _admit(self, ticket: _Ticket, own: _Class) -> None:
        caller = ticket.caller
        self._notice_sharing(caller)
        if not self.running:
            self.speed.end_idleness()
            self._crowded_since = math.inf
        elif not caller.is_bulk:
            self._refuse_if_late(ticket)
        own.waiting.push(caller.flow, ticket, ticket.tokens)
        self._dispatch()
        if ticket not in own.running:
            self._crowded_since = min(self._crowded_since, self._loop.time())
            if self._next_review is None and caller.limits:
                self._next_review = self._loop.call_later(_REVIEW_SECONDS, self._review)

    def _notice_sharing(self, caller: Caller) -> None:
        is_same_job = caller.is_bulk and self._last_job in (None, caller.name)
        if caller.limits and not is_same_job:  # one without limits has said that it can wait
            self._shared_until = self._loop.time() + _SHARED_FOR_SECONDS
        if caller.is_bulk:
            self._last_job = caller.name

    # Whose turn it is

    def _dispatch(self) -> None:
        while self._start_bulk() or self._start_interactive():
            self._peak_tokens = max(self._peak_tokens, self._running_tokens)

    def _start_interactive(self) -> bool:
        own, speed = self._interactive, self.speed.tokens_per_second
        if not own.waiting:
            return False
        if len(own.running) >= len(self._replicas) and own.running_tokens >= _ENGINE_SECONDS * speed:
            return False
        # Behind a very long bulk request it stays here, because in the engine it could no longer be refused.
        bulk_seconds = self._bulk.running_tokens / speed
        if all(self._bulk.replica_tokens) and self._loop.time() + bulk_seconds > own.waiting.peek().caller.deadline:
            return False
        ticket = self._start_next(own, min(self._replicas, key=self._load))
        self._bulk_debt = max(self._bulk_debt, 0) - ticket.tokens
        return True

    def _start_bulk(self) -> bool:
        own = self._bulk
        if not own.waiting:
            return False
        seconds = _SHARED_BULK_SECONDS if self._loop.time() < self._shared_until else _ENGINE_SECONDS
        # Small steps are slow on a GPU. Going by the recent speed alone, they would get ever smaller.
        window = seconds * max(self.speed.tokens_per_second, self._speed_at_warm_up) / len(self._replicas)
        room = max(0, window - own.waiting.peek().tokens)
        if self._bulk_debt <= 0:
            free = [replica for replica in self._replicas if own.replica_tokens[replica] <= room]
        elif self._interactive.waiting:
            return False
        else:
            free = [replica for replica in self._replicas if self._load(replica) <= room]
        if not free:
            return False
        ticket = self._start_next(own, min(free, key=self._load))
        self._bulk_debt = min(self._bulk_debt, 0) + _INTERACTIVE_WEIGHT * ticket.tokens
        return True

    def _load(self, replica: int) -> int:
        return self._interactive.replica_tokens[replica] + self._bulk.replica_tokens[replica]

    def _start_next(self, own: _Class, replica: int) -> _Ticket:
        # vLLM balances by the count of prompts, so it would put two long ones together while another replica idles.
        ticket = own.waiting.pop()
        ticket.replica = None if ticket.spreads else replica
        self._replicas.remove(replica)
        self._replicas.append(replica)
        own.start(ticket)
        ticket.called.set()
        return ticket

    # What is refused

    def _refuse_if_late(self, ticket: _Ticket) -> None:
        caller, room_kept = ticket.caller, self._room_kept(ticket.caller)
        if self._would_be_late(ticket, self._interactive.waiting.size_ahead(caller.flow), room_kept):
            if ticket.tokens >= room_kept and self._run_seconds(ticket.tokens, caller.timeout):
                self._longest_refused[caller.name] = ticket
            raise caller.too_late(self._retry_after(caller))

    def _review(self) -> None:
        """Refuses the waiting requests that can no longer make it.

        A bulk request is refused only by the clock. If a full queue refused it at once, a job that had filled the
        queue would take each place that came free, and a second job with the same key would never get in.
        """
        now = self._loop.time()
        late = self._interactive.waiting.discard_where(self._would_be_late)
        late += self._bulk.waiting.discard_where(lambda ticket, _: now > ticket.caller.deadline)
        for ticket in late:
            ticket.called.set()
        self._dispatch()
        self._next_review = self._loop.call_later(_REVIEW_SECONDS, self._review) if self.waiting else None

    def _would_be_late(self, ticket: _Ticket, waiting_ahead: int, at_least_tokens: int = 0) -> bool:
        finish, caller = self._loop.time(), ticket.caller
        # If the last speed sample predates this burst, it may be far off. Until a new one arrives, reject only
        # requests whose deadline has passed.
        if self.speed.sampled_at >= self._crowded_since:
            ahead = self._unfinished_tokens() + waiting_ahead + self._bulk_due_within(waiting_ahead + ticket.tokens)
            finish += ahead / self.speed.tokens_per_second
            finish += max(self._run_seconds(tokens, caller.timeout) for tokens in (ticket.tokens, at_least_tokens))
        return finish > caller.deadline

    def _unfinished_tokens(self) -> float:
        return max(0, self._running_tokens - self.speed.silence * self.speed.tokens_per_second)

    def _bulk_due_within(self, interactive_tokens: int) -> float:
        """The bulk tokens that will have their turn among that many interactive ones."""
        waiting, beyond_debt = self._bulk.waiting, interactive_tokens - self._bulk_debt
        if not waiting or beyond_debt < 0:
            return 0
        return max(waiting.peek().tokens, beyond_debt / _INTERACTIVE_WEIGHT)

    def _run_seconds(self, tokens: int, timeout: float) -> float:
        """Zero for a request that even an idle engine can't finish in time: that one only has to start in time."""
        seconds = tokens * len(self._replicas) / self.speed.tokens_per_second
        return seconds if seconds <= timeout else 0

    def _room_kept(self, caller: Caller) -> int:
        """Tokens to keep free for a refused long request. In lasting overload, its key's short ones fill every gap."""
        now, refused = self._loop.time(), self._longest_refused.get(caller.name)
        lasting = now - self._crowded_since > caller.timeout
        return refused.tokens if refused and lasting and now < refused.caller.deadline else 0

    def _retry_after(self, caller: Caller) -> float:
        own = self._class_of(caller)
        backlog_seconds = (self._running_tokens + own.waiting.size) / self.speed.tokens_per_second
        # A bulk request can have its turn only while it waits here, so it should come back soon.
        return min(max(backlog_seconds / 2, 0.1), 1 if caller.is_bulk else 10)
