"""Works on several rows at once, and passes their results to `take` in order, in constant memory."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOKAHEAD = 4  # results that may wait behind a slow row, for each worker


async def run_in_order(
    items: Iterable[Item],
    work: Callable[[Item], Awaitable[Result]],
    take: Callable[[Result], Awaitable[None]] | None = None,
    *,
    concurrency: int,
    total: int,
    done: int = 0,
) -> None:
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

    with tqdm(total=total, initial=done, unit="row", mininterval=0.5, disable=None) as progress:
        try:
            for item in items:
                window.append(asyncio.create_task(work_on(item)))
                if len(window) >= _LOOKAHEAD * concurrency:
                    await take_oldest()
            while window:
                await take_oldest()
        finally:
            for task in window:
                task.cancel()
            await asyncio.gather(*window, return_exceptions=True)
