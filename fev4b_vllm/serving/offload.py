"""Keeps parsing and tokenizing of large requests off the event loop, with a bound on the bytes that wait."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from fev4b_vllm.errors import Overloaded
from fev4b_vllm.serving.caller import Caller, Flow
from fev4b_vllm.serving.fair_queue import FairQueue

T = TypeVar("T")

_INLINE_BYTES = 8 << 10  # about a millisecond of work; below that, a thread costs more than it saves
_MEDIUM_BYTES = 128 << 10  # about the longest prompt
_LANE_BYTES = 8 << 20

_Job = tuple[Callable[[], Any], Future[Any]]


class ByteBudget:
    """When it is full, it refuses the flows that hold an even share or more. So no flow can shut out another."""

    def __init__(self, limit: int, refusal: str = "Too many large requests are waiting.") -> None:
        self._limit = limit
        self._refusal = refusal
        self._held = Counter[Flow]()

    @contextmanager
    def hold(self, caller: Caller, size: int) -> Iterator[None]:
        held, flow = self._held, caller.flow
        if caller.limits and held[flow] * len(held) >= self._limit and held.total() >= self._limit:
            raise Overloaded(self._refusal)
        held[flow] += size
        try:
            yield
        finally:
            held[flow] -= size
            if not held[flow]:
                del held[flow]


class _Lane:
    """A thread, which the flows share evenly by bytes."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "tokenize")
        self._budget = ByteBudget(_LANE_BYTES)
        self._queue = FairQueue[_Job]()
        self._lock = threading.Lock()  # the thread takes each job itself, so that it never waits for the event loop

    async def run(self, caller: Caller, size: int, work: Callable[[], T]) -> T:
        with self._budget.hold(caller, size):
            job = work, Future[T]()
            result = asyncio.wrap_future(job[1])
            with self._lock:
                self._queue.push(caller.flow, job, size)
            try:
                self.thread.submit(self._run_next)
                await asyncio.wait([result], timeout=caller.seconds_left())
                if self._withdraw(job):
                    raise caller.too_late()
                return await result
            finally:
                self._withdraw(job)
                result.cancel()
                del job, result  # they hold any error, whose traceback holds this frame

    def _withdraw(self, job: _Job) -> bool:
        with self._lock:
            return self._queue.discard(job)

    def _run_next(self) -> None:
        with self._lock:
            if not self._queue:
                return
            work, future = self._queue.pop()
            future.set_running_or_notify_cancel()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # as in `run`


class Offloader:
    """One thread for medium requests and one for huge ones, so that a flood of those delays no others."""

    def __init__(self) -> None:
        self._lanes = _Lane(), _Lane()

    async def run(self, caller: Caller, size: int, work: Callable[[], T]) -> T:
        # The engine paces decisions. Nothing paces requests that only count tokens, so they could fill the event loop.
        if size <= _INLINE_BYTES and caller.kind != "tokenize":
            return work()
        return await self._lanes[size > _MEDIUM_BYTES].run(caller, size, work)

    def close(self) -> None:
        for lane in self._lanes:
            lane.thread.shutdown(wait=False)
