"""Works on several rows at once, in constant memory."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from itertools import islice
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOKAHEAD = 4  # results that may wait behind a slow row, for each worker
_ITEMS_PER_TURN = 64  # after this many, the other tasks get a turn even if nothing had to wait


async def run_in_order(
    items: Iterable[Item],
    work: Callable[[Item], Awaitable[Result]],
    take: Callable[[Result], Awaitable[None]] | None = None,
    *,
    concurrency: int,
    total: int,
    done: int = 0,
) -> None:
    """Passes the results to `take` in the order of the items."""
    workers = asyncio.Semaphore(concurrency)
    window: deque[asyncio.Task[Result]] = deque()

    async def work_on(item: Item) -> Result:
        async with workers:
            return await work(item)

    async def take_oldest() -> None:
        result = await window[0]
        if take:
            await take(result)
        window.popleft()
        progress.update()

    with progress_bar(total, done) as progress:
        try:
            for item in items:
                window.append(asyncio.create_task(work_on(item)))
                if len(window) >= _LOOKAHEAD * concurrency:
                    await take_oldest()
            while window:
                await take_oldest()
        finally:
            await _cancel(window)


async def run_in_any_order(
    items: Iterable[Item],
    work: Callable[[Item], Awaitable[None]],
    beside: Callable[[], Coroutine[Any, Any, None]],
    *,
    concurrency: int,
    total: int,
) -> None:
    """Keeps every worker busy, even if few items need work. `beside` runs meanwhile, and ends only by raising."""
    numbered = enumerate(items)

    async def worker() -> None:
        for number, item in numbered:
            await work(item)
            progress.update()
            if number % _ITEMS_PER_TURN == 0:
                await asyncio.sleep(0)

    with progress_bar(total) as progress:
        tasks = [asyncio.create_task(beside()), *(asyncio.create_task(worker()) for _ in range(concurrency))]
        try:
            for task in islice(asyncio.as_completed(tasks), concurrency):
                await task
        finally:
            await _cancel(tasks)


def progress_bar(total: int, done: int = 0, items: Iterable[Any] | None = None, title: str | None = None) -> Any:
    return tqdm(items, title, total=total, initial=done, unit="row", mininterval=0.5, disable=None)


async def _cancel(tasks: Collection[asyncio.Task[Result]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
