"""Limits a job's calls in flight to what the server's queue takes, as TCP's congestion window does.

A refused row goes to the back of that queue. If most rows were refused, they would be answered in any order, and an
output that keeps their order could save few of them.
"""

import asyncio
import bisect
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager


class Window:
    def __init__(self) -> None:
        self._size = math.inf
        self._numbers = itertools.count()
        self._open: list[int] = []  # the calls that haven't ended, oldest first
        self._moved = asyncio.Event()

    @contextmanager
    def call(self) -> Iterator[int]:
        self._open.append(number := next(self._numbers))
        try:
            yield number
        finally:
            self._open.remove(number)
            self._size += 1 / self._size
            self._moved.set()

    async def reach(self, number: int) -> None:
        """Waits until the call is among the oldest ones, which may be sent."""
        while bisect.bisect(self._open, number) > self._size:
            self._moved.clear()
            await self._moved.wait()

    def shrink(self, accepted: int) -> None:
        """The server has refused a call, and still holds `accepted` others."""
        self._size = max(1, min(self._size, accepted))
