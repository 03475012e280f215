"""Two ways to keep up to `limit` requests in flight, and to yield their futures in order.

Advancing `futures` reads the caller's input, which may block or raise. Such an error is raised after the earlier
futures. A future counts as in flight until the next is requested. Closing the iterator cancels all that are in flight.
"""

import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_LEAVING_SECONDS = 0.2  # time for the reader thread to release an input that isn't blocked


def in_this_thread(
    futures: Iterator[Future[T]], limit: int, cancel: Callable[[Future[T]], None]
) -> Generator[Future[T], None, None]:
    """Reads the input in the caller's thread, so finished answers are held up while the input blocks."""
    under_way: deque[Future[T]] = deque()
    failure = None
    try:
        try:
            for future in futures:
                under_way.append(future)
                while under_way and (under_way[0].done() or len(under_way) >= limit):
                    yield under_way[0]
                    under_way.popleft()
        except Exception as error:
            failure = error
        while under_way:
            yield under_way[0]
            under_way.popleft()
        if failure is not None:
            raise failure
    finally:
        for future in under_way:
            cancel(future)


def in_another_thread(
    futures: Iterator[Future[T]], limit: int, cancel: Callable[[Future[T]], None]
) -> Generator[Future[T], None, None]:
    under_way: deque[Future[T]] = deque()
    changed = threading.Condition()
    failure: BaseException | None = None
    has_ended = is_closed = False

    def read() -> None:
        nonlocal futures, failure, has_ended
        _kept_open = sys.stdin  # Python aborts at exit if it closes stdin while a thread reads its buffer
        try:
            for future in futures:
                with changed:
                    under_way.append(future)
                    changed.notify()
                    changed.wait_for(lambda: len(under_way) < limit or is_closed)
                if is_closed:
                    cancel(future)
                    break
        except BaseException as error:
            failure = error
        futures = iter(())  # so that an abandoned generator cleans up in the thread that ran it
        with changed:
            has_ended = True
            changed.notify()

    # The thread is a daemon, because nothing can interrupt a blocked input.
    reader = threading.Thread(target=contextvars.copy_context().run, args=(read,), name="fev4b-reader", daemon=True)
    try:
        reader.start()
        while True:
            with changed:
                changed.wait_for(lambda: under_way or has_ended)
            if not under_way:
                break
            yield under_way[0]
            with changed:
                under_way.popleft()
                changed.notify()
        if failure is not None:
            raise failure
    finally:
        is_closed = True
        if reader.is_alive():  # false in a forked child, where the lock may be held forever
            with changed:
                changed.notify()
        for future in list(under_way):
            cancel(future)
        if reader.is_alive() and reader is not threading.current_thread():  # the collector may run on any thread
            reader.join(_LEAVING_SECONDS)
