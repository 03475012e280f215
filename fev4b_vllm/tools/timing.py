"""Closed-loop load, and the peak of a gauge, for `check` and the benchmarks."""

import asyncio
import statistics
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self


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
