"""`Fev4B`: the decider on an event loop of its own, for use from any thread or loop."""

import asyncio
import os
import selectors
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from fev4b_vllm.api.python_values import as_document
from fev4b_vllm.api.schema import DecisionRequest, DecisionResponse, validate_request
from fev4b_vllm.errors import FevError, InvalidRequest, StartupError, Unavailable
from fev4b_vllm.logs import shows_progress_bars
from fev4b_vllm.read_ahead import in_another_thread, in_this_thread
from fev4b_vllm.serving.caller import Caller
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.thread_bound import is_bound_to_thread

T = TypeVar("T")

_LOOKAHEAD = 256  # requests under way for each replica in `decide_many`: two full steps of short ones

# No key can have this name. So these calls, which are never refused, can't fill the share of `create_app`'s callers.
_INTERACTIVE, _BULK = Caller("interactive", "(Python)"), Caller("bulk", "(Python)")


class Fev4B:
    """Loads a model, checks it and answers System One requests, without HTTP.

    Keywords are the server's model and engine flags, such as `model=`, `device=` or `tensor_parallel_size=`.
    Concurrent calls are batched.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        with _errors_name_keywords():
            self._decider = Decider.load(*_read_keywords(directory, settings))
        # Not epoll, whose state a forked child would share, and could clear when it exits.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        thread = threading.Thread(target=self._loop.run_forever, name="fev4b", daemon=True)
        thread.start()
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._close = weakref.finalize(self, _shut_down, self._decider, self._loop, thread, self._owner)
        try:
            with _errors_name_keywords():
                self._replicas = asyncio.run_coroutine_threadsafe(self._decider.start(), self._loop).result().replicas
        except BaseException:
            self.close()
            raise

    def decide(
        self,
        state: Any = None,
        questions: Mapping[str, Any] | None = None,
        *,
        model: str | None = None,
        request: Mapping[str, Any] | None = None,
    ) -> DecisionResponse:
        """`decide(state, questions)` or `decide(request)`: what POST /v1/systemone would give, as a dict."""
        return self._submit(_one_request(state, questions, model, request)).result()

    async def adecide(
        self,
        state: Any = None,
        questions: Mapping[str, Any] | None = None,
        *,
        model: str | None = None,
        request: Mapping[str, Any] | None = None,
    ) -> DecisionResponse:
        return await asyncio.wrap_future(self._submit(_one_request(state, questions, model, request)))

    def decide_many(
        self, requests: Iterable[Mapping[str, Any]], *, progress: bool = False, reader_thread: bool | None = None
    ) -> Iterator[DecisionResponse | InvalidRequest]:
        """Each request's response, in order, or its `InvalidRequest`. Any other error is raised in its place.

        The requests are bulk work, so other calls go ahead of them.

        `reader_thread` says whether another thread reads `requests`, so that no answer waits for the next request.
        By default one does, unless `requests` has a length, or uses SQLite.
        """
        self._require_owner()
        if isinstance(requests, str | Mapping) or hasattr(requests, "columns"):  # one request, or a whole DataFrame
            raise TypeError("decide_many takes a list or generator of requests, each with `state` and `questions`.")
        iterator = iter(requests)
        if reader_thread is None:
            reader_thread = not (isinstance(requests, Sized) or is_bound_to_thread(iterator))
        read = in_another_thread if reader_thread else in_this_thread
        futures = map(partial(self._submit, caller=_BULK), iterator)
        results = self._results(read(futures, _LOOKAHEAD * self._replicas, self._cancel))
        return _with_bar(results, len(requests) if isinstance(requests, Sized) else None) if progress else results

    def close(self) -> None:
        """Stop the engine and free the GPU. Calls still running fail. In a forked child, it does nothing."""
        if os.getpid() == self._owner:
            with self._lock:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_owner(self) -> None:
        if os.getpid() != self._owner:
            raise Unavailable(
                "This Fev4B belongs to the process that this one was forked from. "
                "Use decide_many or threads there, or call a server from several processes."
            )

    def _submit(self, request: object, caller: Caller = _INTERACTIVE) -> Future[DecisionResponse]:
        self._require_owner()
        try:
            valid = validate_request(as_document(request))
        except InvalidRequest as error:
            return _failed(error)
        return self._schedule(lambda decider: _decide(decider, valid, _BULK if valid.priority else caller))

    def _schedule(self, work: Callable[[Decider], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if not self._close.alive:
                raise Unavailable("This Fev4B is closed.")
            return asyncio.run_coroutine_threadsafe(work(self._decider), self._loop)

    def _results(
        self, futures: Generator[Future[DecisionResponse], None, None]
    ) -> Iterator[DecisionResponse | InvalidRequest]:
        with closing(futures):
            self._require_owner()
            for future in futures:
                yield _outcome(future)
                self._require_owner()

    def _cancel(self, future: Future[DecisionResponse]) -> None:
        if os.getpid() == self._owner:
            future.cancel()


def _read_keywords(directory: object, keywords: dict[str, Any]) -> tuple[ModelSettings, EngineSettings]:
    if unknown := keywords.keys() - ModelSettings.model_fields.keys() - EngineSettings.model_fields.keys():
        raise StartupError(f"Unknown keyword: {min(unknown)}")
    if directory is not None and keywords.setdefault("model_dir", directory) is not directory:
        raise StartupError("Give the model's folder once: as directory or as model_dir.")
    engine = {name: keywords.pop(name) for name in EngineSettings.model_fields if name in keywords}
    return ModelSettings.of(**keywords), EngineSettings.of(**engine)


def _one_request(state: object, questions: object, model: object, request: object) -> object:
    if request is not None and (state is not None or questions is not None):
        raise TypeError("Give a whole request, or a state and questions, but not both.")
    if questions is not None:
        return {"model": model, "state": state, "questions": questions}
    if model is not None:
        raise TypeError("model= goes with a state and questions. A whole request has its own `model`.")
    return state if request is None else request


@contextmanager
def _errors_name_keywords() -> Iterator[None]:
    try:
        yield
    except FevError as error:
        error.name_keywords()
        raise


async def _decide(decider: Decider, request: DecisionRequest, caller: Caller) -> DecisionResponse:
    with _errors_name_keywords():
        return await decider.decide(request, caller)


def _outcome(future: Future[DecisionResponse]) -> DecisionResponse | InvalidRequest:
    try:
        return future.result()
    except InvalidRequest as error:
        return error.with_traceback(None)  # its frames would keep the request alive


def _failed(error: Exception) -> Future[DecisionResponse]:
    future: Future[DecisionResponse] = Future()
    future.set_exception(error)
    return future


def _with_bar(
    results: Iterator[DecisionResponse | InvalidRequest], total: int | None
) -> Iterator[DecisionResponse | InvalidRequest]:
    with tqdm(total=total, unit="request", disable=not shows_progress_bars()) as bar:
        for result in results:
            bar.update()
            yield result


def _shut_down(decider: Decider, loop: asyncio.AbstractEventLoop, thread: threading.Thread, owner: int) -> None:
    if os.getpid() != owner:
        return

    async def close() -> None:
        await decider.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    closing = asyncio.run_coroutine_threadsafe(close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():  # the garbage collector may call this from any thread
        thread.join()
        loop.close()
