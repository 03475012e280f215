"""What the benchmarks share: a lean HTTP client, closed-loop load, and a memory gauge."""

import asyncio
import contextlib
import re
import statistics
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

import psutil

from tests.support.package import WORDS

MIB = 1 << 20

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
class Run:
    latencies: list[float]
    seconds: float

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def p50_ms(self) -> float:
        return 1000 * statistics.median(self.latencies)

    @property
    def p99_ms(self) -> float:
        return 1000 * sorted(self.latencies)[int(0.99 * len(self.latencies))]


async def closed_loop(call: Callable[[], Awaitable[object]], clients: int, seconds: float) -> Run:
    """Each client calls again at once until the time is up. Every call is awaited and counted."""
    latencies: list[float] = []
    started = time.perf_counter()

    async def client() -> None:
        while True:
            sent = time.perf_counter()
            await call()
            latencies.append(time.perf_counter() - sent)
            if time.perf_counter() - started > seconds:
                return

    await asyncio.gather(*(client() for _ in range(clients)))
    return Run(latencies, time.perf_counter() - started)


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants."""
    total = 0
    for process in (root := psutil.Process(pid), *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


class Peak:
    """Samples `gauge` in a thread."""

    def __init__(self, gauge: Callable[[], float], interval: float) -> None:
        self.value = gauge()
        self._stop = threading.Event()

        def sample() -> None:
            while not self._stop.wait(interval):
                self.value = max(self.value, gauge())

        self._thread = threading.Thread(target=sample, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    def cell(value: Any) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
    print()
