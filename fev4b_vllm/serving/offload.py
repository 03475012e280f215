"""Keeps parsing and tokenizing of large requests off the event loop, with a bound on the bytes that wait."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from fev4b_vllm.errors import Overloaded

T = TypeVar("T")

_INLINE_BYTES = 8 << 10  # about a millisecond of work; below that, a thread costs more than it saves
_MEDIUM_BYTES = 128 << 10  # about the longest prompt
_LANE_BYTES = 8 << 20


class ByteBudget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0

    @contextmanager
    def hold(self, size: int, *, may_refuse: bool = True) -> Iterator[None]:
        if may_refuse and self._held >= self._limit:
            raise Overloaded("Too many large requests are waiting.")
        self._held += size
        try:
            yield
        finally:
            self._held -= size


class Offloader:
    """One thread for medium requests and one for huge ones, so that a flood of those delays no others."""

    def __init__(self) -> None:
        self._lanes = [(ThreadPoolExecutor(1, "tokenize"), ByteBudget(_LANE_BYTES)) for _ in range(2)]

    async def run(self, size: int, work: Callable[[], T], *, may_refuse: bool) -> T:
        if size <= _INLINE_BYTES:
            return work()
        thread, budget = self._lanes[size > _MEDIUM_BYTES]
        with budget.hold(size, may_refuse=may_refuse):
            return await asyncio.get_running_loop().run_in_executor(thread, work)

    def close(self) -> None:
        for thread, _ in self._lanes:
            thread.shutdown(wait=False)
