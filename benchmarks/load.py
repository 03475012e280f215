"""What the benchmarks share: a lean HTTP client, callers on a schedule, a memory gauge, and tables."""

import asyncio
import contextlib
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import psutil

from tests.support.package import WORDS

MIB = 1 << 20
SDK_SECONDS = 10

QUESTION = {"team": {"type": "choice", "criteria": {"billing": None, "delivery": None}}}


def sized_request(tokens: int, count_tokens: Callable[[Any], int], questions: Any = QUESTION) -> dict[str, Any]:
    """The longest request of at most `tokens`, or the shortest there is."""

    def request(words: int) -> dict[str, Any]:
        return {"state": " ".join(WORDS[index * 7 % len(WORDS)] for index in range(words)), "questions": questions}

    low, high = 1, tokens
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if count_tokens(request(middle)) <= tokens else (low, middle - 1)
    return request(low)


class Connection:
    """One keep-alive connection. A full client library would cost more than the server does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> Self:
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def exchange(self, message: bytes) -> int:
        self.writer.write(message)
        head = await self.reader.readuntil(b"\r\n\r\n")
        await self.reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        return int(head[9:12])


class Pool:
    def __init__(self, port: int) -> None:
        self.port = port
        self._idle: list[Connection] = []

    async def exchange(self, message: bytes) -> int:
        while self._idle and self._idle[-1].reader.at_eof():  # idle for longer than the server keeps it
            self._idle.pop().writer.close()
        connection = self._idle.pop() if self._idle else await Connection.open(self.port)
        try:
            status = await connection.exchange(message)
        except asyncio.CancelledError:
            connection.writer.close()
            raise
        self._idle.append(connection)
        return status

    async def succeed(self, message: bytes) -> None:
        if (status := await self.exchange(message)) != 200:
            raise RuntimeError(f"The server answered {status}")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().writer.close()


@dataclass
class Call:
    outcome: int | str
    sent: float
    ended: float


async def call(pool: Pool, message: bytes) -> Call:
    """As an SDK makes it: it hangs up after its timeout."""
    sent = time.perf_counter()
    try:
        async with asyncio.timeout(SDK_SECONDS):
            return Call(await pool.exchange(message), sent, time.perf_counter())
    except TimeoutError:
        return Call("gave up", sent, time.perf_counter())


async def arrivals(pool: Pool, message: bytes, per_second: float, seconds: float) -> list[asyncio.Task[Call]]:
    """An open loop: they keep their schedule whatever the server does."""
    rng, calls, due = random.Random(0), [], time.perf_counter()
    end = due + seconds
    while (due := due + rng.expovariate(per_second)) < end:
        await asyncio.sleep(due - time.perf_counter())
        calls.append(asyncio.create_task(call(pool, message)))
    await asyncio.sleep(end - time.perf_counter())
    return calls


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants."""
    total = 0
    for process in (root := psutil.Process(pid), *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    def cell(value: Any) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
    print()
